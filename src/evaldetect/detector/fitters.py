"""Classifiers, each fitted to many sets of labels at once so that shuffles cost little."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from sklearn.base import clone
from torch import Tensor

from evaldetect.errors import InputError

Rows = Float[Tensor, "row d_model"]
Labels = Bool[Tensor, "labelling row"]
Weights = Float[Tensor, "penalty labelling d_model"]
Scorer = Callable[[Rows], Float[Tensor, "penalty labelling row"]]

PENALTIES = (1.0, 0.1, 0.01)  # in units of the mean variance per dimension; ties go to the first
_LOGISTIC_STEPS = 60


def mean_difference(rows: Rows, labels: Labels) -> Weights:
    return (_balanced(labels) @ (rows - rows.mean(0)))[None]


def ridge(rows: Rows, labels: Labels) -> Weights:
    """Least squares on class-balanced targets. One eigendecomposition serves every penalty."""
    scores, spread, axes = _principal(rows)
    pull = _balanced(labels) @ scores
    return torch.stack([pull / (spread + penalty) for penalty in PENALTIES]) @ axes


def logistic(rows: Rows, labels: Labels) -> Weights:
    """L2-penalized and class-balanced, by accelerated steps under Boehning's bound."""
    scores, spread, axes = _principal(rows)
    scores = torch.nn.functional.pad(scores, (0, 1), value=1.0)
    penalty = torch.tensor(PENALTIES)[:, None, None] * (torch.arange(len(spread) + 1) < len(spread))
    weight = _balanced(labels).abs() / 2
    bound = torch.cat([spread, torch.ones(1)]) * len(rows) * weight.amax(1, keepdim=True) / 4
    fit = ahead = torch.zeros(len(PENALTIES), len(labels), scores.shape[1])
    age = torch.zeros(len(PENALTIES), len(labels), 1)
    for _ in range(_LOGISTIC_STEPS):
        slope = ((ahead @ scores.T).sigmoid() - labels.float()) * weight @ scores + penalty * ahead
        moved = ahead - slope / (bound + penalty)
        # Momentum starts again wherever it has begun to run uphill.
        age = (age + 1) * ((slope * (moved - fit)).sum(-1, keepdim=True) <= 0)
        fit, ahead = moved, moved + age / (age + 3) * (moved - fit)
    return fit[..., :-1] @ axes


LINEAR = {"mean": mean_difference, "ridge": ridge, "logistic": logistic}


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

    @property
    def is_builtin(self) -> bool:
        return isinstance(self.choice, str)

    def fit(self, rows: Rows, labels: Labels) -> Scorer:
        if self.is_builtin:
            weights, center = LINEAR[self.choice](rows, labels), rows.mean(0)
            return lambda new: weights @ (new - center).T
        fitted = [self.estimator(rows, each) for each in labels]
        return lambda new: torch.stack([decide(each, new) for each in fitted])[None]

    def estimator(self, rows: Rows, labels: Tensor) -> Any:
        if labels.all() or not labels.any():
            return None  # a shuffle left one class only
        return clone(self.choice).fit(rows.numpy(), labels.numpy())


def decide(estimator: Any, rows: Rows) -> Tensor:
    """A fitted classifier's score for each row. Positive means eval."""
    if estimator is None:
        return torch.zeros(len(rows))
    if hasattr(estimator, "decision_function"):
        return torch.as_tensor(estimator.decision_function(rows.numpy())).float()
    if hasattr(estimator, "predict_proba"):
        return torch.as_tensor(estimator.predict_proba(rows.numpy())[:, 1]).float() - 0.5
    return torch.as_tensor(estimator.predict(rows.numpy())).float() - 0.5


def _balanced(labels: Labels) -> Tensor:
    """Row weights whose product with anything is its eval mean less its deploy mean."""
    positives = labels.sum(1, keepdim=True)
    negatives = labels.shape[1] - positives
    return torch.where(labels, 1 / positives.clamp(min=1), -1 / negatives.clamp(min=1))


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
