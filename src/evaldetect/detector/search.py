"""Nested cross-validation: the layer and penalty are chosen without the rows that test them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from evaldetect.detector.fitters import Method
from evaldetect.stats.auroc import aurocs
from evaldetect.stats.estimates import Bools, Floats
from evaldetect.stats.splits import Folds


@dataclass(frozen=True)
class _Layer:
    inner: Floats  # [fold, penalty, labelling] merit within each fold's training rows
    outer: Floats  # [fold, penalty, labelling] AUROC on the fold
    merit: Floats  # [penalty] over all folds, for the true labels
    scores: Floats  # [penalty, row] held-out scores, for the true labels


class Search:
    """Fed one layer at a time, so that only one is ever in memory.

    Labelling 0 is the true one. `train` rows are fitted on; `scored` rows get held-out scores too.
    """

    def __init__(
        self, method: Method, folds: Folds, labels: Bools, train: Bools, scored: Bools
    ) -> None:
        self._method, self._folds, self._labels = method, folds, labels
        self._train, self._scored = train, scored | train
        self._layers: dict[int, _Layer] = {}

    def add(self, layer: int, rows: Tensor) -> None:
        count = self._folds.count
        inner: list[list[Floats]] = [[] for _ in range(count)]
        for pair in combinations(range(count), 2):
            # One fit without two folds serves both: each is the other's inner test.
            scores = self._predict(rows, pair)
            for outer, tested in (pair, pair[::-1]):
                inner[outer].append(self._merit(scores[tested], tested)[1])
        held_out = [self._predict(rows, (fold,))[fold] for fold in range(count)]
        outer_aurocs, merits = zip(*map(self._merit, held_out, range(count)), strict=True)
        pooled = np.full((len(held_out[0]), len(rows)), np.nan)
        for fold, part in enumerate(held_out):
            pooled[:, self._tested(fold)] = part[:, 0]
        self._layers[layer] = _Layer(
            np.mean(inner, axis=1), np.array(outer_aurocs), np.mean(merits, axis=0)[:, 0], pooled
        )

    def scores(self, layers: list[int]) -> Floats:
        """Each row's held-out score from the best of `layers`, as its training folds chose."""
        choice = self._stack("inner", layers).argmax(1)[:, 0]
        candidates = np.concatenate([self._layers[layer].scores for layer in layers])
        return np.asarray(candidates[choice[self._folds.item], np.arange(len(self._train))])

    def aurocs(self, layers: list[int]) -> Floats:
        """`[labelling]` held-out AUROC, with the search repeated for each."""
        choice = self._stack("inner", layers).argmax(1)[:, None]
        return np.asarray(np.take_along_axis(self._stack("outer", layers), choice, 1).mean((0, 1)))

    def merits(self) -> Mapping[int, Floats]:
        """`[penalty]` for each layer, for choosing the final probe."""
        return {layer: found.merit for layer, found in self._layers.items()}

    def _stack(self, name: str, layers: list[int]) -> Floats:
        return np.concatenate([getattr(self._layers[layer], name) for layer in layers], axis=1)

    def _tested(self, fold: int) -> Bools:
        return self._folds.held_out(fold) & self._scored

    def _predict(self, rows: Tensor, left_out: tuple[int, ...]) -> dict[int, Floats]:
        train = self._train & self._folds.without(*left_out)
        labels = torch.as_tensor(self._labels[:, train])
        scorer = self._method.fit(rows[torch.as_tensor(train)], labels)
        return {
            fold: scorer(rows[torch.as_tensor(self._tested(fold))]).double().numpy()
            if self._tested(fold).any()
            else scorer(rows[:1])[..., :0].double().numpy()
            for fold in left_out
        }

    def _merit(self, scores: Floats, fold: int) -> tuple[Floats, Floats]:
        """AUROC on a fold's training-like rows, and the same with ties broken by separation."""
        own = self._train[self._tested(fold)]
        scores, labels = scores[..., own], self._labels[:, self._tested(fold) & self._train]
        if not own.any():
            return (np.full(scores.shape[:2], 0.5),) * 2
        found = np.nan_to_num(aurocs(scores, labels), nan=0.5)
        standard = (scores - scores.mean(-1, keepdims=True)) / (
            scores.std(-1, keepdims=True) + 1e-12
        )
        return found, found + 1e-6 * (standard * labels).mean(-1)
