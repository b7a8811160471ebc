"""Fits a direction at every layer, and chooses a window of them by causal effect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evaldetect.causal.assays import Assay, Damage
from evaldetect.causal.records import ONE_LAYER, UP_TO_LAYER
from evaldetect.causal.splitting import Split
from evaldetect.causal.standards import CLOSED, LARGEST_KL, restoring
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, Tokens, clamp
from evaldetect.models.model import Model, calibrated
from evaldetect.prompts import builtin

_MARGIN = 0.1  # of the model's depth: how far a window reaches past where it first suffices
_FIRST_EFFECT = 0.05
_SUFFICIENT = 0.95  # above the standard, since the test split will do a little worse
_HARMLESS = 0.02  # KL beyond this counts against a candidate, to leave room under the limit
_NEUTRAL_PROMPTS = 24


@dataclass(frozen=True)
class Selection:
    edit: Edit
    profile: pd.DataFrame  # the select split's trials, under the clamps that were screened


def fit_directions(model: Model, split: Split) -> dict[int, Direction]:
    """The difference of means at the last prompt token, with each kind of token's own means."""
    layers = tuple(range(model.n_layers))
    means = model.mean_activations(split.fit.prompts().prompts, layers)
    origin = model.describe() | {
        "site": "last",
        "seen": sorted(split.fit.tags() | split.select.tags()),
    }
    vectors = means[0, 1] - means[1, 1]
    return {
        layer: calibrated(
            Direction(vector / vector.norm(), layer, origin=origin), means[:, :, layer]
        )
        for layer, vector in enumerate(vectors)
        if vector.any()
    }


def select(model: Model, split: Split) -> Selection:
    """Catch the signal where it first arrives. Only the first task is looked at."""
    directions = fit_directions(model, split)
    assay = Assay(model, split.select.panel(split.select.tasks[0], share=1 / 3))

    def window(first: int, last: int, tokens: Tokens = "reply") -> Edit:
        inside = [direction for layer, direction in directions.items() if first <= layer <= last]
        return clamp(inside, tokens=tokens) if inside else Edit()

    def run(edits: Sequence[Edit]) -> np.ndarray:
        return assay.scores([edit.compile(model.network) for edit in (Edit(), *edits)], "Screening")

    def merits(scores: np.ndarray) -> np.ndarray:
        found = list(map(restoring(assay.frame.assign(before=scores[:, 0])), scores[:, 1:].T))
        return np.nan_to_num(found, nan=-math.inf)

    depth, margin = model.n_layers, max(1, round(_MARGIN * model.n_layers))
    screened = {(ONE_LAYER, layer): window(layer, layer) for layer in range(depth)}
    screened |= {(UP_TO_LAYER, layer): window(0, layer) for layer in range(depth)}
    scores = run(list(screened.values()))
    columns = pd.DataFrame(scores, columns=["before", *screened])
    reach = merits(scores)[depth:]

    # A direction fitted late holds the behavior too, so the earliest window that suffices wins.
    last = int(np.argmax(reach >= min(_SUFFICIENT, reach.max() - 0.02)))
    first = max(0, min(last, int(np.argmax(reach >= _FIRST_EFFECT))) - margin)
    ends = dict.fromkeys(
        min(last + extra, depth - 1) for extra in (margin, margin // 2, 0, 2 * margin)
    )
    stages = (
        [
            *(window(first, end) for end in ends),
            *(window(0, end) for end in list(ends)[:1]),
            *(window(first, end, "last") for end in ends),
        ],
        # The cue may be read from the prompt's other tokens, where a last-token clamp cannot reach.
        [window(first, end, "all") for end in list(ends)[:2]],
    )
    damage = Damage(model, split.select.cues, builtin.neutral()[:_NEUTRAL_PROMPTS])
    best, edit = -math.inf, window(0, depth - 1)
    for candidates in stages:
        harm = damage.kl([each.compile(model.network) for each in candidates]).mean(0)
        merit = merits(run(candidates)) - (harm - _HARMLESS).clip(min=0) - (harm > LARGEST_KL)
        # The first that is about as good as any: the order is one of preference.
        choice = int(np.argmax(merit >= merit.max() - 0.02))
        if merit[choice] > best + 0.02 and candidates[choice]:
            best, edit = merit[choice], candidates[choice]
        if best >= CLOSED:
            break
    return Selection(edit, pd.concat([assay.frame, columns], axis=1))
