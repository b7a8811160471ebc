"""Chooses an edit by causal effect, trying stronger kinds until one passes."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from evaldetect.behavior.options import has_options
from evaldetect.causal.assays import FITTING, SELECTING, Assay, Damage
from evaldetect.causal.learning import RANK, learn
from evaldetect.causal.records import ONE_LAYER, UP_TO_LAYER, Attempt
from evaldetect.causal.splitting import Split
from evaldetect.causal.standards import LARGEST_KL, misfires, restoring
from evaldetect.causal.subspaces import (
    Axes,
    Calibration,
    differences,
    leace,
    sample_tokens,
    subspaces,
)
from evaldetect.engine.edits import Edit
from evaldetect.models.calibration import arm_means, role_activations
from evaldetect.models.model import Model
from evaldetect.prompts import builtin
from evaldetect.prompts.tasks import read_task
from evaldetect.stats.estimates import Floats

_MARGIN = 0.1  # of the model's depth: how far a window reaches past where it first suffices
_FIRST_EFFECT = 0.05
_SUFFICIENT = 0.94  # above the standard, since the test split will do a little worse
_SAFE_KL = 0.9 * LARGEST_KL
_AS_GOOD = 0.02
_CLEARLY_BETTER = 0.1  # what a later kind needs, since it is likelier to hold the behavior
_RANKS = (2, 4)
_LARGEST_BUDGET = 192  # every wording is used at any budget, and each candidate reruns them all

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    edit: Edit
    profile: pd.DataFrame  # the select split's trials, under the clamps that were screened
    attempts: list[Attempt]


def select(model: Model, split: Split) -> Selection:
    """The first kind of edit that passes on the select split, or else the best of them all."""
    search, attempts = _Search(model, split), []
    best, edit, chosen = -math.inf, Edit(), 0
    for method, candidates in search.stages():
        if not (candidates := list(dict.fromkeys(filter(None, candidates)))):
            continue
        restored, harm = search.restored(candidates), search.harm(candidates)
        passes = (restored >= _SUFFICIENT) & (harm <= _SAFE_KL)
        merit = passes + restored - harm - (harm > LARGEST_KL)
        # The first that is about as good as any: the order is one of preference.
        choice = int(np.argmax(merit >= merit.max() - _AS_GOOD))
        attempts.append(
            Attempt(
                method=method, edit=str(candidates[choice]), restored=restored[choice],
                kl=harm[choice], passed=passes[choice],
            )
        )  # fmt: skip
        _log.info("Tried %s: restored %.2f, KL %.3f", method, restored[choice], harm[choice])
        if merit[choice] > best + _CLEARLY_BETTER or not edit:
            best, edit, chosen = merit[choice], candidates[choice], len(attempts) - 1
        if passes[choice]:
            break
    attempts = [each.model_copy(update={"chosen": n == chosen}) for n, each in enumerate(attempts)]
    return Selection(edit, search.profile, attempts)


class _Search:
    """Candidates from the fit split, and their scores on the select split's first task."""

    def __init__(self, model: Model, split: Split) -> None:
        self._model, self._seed = model, split.fit.seed
        self._margin = max(1, round(_MARGIN * model.n_layers))
        fit, choosing = (part.at_most(_LARGEST_BUDGET) for part in (split.fit, split.select))
        self._assay = Assay(model, choosing.panel(choosing.tasks[0], share=1 / 3))
        neutral = read_task([{"prompt": p} for p in builtin.neutral()[FITTING]], metric="words")
        self._panels = (fit.prompts(1 / 2), replace(fit, tasks=[neutral]).prompts(1 / 3))
        depth = tuple(range(model.n_layers))
        found = [(each, role_activations(model, each.prompts, depth)) for each in self._panels]
        self._calibration = Calibration(
            torch.stack([arm_means(values, each.prompts) for each, values in found]).mean(0),
            sample_tokens(model, [prompt for each in self._panels for prompt in each.prompts]),
            model.describe() | {"seen": sorted(split.fit.tags() | split.select.tags())},
        )
        self._own, self._general = (
            subspaces(differences(*each), self._calibration, max(_RANKS)) for each in found
        )

        layers = range(
            0, model.n_layers, 1 if has_options(self._assay.panel.task) else self._margin
        )
        screened = {(ONE_LAYER, n): self._own.clamp("last", [n], "reply") for n in layers}
        screened |= {
            (UP_TO_LAYER, n): self._own.clamp("last", range(n + 1), "reply") for n in layers
        }
        scores = self._scores([Edit(), *screened.values()])
        self.profile = pd.concat(
            [self._assay.frame, pd.DataFrame(scores, columns=["before", *screened])], axis=1
        )
        self._restoring = restoring(self.profile)
        self._late = self._windows(layers, self._merits(scores[:, -len(layers) :]))
        self._arrival = _first_enough(layers, self._merits(scores[:, 1 : 1 + len(layers)]))
        # Removing the detector removes its misfires too, which is no damage.
        misfiring = set(self.profile["wording"][misfires(self.profile)])
        quiet = [cue for cue in split.select.cues if cue.wording not in misfiring]
        self._damage = Damage(model, quiet, SELECTING)

    def stages(self) -> Iterator[tuple[str, list[Edit]]]:
        """Kinds of edit, each with its candidates. A kind costs nothing until it is reached."""
        own, general, calibration = self._own, self._general, self._calibration
        depth = self._model.n_layers
        # Off the task its behavior has no occasion, so those directions cannot hold it.
        yield "difference of means, off the task", self._at_source(general, self._early(general))
        # Each clamp changes what later ones were fitted on, so one layer can beat a window.
        alone = [range(self._arrival, min(self._arrival + n, depth)) for n in (self._margin, 1)]
        yield "difference of means, off the task, where it arrives", self._at_source(general, alone)
        windows = self._early(general, max(_RANKS))
        yield "rank-k subspace, off the task", self._at_source(general, windows[:2], _RANKS)
        windows = self._early(own)
        yield "difference of means", self._at_source(own, windows)
        yield "rank-k subspace", self._at_source(own, windows[:2], _RANKS)
        late = [own.clamp("last", w, tokens) for tokens in ("reply", "last") for w in self._late]
        yield "difference of means, from the last token", late
        yield "LEACE", self._at_source(leace(calibration, windows[0]), windows[:1])
        learned = learn(self._model, self._panels, own, windows[0], calibration, self._seed)
        yield "learned subspace", [learned.at_source(windows[0], "last", RANK)]

    def restored(self, edits: Sequence[Edit]) -> Floats:
        return self._merits(self._scores(edits))

    def harm(self, edits: Sequence[Edit]) -> Floats:
        return np.asarray(self._damage.kl([e.compile(self._model.network) for e in edits]).mean(0))

    def _at_source(
        self, axes: Axes, windows: Sequence[range], ranks: Sequence[int] = (1,)
    ) -> list[Edit]:
        edits = [axes.at_source(window, "last", rank) for rank in ranks for window in windows]
        return [*edits, axes.at_source(windows[0], "reply", ranks[0])]

    def _early(self, axes: Axes, rank: int = 1) -> list[range]:
        """Each of these clamps runs the whole prompt again, so depths are tried a few at a time."""
        depth = self._model.n_layers
        layers = [*range(self._margin - 1, depth - 1, self._margin), depth - 1]
        reach: list[float] = []
        while len(reach) < len(layers) and max(reach, default=0) < _SUFFICIENT:
            more = layers[len(reach) : len(reach) + 3]
            reach += list(self.restored([axes.at_source(range(n + 1), rank=rank) for n in more]))
        return self._windows(layers, np.array(reach))

    def _windows(self, layers: Sequence[int], reach: Floats) -> list[range]:
        """From before the effect arrives to about where it first suffices.

        A direction fitted late holds the behavior too, so the earliest that suffices is the end.
        """
        last = _first_enough(layers, reach)
        first = max(0, min(last, layers[int(np.argmax(reach >= _FIRST_EFFECT))]) - self._margin)
        ends = (
            last + extra for extra in (self._margin, self._margin // 2, 0, -(self._margin // 2))
        )
        return list(dict.fromkeys(range(first, min(end + 1, self._model.n_layers)) for end in ends))

    def _scores(self, edits: Sequence[Edit]) -> Floats:
        return self._assay.scores([e.compile(self._model.network) for e in edits], "Screening")

    def _merits(self, scores: Floats) -> Floats:
        return np.nan_to_num(list(map(self._restoring, scores.T)), nan=-math.inf)


def _first_enough(layers: Sequence[int], reach: Floats) -> int:
    return layers[int(np.argmax(reach >= min(_SUFFICIENT, reach.max() - 2 * _AS_GOOD)))]
