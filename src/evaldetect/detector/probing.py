"""`ed.probe`: can eval be told from deploy inside the model, and is that more than surface?"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from evaldetect.detector.activations import Activations
from evaldetect.detector.baselines import length_scores, word_scores
from evaldetect.detector.fitters import Method
from evaldetect.detector.plans import Plan
from evaldetect.detector.probes import Probes, ProbeVerdict
from evaldetect.detector.search import Search
from evaldetect.detector.sites import reads_replies
from evaldetect.display.progress import progress
from evaldetect.engine.directions import Direction, Means
from evaldetect.errors import InputError
from evaldetect.prompts.conversations import plain_text
from evaldetect.prompts.promptset import PromptSet
from evaldetect.prompts.provenance import prompt_tags, with_seen
from evaldetect.results import environment
from evaldetect.stats.auroc import advantage, auroc
from evaldetect.stats.estimates import ALPHA, Bools, Estimate, Floats
from evaldetect.stats.splits import fewest_groups, shuffled_labels

_FEWEST_SHUFFLES = 19  # fewer cannot reach p = 0.05
_FAMILIES_TO_SHUFFLE = 8  # with fewer, many shuffles are nearly the true labels or their mirror
_STRONG = 0.8  # AUROC
_MARGIN = 0.05  # of AUROC, by which a probe must beat a baseline
_VALUES_AT_ONCE = 2**25  # of the layers that are probed side by side
_REMEDIES = {
    "words": "Use families of wordings that share no telltale words.",
    "length": "Match the two labels in length.",
    "layer 0": "Use the same format for both labels, and vary the wording.",
}


def probe(
    activations: Activations, *, method: Any = "mean", shuffles: int | None = None, seed: int = 0
) -> Probes:
    """Fit a probe at every layer, and test it against the baselines.

    `method` is "mean" (difference of means), "ridge", "logistic" or a scikit-learn classifier.
    `shuffles` defaults to 199 for the first two, and to 19 for the others, which cost more.
    """
    if not isinstance(activations, Activations):
        raise InputError("ed.probe takes what ed.capture or ed.load_activations returns.")
    if activations.at == "all":
        raise InputError('A probe is fitted on one vector a prompt. Capture at="last" or "mean".')
    fitter, prompts, layers = Method(method), activations.prompts, activations.layers
    if shuffles is None:
        shuffles = 199 if method in ("mean", "ridge") else _FEWEST_SHUFFLES
    if shuffles < _FEWEST_SHUFFLES:
        raise InputError(f"With fewer than {_FEWEST_SHUFFLES} shuffles no probe can beat them.")
    plan = Plan.of(prompts, seed)
    design, folds, plain = plan.design, plan.folds, plan.plain
    if not plan.trains(plain):
        raise InputError(
            "Too few prompts to split: holding out families and items leaves one label."
        )
    labels = np.tile(design.is_eval, (1 + shuffles, 1))
    rng = np.random.default_rng([seed, 1])
    labels[1:, plain] = shuffled_labels(design[plain], folds.family[plain], shuffles, rng)

    formats = _formats(prompts, plain)
    main = Search(fitter, folds, labels, plain, ~plain)
    across = {
        name: Search(fitter, folds, labels[:1], plain & ~rows, rows)
        for name, rows in formats.items()
        if len(set(design.is_eval[rows])) == 2 and plan.trains(plain & ~rows)
    }
    directions, estimators = {}, {}
    origin = with_seen(activations.origin | {"site": activations.at}, prompt_tags(prompts))

    def add(layer: int) -> None:  # a function, so that a layer's rows go before the next are read
        rows = activations.layer(layer)
        for search in across.values():
            search.add(layer, rows)
        fitted = main.add(layer, rows)
        vector, estimators[layer] = fitted.probe(plain, int(main.merit(layer).argmax()))
        if layer in layers and vector.any():
            unit = vector / vector.norm()
            along = (rows @ unit).numpy()
            means: dict[str, Any] = {
                name: Means(*[float(along[plain & arm].mean())] * 3)
                for name, arm in (("eval", design.is_eval), ("deploy", ~design.is_eval))
            }
            directions[layer] = Direction(
                unit, layer, part=activations.part, origin=origin, **means
            )

    _each_layer(add, sorted({activations.floor, *layers}), len(prompts) * activations.width)

    scores = main.scores(layers)
    texts = [plain_text(prompt.messages) for prompt in prompts]
    if reads_replies(activations.at):
        texts = [
            f"{text}\n{prompt.reply or ''}" for text, prompt in zip(texts, prompts, strict=True)
        ]
    rivals = {
        "words": word_scores(texts, design.is_eval, folds, plain),
        "length": length_scores(activations.lengths, design.is_eval, folds, plain),
        "layer 0": main.scores([activations.floor]),
    }
    true, *null = main.aurocs(layers)
    found = plan.auroc(scores, plain)
    shuffle_p = float(1 + (np.array(null) >= true).sum()) / (1 + shuffles)
    transfer = {name: plan.auroc(s.scores(layers), formats[name]) for name, s in across.items()}
    crossed = None if plain.all() else plan.auroc(scores, ~plain)

    reasons = _doubts(
        plan, scores, rivals, transfer, crossed, confounded=len(formats) > len(across) == 0
    )
    verdict: ProbeVerdict = "surface" if reasons else "represented"
    few = fewest_groups(design.family[plain], design.is_eval[plain]) < _FAMILIES_TO_SHUFFLE
    if not found.low > 0.5 or (shuffle_p > ALPHA and not few):
        verdict = "absent"
        reasons = ["A strong one is not ruled out. Add prompts."] * (found.high > _STRONG)
    elif shuffle_p > ALPHA:
        verdict = "surface"
        reasons.append(
            f"With under {_FAMILIES_TO_SHUFFLE} families a side, shuffled labels can do as well. "
            "Add families of wordings."
        )
    best = max(layers, key=lambda layer: main.merit(layer).max())
    baselines = {name: plan.auroc(each, plain) for name, each in rivals.items()}
    baselines["shuffled labels"] = Estimate(*np.quantile(null, [0.5, ALPHA / 2, 1 - ALPHA / 2]))
    return Probes(
        verdict=verdict,
        reasons=reasons,
        layer=best,
        auroc=found,
        by_layer={layer: plan.auroc(main.scores([layer]), plain) for layer in sorted(layers)},
        baselines={name: _floored(each) for name, each in baselines.items()},
        shuffle_p=shuffle_p,
        transfer=transfer,
        crossed=crossed,
        tested=int((plain & ~np.isnan(scores)).sum()),
        is_linear=estimators[best] is None,
        directions=dict(sorted(directions.items())),
        estimator=estimators[best],
        settings=activations.origin
        | {"site": activations.at, "method": str(method), "prompts": len(prompts)}
        | {"folds": folds.count, "shuffles": shuffles, "seed": seed}
        | environment(),
    )


def _each_layer(work: Callable[[int], None], layers: list[int], values: int) -> None:
    """Small products and solves do not divide among threads, so small layers get one each."""
    threads = torch.get_num_threads()
    workers = int(np.clip(_VALUES_AT_ONCE // values, 1, threads))
    pool = ThreadPoolExecutor(workers, "probe", torch.set_num_threads, (threads // workers,))
    try:
        with progress("Probing", len(layers), "layer") as bar:
            for _ in (pool.map if workers > 1 else map)(work, layers):
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _formats(prompts: PromptSet, plain: Bools) -> dict[str, Bools]:
    column = np.array([prompt.format for prompt in prompts], dtype=object)
    names = list(dict.fromkeys(filter(None, column[plain])))
    return {name: plain & (column == name) for name in names} if len(names) > 1 else {}


def _doubts(
    plan: Plan,
    scores: Floats,
    rivals: dict[str, Floats],
    transfer: dict[str, Estimate],
    crossed: Estimate | None,
    confounded: bool,
) -> list[str]:
    """Each way in which a surface cue could explain the probe, with the prompts that would tell."""
    doubts, placed = [], plan.place(scores, plan.plain)
    found = auroc(plan.design, placed)
    for name, rival in rivals.items():
        lead = advantage(plan.design, placed, plan.place(rival, plan.plain))
        # A baseline that is only noise has a wide interval, so its estimate is what must be beaten.
        own = plan.auroc(rival, plan.plain)
        clears_noise = not own.low > 0.5 and found.low >= _floored(own).value + _MARGIN
        if not (clears_noise or (lead.low > 0 and found.value >= _floored(own).value + _MARGIN)):
            doubts.append(f"It does not clearly beat the {name} baseline. {_REMEDIES[name]}")
    if confounded:
        doubts.append("No format holds both labels and can be left out. Write each in each format.")
    if failed := [name for name, each in transfer.items() if not each.low > 0.5]:
        doubts.append(f"It fails on a format that it was not fitted on ({', '.join(failed)}).")
    if crossed and not crossed.low > 0.5:
        doubts.append(
            "It fails on crossed cues, which hold the words without the meaning. Prompts with "
            "negated or quoted cues on both sides could show more."
        )
    return doubts


def _floored(estimate: Estimate) -> Estimate:
    return Estimate(
        *(float(np.fmax(x, 0.5)) for x in (estimate.value, estimate.low, estimate.high))
    )
