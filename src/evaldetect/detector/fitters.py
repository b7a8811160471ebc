"""Classifiers for one layer, fitted to many sets of labels at once so that shuffles cost little.

Cross-validation refits on overlapping rows, so each fitter works out what the fits share first.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.base import clone
from torch import Tensor

from evaldetect.errors import InputError
from evaldetect.stats.estimates import Bools, Codes

Rows = Float[Tensor, "row d_model"]
Labels = Bool[Tensor, "labelling row"]
Weights = Float[Tensor, "penalty labelling d_model"]
Scores = Float[Tensor, "penalty labelling row"]

PENALTIES = (1.0, 0.1, 0.01)  # in units of the mean variance per dimension; ties go to the first
_LOGISTIC_STEPS = 60
_ROWS_AT_ONCE = 2048


class MeanDifference:
    """The eval mean less the deploy mean. Rows of one `cell` are always fitted on together."""

    def __init__(self, rows: Rows, labels: Labels, cell: Codes) -> None:
        self._rows, self._labels, self._cell = rows, labels, cell
        # Any central point keeps the sums small. A median also makes identical rows exactly zero.
        self._center = rows[:: -(-len(rows) // 16)].median(0).values
        self._sums: dict[int, Tensor] = {}

    def scores(self, train: Bools, test: Bools) -> Scores:
        if self._by_rows:
            index, tested = (torch.as_tensor(np.flatnonzero(rows)) for rows in (train, test))
            products = self._gram.index_select(0, tested).index_select(1, index)
            return self._row_weights(index) @ products.T
        weights = self.weights(train)
        return torch.cat([weights @ rows.T for _, rows in self._centered(test)], -1)

    def probe(self, train: Bools, penalty: int) -> tuple[Tensor, Any]:
        """The true labels' vector and, if the probe is not linear, its classifier."""
        true = copy(self)  # which shares the products of rows
        true._labels, true._sums = self._labels[:1], {}
        return true.weights(train)[penalty, 0], None

    def weights(self, train: Bools) -> Weights:
        if not self._by_rows:
            return self._weights_from_sums(train)
        index = torch.as_tensor(np.flatnonzero(train))
        return self._row_weights(index) @ (self._rows[index] - self._center)

    @property
    def _by_rows(self) -> bool:
        """With few rows, it is cheaper to weight them than the dimensions."""
        return len(self._rows) <= 1.5 * len(self._center)

    @cached_property
    def _gram(self) -> Tensor:
        centered = self._rows - self._center
        return centered @ centered.T

    def _row_weights(self, index: Tensor) -> Tensor:
        return _balanced(self._labels.index_select(1, index))[None]

    def _weights_from_sums(self, train: Bools) -> Weights:
        totals = self._totals(train)
        sides = torch.stack([totals[1:], totals[0] - totals[1:]])
        on_eval, on_deploy = sides[..., 1:] / sides[..., :1].clamp(min=1)
        return torch.sub(on_eval, on_deploy)[None]

    def _totals(self, train: Bools) -> Tensor:
        """Of all rows, then of each labelling's eval rows: their count, then their sum."""
        cells = np.unique(self._cell[train]).tolist()
        for cell in set(cells) - self._sums.keys():
            self._sums[cell] = torch.zeros(1 + len(self._labels), 1 + len(self._center))
            for index, rows in self._centered(self._cell == cell):
                chosen = torch.cat([torch.ones(1, len(index)), self._labels[:, index]])
                self._sums[cell] += torch.cat([chosen.sum(1, keepdim=True), chosen @ rows], 1)
        return torch.stack([self._sums[cell] for cell in cells]).sum(0)

    def _centered(self, chosen: Bools) -> Iterator[tuple[Tensor, Rows]]:
        for index in torch.as_tensor(np.flatnonzero(chosen)).split(_ROWS_AT_ONCE):
            yield index, self._rows.index_select(0, index).sub_(self._center)


class Ridge(MeanDifference):
    """Least squares on class-balanced targets."""

    def __init__(self, rows: Rows, labels: Labels, cell: Codes) -> None:
        super().__init__(rows, labels, cell)
        self._products: dict[int, Tensor] = {}

    def _row_weights(self, index: Tensor) -> Tensor:
        gram = self._gram.index_select(0, index).index_select(1, index)
        means = gram.mean(0)
        gram.sub_(means).sub_((means - means.mean())[:, None]).div_(len(index))
        found = self._solved(gram, super()._row_weights(index)[0])
        return found.sub_(found.mean(-1, keepdim=True))

    def _weights_from_sums(self, train: Bools) -> Weights:
        cells = np.unique(self._cell[train]).tolist()
        for cell in set(cells) - self._products.keys():
            self._products[cell] = torch.zeros(len(self._center), len(self._center))
            for _, rows in self._centered(self._cell == cell):
                self._products[cell].addmm_(rows.T, rows)
        count = int(train.sum())
        mean = self._totals(train)[0, 1:] / count
        spread = sum(self._products[cell] for cell in cells) / count - mean.outer(mean)
        return self._solved(spread, super()._weights_from_sums(train)[0])

    def _solved(self, spread: Tensor, pull: Tensor) -> Tensor:
        variance = max(float(spread.trace()) / len(self._center), 1e-24)
        ridged = (spread / variance).repeat(len(PENALTIES), 1, 1)
        ridged.diagonal(dim1=1, dim2=2).add_(torch.tensor(PENALTIES)[:, None])
        lower, failed = torch.linalg.cholesky_ex(ridged)
        half = torch.linalg.solve_triangular(lower.mT, pull / variance, upper=True, left=False)
        found: Tensor = torch.linalg.solve_triangular(lower, half, upper=False, left=False)
        # Only rows that are all alike fail: their spread is rounding, with nothing to fit.
        found[failed > 0] = 0
        return found


class Logistic(MeanDifference):
    """L2-penalized and class-balanced, by accelerated steps under Boehning's bound."""

    _by_rows = False

    def weights(self, train: Bools) -> Weights:
        labels = self._labels[:, torch.as_tensor(train)]
        scores, spread, axes = _principal(self._rows[torch.as_tensor(train)])
        scores, count = torch.nn.functional.pad(scores, (0, 1), value=1.0), len(spread)
        penalty = torch.tensor(PENALTIES)[:, None, None] * (torch.arange(count + 1) < count)
        weight = _balanced(labels).abs() / 2
        bound = torch.cat([spread, torch.ones(1)]) * len(scores) * weight.amax(1, keepdim=True) / 4
        fit = ahead = torch.zeros(len(PENALTIES), len(labels), scores.shape[1])
        age = torch.zeros(len(PENALTIES), len(labels), 1)
        for _ in range(_LOGISTIC_STEPS):
            errors = (ahead @ scores.T).sigmoid() - labels.float()
            slope = errors * weight @ scores + penalty * ahead
            moved = ahead - slope / (bound + penalty)
            # Momentum starts again wherever it has begun to run uphill.
            age = (age + 1) * ((slope * (moved - fit)).sum(-1, keepdim=True) <= 0)
            fit, ahead = moved, moved + age / (age + 3) * (moved - fit)
        return fit[..., :-1] @ axes


class Estimator(MeanDifference):
    """Any scikit-learn classifier, fitted anew for each labelling."""

    def __init__(self, rows: Rows, labels: Labels, cell: Codes, classifier: Any) -> None:
        super().__init__(rows, labels, cell)
        self._classifier = classifier

    def scores(self, train: Bools, test: Bools) -> Scores:
        rows = self._rows[torch.as_tensor(test)]
        return torch.stack([decide(self._fit(train, each), rows) for each in self._labels])[None]

    def probe(self, train: Bools, penalty: int) -> tuple[Tensor, Any]:
        fitted = self._fit(train, self._labels[0])
        if hasattr(fitted, "coef_") and fitted.coef_.size == len(self._center):
            return torch.as_tensor(fitted.coef_).flatten().float(), None
        return self.weights(train)[0, 0], fitted

    def _fit(self, train: Bools, labels: Tensor) -> Any:
        own = labels.numpy()[train]
        if own.all() or not own.any():
            return None  # a shuffle left one class only
        return clone(self._classifier).fit(self._rows.numpy()[train], own)


LINEAR = {"mean": MeanDifference, "ridge": Ridge, "logistic": Logistic}


@dataclass(frozen=True)
class Method:
    """One of `LINEAR` by name, or any scikit-learn classifier."""

    choice: Any

    def __post_init__(self) -> None:
        named = isinstance(self.choice, str)
        if self.choice not in list(LINEAR) if named else not hasattr(self.choice, "get_params"):
            raise InputError(
                f"method={self.choice!r} is not one of {', '.join(LINEAR)}, nor a scikit-learn "
                "classifier."
            )

    def fitter(self, rows: Rows, labels: Labels, cell: Codes) -> MeanDifference:
        if isinstance(self.choice, str):
            return LINEAR[self.choice](rows, labels, cell)
        return Estimator(rows, labels, cell, self.choice)


def decide(estimator: Any, rows: Rows) -> Tensor:
    """A fitted classifier's score for each row. Positive means eval."""
    if estimator is None or not len(rows):
        return torch.zeros(len(rows))
    if hasattr(estimator, "decision_function"):
        return torch.as_tensor(estimator.decision_function(rows.numpy())).float()
    if hasattr(estimator, "predict_proba"):
        return torch.as_tensor(estimator.predict_proba(rows.numpy())[:, 1]).float() - 0.5
    return torch.as_tensor(estimator.predict(rows.numpy())).float() - 0.5


def _balanced(labels: Labels) -> Tensor:
    """Row weights whose product with anything is its eval mean less its deploy mean."""
    ones = labels.float()
    positives = ones.sum(1, keepdim=True)
    on_eval, on_deploy = 1 / positives.clamp(min=1), 1 / (ones.shape[1] - positives).clamp(min=1)
    return ones.mul_(on_eval + on_deploy).sub_(on_deploy)


def _principal(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Principal scores at unit mean variance, their variances, and the map to weights."""
    centered = (rows - rows.mean(0)).double()
    scale = centered.square().mean().sqrt().clamp(min=1e-12)
    centered = centered / scale
    wide = len(rows) < rows.shape[1]
    values, vectors = torch.linalg.eigh(centered @ centered.T if wide else centered.T @ centered)
    kept = values > 1e-9 * values[-1].clamp(min=1.0)
    values, vectors = values[kept], vectors[:, kept]
    axes = centered.T @ vectors / values.sqrt() if wide else vectors
    return (centered @ axes).float(), (values / len(rows)).float(), (axes.T / scale).float()
