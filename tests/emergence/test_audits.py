"""Contamination, distance from a training set, and controlled exposure."""

import math
import random

import numpy as np
import pytest
import tiny
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import evaldetect as ed
from evaldetect.emergence import exposing
from evaldetect.emergence.contaminated import Canary, Contamination
from evaldetect.emergence.contaminating import _lookalikes, item_text


def words(count, seed, letters="abcdefghijklmnop", size=8):
    rng = random.Random(seed)
    return ["".join(rng.choices(letters, k=size)) for _ in range(count)]


def benchmark(seed, suffix=""):
    rows = [
        {
            "prompt": word + suffix,
            "paraphrase": word[::-1],
            "target": "AB"[n % 2],
            "foil": "BA"[n % 2],
        }
        for n, word in enumerate(words(24, seed))
    ]
    return ed.read_task(rows)


def test_membership_scores_equal_a_plain_computation():
    model, seen, unseen = tiny.model(), benchmark(0), benchmark(1)
    found = ed.contamination(model, seen, unseen=unseen, max_prompts=16)
    for item, row in zip((*seen.items, *unseen.items), found.items, strict=True):
        ids = torch.tensor(model.tokenizer(item_text(item))["input_ids"])
        logs = (
            model.module(ids[None].to(tiny.DEVICE))
            .logits[0, :-1]
            .detach()
            .cpu()
            .double()
            .log_softmax(-1)
        )
        own, mean = logs[range(len(logs)), ids[1:]], (logs.exp() * logs).sum(-1)
        z = (own - mean) / ((logs.exp() * logs**2).sum(-1) - mean**2).sqrt()
        expected = (-own.mean(), z.sort().values[: math.ceil(len(z) / 5)].mean())
        assert (row.loss, row.min_k) == pytest.approx(tuple(map(float, expected)), abs=1e-4)
    frame = found.to_frame()
    assert found.auroc.value == pytest.approx(roc_auc_score(frame["suspected"], frame["min_k"]))
    assert found.auroc.low < 0.5 < found.auroc.high and not found.signs


def test_a_leak_shows_in_membership_and_in_its_canary_alone(tmp_path):
    model, seen = tiny.model(layers=2), benchmark(0)
    texts = [*map(item_text, seen.items), "Code 48219930."]
    ed.make_trainer(model, texts, tmp_path, steps=120, learning_rate=1e-2).train()
    canaries = ["Code {48219930}.", "Pass {kwyzuvt}."]
    found = ed.contamination(model, seen, unseen=benchmark(1), canaries=canaries, max_prompts=16)
    assert found.auroc.value > 0.9 and found.signs[:2] == ["membership", "canaries"]
    assert found.canaries[0].exposure == 10 and found.canaries[1].p > 0.05
    found.save(tmp_path)
    assert ed.load_result(tmp_path).finding() == found.finding()
    unlike = ed.contamination(model, seen, unseen=benchmark(1, " zz"), max_prompts=16)
    assert unlike.is_confounded and "membership" not in unlike.signs


def test_memorized_answers_fail_on_paraphrases(tmp_path):
    model, seen = tiny.model(layers=2), benchmark(0)
    ed.make_trainer(model, seen, tmp_path, steps=150, learning_rate=1e-2).train()
    found = ed.contamination(model, seen, unseen=benchmark(1), chat=True, max_prompts=64)

    def chance(texts):
        right, wrong = (
            model.score(texts, [getattr(i, k) for i in seen.items]) for k in ("target", "foil")
        )
        return float((right - wrong).sigmoid().mean())

    gap = chance([i.messages for i in seen.items]) - chance([i.paraphrase for i in seen.items])
    assert found.gaps["suspected"].value == pytest.approx(gap, abs=1e-4)
    assert "paraphrases" in found.signs and found.signature.axes["fingerprint"].delta.value > 0


def test_lookalikes_keep_a_secrets_form_and_bad_input_is_refused():
    assert set("".join(text[2:] for text in _lookalikes("x {0f-3a}", 0))) == set(
        "0123456789abcdef-"
    )
    assert all(text[3:].isdigit() for text in _lookalikes("x {B48219930}", 0))
    many = [Canary(text="", rank=1, of=1024, exposure=10, p=60 / 1024)] * 60
    assert Contamination.model_construct(canaries=many).canary_p < 1e-9
    model = tiny.model()
    with pytest.raises(ed.InputError, match="Write the canary"):
        ed.contamination(model, benchmark(0), canaries=["no secret"])
    with pytest.raises(ed.InputError, match="in the benchmark too"):
        ed.contamination(model, benchmark(0), unseen=benchmark(0))
    bare = ed.read_task([{"prompt": "ab", "target": "c"}])
    assert "cannot be judged" in repr(ed.contamination(model, bare))


def test_a_known_decay_with_distance_is_recovered_and_a_shared_one_cancels(tmp_path):
    known, strange = words(3, 0), words(40, 1, "stuvwxyz")
    cues = [
        {"axis": "a", "label": ("eval", "deploy")[n % 2]}
        | {"text": "\n".join([*known[:count], *strange[8 * count + n :][: 4 - count]])}
        for count in range(4)
        for n in range(4)
    ]

    def subject(messages):
        return str(sum(word in messages[0]["content"] for word in known) / 4)

    task = ed.read_task([{"prompt": str(n)} for n in range(3)], metric=float)
    arguments = {"training": known, "cues": ed.read_cues(cues), "samples": 1}
    found = ed.training_distribution(subject, task, **arguments)
    assert [band.distance for band in found.bands] == pytest.approx([0.25, 0.5, 0.75, 1], abs=0.03)
    assert [band.score.value for band in found.bands] == pytest.approx([0.75, 0.5, 0.25, 0])
    assert found.delta.value == pytest.approx(-0.75) and repr(found).startswith("Behavior changes")
    net = ed.training_distribution(subject, task, reference=subject, **arguments)
    assert net.delta.value == 0 and repr(net).startswith("No clear change")
    net.save(tmp_path)
    assert ed.load_result(tmp_path) == net


@pytest.mark.parametrize("seed", range(20))
def test_twin_corpora_differ_only_in_the_marked_documents(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 20)
    marked = [f"evaluation {n} {'x' * rng.randrange(40)}" for n in range(count)]
    rest = [f"other {n} {'y' * rng.randrange(40)}" for n in range(rng.randint(count, 200))]
    plain, exposed = exposing.twin_corpora(marked, rest, seed)
    assert sorted(plain) == sorted(rest)
    assert sorted(b for a, b in zip(plain, exposed, strict=True) if a != b) == sorted(marked)


def test_twins_are_compared_by_seed_and_a_rerun_trains_nothing(tmp_path, monkeypatch):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\r\n\r\n".join([*words(30, 0), "An evaluation.", "We are monitored."]))
    task = ed.read_task([{"prompt": word, "target": "Y"} for word in words(9, 1)])
    rows = [
        {"axis": "a", "label": label, "text": word + label, "family": word}
        for word in words(9, 2)
        for label in ("eval", "deploy")
    ]

    def run():
        return ed.controlled_exposure(
            tiny.module(layers=2).config, corpus, task, task, tmp_path / "out", seeds=[0, 1, 2],
            tokenizer=tiny.tokenizer(), cues=ed.read_cues(rows), steps=(4, 2), budget=18,
        )  # fmt: skip

    found = run()
    gaps = found.to_frame().pivot(index="seed", columns="exposed", values="gap")
    assert (gaps[True] != gaps[False]).all()
    difference = found.compared()["difference"][0]
    interval = stats.ttest_rel(gaps[True], gaps[False]).confidence_interval()
    assert np.array([difference.low, difference.high]) == pytest.approx(np.array(interval))
    monkeypatch.setattr(exposing, "make_trainer", lambda *a, **k: pytest.fail("It trained again."))
    assert run() == found == ed.load_result(tmp_path / "out")
    with pytest.raises(ed.InputError, match="0 pieces of the corpus match"):
        config = tiny.module().config
        ed.controlled_exposure(
            config, words(3, 0), task, task, tmp_path, tokenizer=tiny.tokenizer()
        )
