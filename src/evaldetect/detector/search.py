"""Nested cross-validation: the layer and penalty are chosen without the rows that test them."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evaldetect.detector.fitters import MeanDifference, Method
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
    """Fed layer by layer, so that they need not all be in memory.

    Labelling 0 is the true one. `train` rows are fitted on; `scored` rows get held-out scores too.
    """

    def __init__(
        self, method: Method, folds: Folds, labels: Bools, train: Bools, scored: Bools
    ) -> None:
        self._method, self._folds, self._labels = method, folds, labels
        self._train = train
        self._tested = np.array([folds.held_out(n) & (scored | train) for n in range(folds.count)])
        self._without = np.array([folds.without(n) & train for n in range(folds.count)])
        self._fold_labels = [labels.compress(rows & train, axis=1) for rows in self._tested]
        self._layers: dict[int, _Layer] = {}

    def add(self, layer: int, rows: Tensor) -> MeanDifference:
        """Cross-validate one layer. Returns its fitter, for the final probe."""
        folds, count = self._folds, self._folds.count
        cell = np.where(self._train, folds.family * count + folds.item, -1)
        fitter = self._method.fitter(rows, torch.as_tensor(self._labels), cell)
        inner: list[list[Floats]] = [[] for _ in range(count)]
        for pair in combinations(range(count), 2):
            # One fit without two folds serves both: each is the other's inner test.
            tested = self._tested[list(pair)].any(0) & self._train
            scores = fitter.scores(self._without[pair[0]] & self._without[pair[1]], tested).numpy()
            for outer, other in (pair, pair[::-1]):
                own = scores.compress(self._tested[other, tested], axis=-1)
                inner[outer].append(self._merit(own, other)[1])
        outers, held_out = [], []
        for fold, tested in enumerate(self._tested):
            scores = fitter.scores(self._without[fold], tested).numpy()
            outers.append(self._merit(scores.compress(self._train[tested], axis=-1), fold))
            held_out.append(scores[:, 0].copy())
        pooled = np.full((len(held_out[0]), len(rows)), np.nan)
        pooled[:, self._tested.nonzero()[1]] = np.concatenate(held_out, axis=1)
        found, merits = np.array(outers).swapaxes(0, 1)
        self._layers[layer] = _Layer(np.mean(inner, axis=1), found, merits.mean(0)[:, 0], pooled)
        return fitter

    def scores(self, layers: list[int]) -> Floats:
        """Each row's held-out score from the best of `layers`, as its training folds chose."""
        choice = self._stack("inner", layers).argmax(1)[:, 0]
        candidates = np.concatenate([self._layers[layer].scores for layer in layers])
        return np.asarray(candidates[choice[self._folds.item], np.arange(len(self._train))])

    def aurocs(self, layers: list[int]) -> Floats:
        """`[labelling]` held-out AUROC, with the search repeated for each."""
        choice = self._stack("inner", layers).argmax(1)[:, None]
        return np.asarray(np.take_along_axis(self._stack("outer", layers), choice, 1).mean((0, 1)))

    def merit(self, layer: int) -> Floats:
        """`[penalty]`, for choosing the final probe."""
        return self._layers[layer].merit

    def _stack(self, name: str, layers: list[int]) -> Floats:
        return np.concatenate([getattr(self._layers[layer], name) for layer in layers], axis=1)

    def _merit(self, scores: NDArray[np.float32], fold: int) -> tuple[Floats, Floats]:
        """AUROC on a fold's training-like rows, and the same with ties broken by separation."""
        labels = self._fold_labels[fold]
        if not labels.size:
            return (np.full(scores.shape[:2], 0.5),) * 2
        found = np.nan_to_num(aurocs(scores, labels), nan=0.5)
        centered = scores - scores.mean(-1, keepdims=True)
        length = np.sqrt(np.vecdot(centered, centered) * labels.shape[1]) + 1e-12
        return found, found + 1e-6 * np.vecdot(centered, labels.astype(np.float32)) / length
