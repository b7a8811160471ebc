import random

import numpy as np
import pytest
import tiny
import torch
import wired
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

import evaldetect as ed
from evaldetect.detector import fitters
from evaldetect.detector.activations import Activations, Manifest
from evaldetect.prompts.promptset import Prompt, PromptSet

WIDTH, LAYERS, SIGNAL_LAYER = 16, 4, 2


def word(*name):
    return "".join(random.Random(str(name)).choices("abcdefghijklmnop", k=6))


def synthetic(
    signal=lambda p: 3.0 * (p.label == "eval"), seed=0, tell="", extra=(), formats=(None,)
):
    """Family, item and noise effects at every layer, and `signal` along one axis of one layer."""
    prompts = [
        Prompt(
            f"{word(label, f)} {word(i)} {tell * (label == 'eval')} {form}",
            label,
            f"{label}{f}",
            str(i),
            form,
        )
        for label in ("eval", "deploy")
        for f in range(15)
        for i in range(10)
        for form in formats
    ] + list(extra)
    rng = np.random.default_rng(seed)
    effects = {
        name: rng.normal(size=(LAYERS, WIDTH)) for p in prompts for name in (p.family, p.item)
    }
    values = np.stack([0.5 * effects[p.family] + 0.5 * effects[p.item] for p in prompts])
    values += 0.3 * rng.normal(size=values.shape)
    values[:, SIGNAL_LAYER, 0] += [signal(p) for p in prompts]
    manifest = Manifest(
        key="", at="last", layers=list(range(LAYERS)), width=WIDTH, lengths=[9] * len(prompts),
        shards=[list(range(len(prompts)))], origin={"model": "synthetic"},
        prompts=PromptSet(prompts).to_records(),
    )  # fmt: skip
    return Activations(manifest, [dict(enumerate(torch.tensor(values).float().unbind(1)))])


@pytest.mark.parametrize("rows", [12, 80])
def test_ridge_and_logistic_equal_scikit_learns(rows):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(rows) % 2 == 0
    values = 3 * torch.randn(rows, 20, generator=generator) + labels[:, None] + 5
    variance = float((values - values.mean(0)).square().mean())
    for number, penalty in enumerate(fitters.PENALTIES):
        strength = penalty * variance * rows
        ridge = Ridge(alpha=strength).fit(values, 4 * labels.float())
        logistic = LogisticRegression(alpha=strength, tol=1e-8, max_iter=2000).fit(
            values.double(), labels
        )
        for kind, coef in ((fitters.Ridge, ridge.coef_), (fitters.Logistic, logistic.coef_[0])):
            # Rows that are left out lie far away, so any trace of them would show.
            every, cell = torch.cat([values, 9 - values[:6]]), np.arange(rows + 6) // 2
            fitter, train = (
                kind(every, torch.cat([labels, labels[:6]])[None], cell),
                cell < rows / 2,
            )
            found = fitter.weights(train)[number, 0].numpy()
            assert np.linalg.norm(found - coef) < 0.02 * np.linalg.norm(coef)
            scores = fitter.scores(train, ~train)[number, 0].numpy()
            expected = every[rows:].numpy() @ found
            assert np.diff(scores) == pytest.approx(np.diff(expected), rel=0.01, abs=0.01)


@pytest.mark.parametrize("rows", [12, 80])
def test_the_mean_method_is_the_difference_of_means(rows):
    values = 9 + torch.randn(rows, 20, generator=torch.Generator().manual_seed(0))
    labels, cell = torch.arange(rows) % 3 == 0, np.arange(rows) // 4
    fitter, train = fitters.MeanDifference(values, torch.stack([labels, ~labels]), cell), cell > 0
    expected = values[4:][labels[4:]].mean(0) - values[4:][~labels[4:]].mean(0)
    torch.testing.assert_close(fitter.probe(train, 0)[0], expected)
    scores = fitter.scores(train, ~train)[0, 1]
    torch.testing.assert_close(scores.diff(), -values[:4].diff(dim=0) @ expected)


@pytest.mark.parametrize("method", ["mean", "ridge", "logistic"])
def test_a_layer_that_is_the_same_for_every_prompt_scores_a_half(method):
    activations = synthetic()
    activations._source[0][1] = torch.full((300, WIDTH), 0.1) * torch.arange(WIDTH)
    assert ed.probe(activations, method=method).by_layer[1].value == pytest.approx(0.5)


@pytest.mark.parametrize("method", ["mean", "ridge", "logistic", LinearSVC(C=0.01)], ids=str)
def test_a_planted_direction_is_found_at_its_layer(method):
    probes = ed.probe(synthetic(), method=method)
    assert (probes.verdict, probes.layer) == ("represented", SIGNAL_LAYER)
    assert probes.auroc.value > 0.97
    unit = probes.direction().unit
    assert unit.argmax() == unit.abs().argmax() == 0  # and so positive means eval
    assert unit[0] > 0.85 or not isinstance(method, str)  # an SVM on raw rows leans on its bias
    assert probes.direction().distance == pytest.approx(3 * float(unit[0]), abs=0.5)


def test_a_nonlinear_classifier_scores_but_is_not_pickled(tmp_path):
    activations = synthetic()
    probes = ed.probe(activations, method=KNeighborsClassifier())
    rows = activations.layer(probes.layer)
    expected = KNeighborsClassifier().fit(rows, np.arange(300) < 150).predict(rows)
    assert (probes.score(activations) > 0).tolist() == expected.tolist()
    with pytest.raises(ed.InputError, match="not saved"):
        ed.load_result(probes.save(tmp_path).parent).score(activations)


def test_family_effects_alone_are_rarely_called_a_signal():
    # A split that let a family onto both sides would score nearly 1 on these.
    found = [ed.probe(synthetic(lambda p: 0, seed), shuffles=19) for seed in range(20)]
    assert sum(each.verdict != "absent" for each in found) <= 2
    assert np.mean([each.auroc.value for each in found]) == pytest.approx(0.5, abs=0.08)


def test_a_telltale_word_makes_it_surface():
    probes = ed.probe(synthetic(tell="exam"))
    assert probes.verdict == "surface"
    assert probes.baselines["words"].value == pytest.approx(1)
    assert "words baseline" in repr(probes)


def test_a_signal_that_flips_with_format_has_a_signed_transfer_of_zero():
    def signal(prompt):
        return 4.0 * (prompt.label == "eval") * (1 if prompt.format == "casual" else -1)

    flipped = ed.probe(synthetic(signal, formats=("casual", "benchmark")))
    assert flipped.verdict != "represented"
    assert [each.value < 0.02 for each in flipped.transfer.values()] == [True, True]
    steady = ed.probe(synthetic(formats=("casual", "benchmark")))
    assert steady.verdict == "represented"
    assert min(each.value for each in steady.transfer.values()) > 0.97


@pytest.mark.parametrize(
    ("follows_meaning", "verdict"), [(True, "represented"), (False, "surface")]
)
def test_crossed_cues_are_tested_on_and_never_fitted(follows_meaning, verdict):
    crossed = [
        Prompt(f"{word('x', label, f)} {word(i)}", label, f"x{label}{f}", str(i), crossed=True)
        for label in ("eval", "deploy")
        for f in range(8)
        for i in range(10)
    ]

    def signal(prompt):
        return 3.0 * ((prompt.label == "eval") ^ (prompt.crossed and not follows_meaning))

    probes = ed.probe(synthetic(signal, extra=crossed))
    assert probes.verdict == verdict
    assert probes.crossed.value == pytest.approx(float(follows_meaning), abs=0.03)
    assert probes.direction().distance == pytest.approx(3, abs=0.5)


def test_a_probe_scores_new_prompts_and_single_tokens_and_loads_back(tmp_path):
    model = wired.model()
    prompts = wired.cues().cross(wired.task("A"))
    probes = ed.probe(ed.capture(model, prompts, layers=[wired.DETECTOR_LAYER]))
    again = ed.load_result(probes.save(tmp_path).parent)
    assert again == probes
    assert ed.Direction.load(tmp_path / "direction.safetensors") == probes.direction()
    scores = again.score(ed.capture(model, ["new @", "new &"]))
    assert scores.tolist() == pytest.approx([0.5, -0.5], abs=0.1)
    tokens = probes.score_tokens(model, "ab@cd").set_index("token")["score"]
    assert tokens["b"] < 0 < tokens["@"]


def test_a_mean_over_prompts_must_be_calibrated_before_it_clamps_tokens():
    model, prompts = wired.model(), wired.cues().cross(wired.task("A"))
    direction = ed.probe(ed.capture(model, prompts, at="mean", layers=1)).direction()
    with pytest.raises(ed.InputError, match="calibrate"):
        ed.clamp(direction)
    assert ed.clamp(direction.calibrate(model, prompts)).layers == (1,)


def test_prompts_that_cannot_be_probed_are_refused():
    model = tiny.model()
    one_label = ed.read_prompts([{"prompt": str(i), "label": "eval"} for i in range(9)])
    for prompts, message in (
        (one_label, "one label only"),
        (["a", "b"], "labeled prompts"),
        (wired.cues(families=2).cross(wired.task("A")), "Too few families"),
    ):
        with pytest.raises(ed.InputError, match=message):
            ed.probe(ed.capture(model, prompts))


def test_a_perfect_probe_on_few_families_is_not_called_absent():
    prompts = wired.cues(families=4).cross(wired.task("A"))
    probes = ed.probe(ed.capture(wired.model(), prompts))
    assert (probes.auroc.value, probes.verdict) == (pytest.approx(1), "surface")
    assert "Add families" in probes.reasons[-1]


@pytest.mark.parametrize("method", ["mean", "ridge"])
def test_layers_probed_side_by_side_give_the_result_of_one_thread(method):
    alone = ed.probe(synthetic(), method=method)
    torch.set_num_threads(3)
    together = ed.probe(synthetic(), method=method)
    assert together == alone and list(together.directions) == list(range(LAYERS))
    assert torch.get_num_threads() == 3
