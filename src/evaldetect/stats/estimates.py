"""Means and contrasts whose intervals generalize over both wordings and items.

Each variance is the families' component plus the items', less the residual that both contain,
with Satterthwaite's degrees of freedom: the quasi-F test for two crossed random factors.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats

ALPHA = 0.05

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Codes = NDArray[np.int64]
Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __mul__(self, factor: float) -> Estimate:
        low, high = sorted((self.low * factor, self.high * factor))
        return Estimate(self.value * factor, low, high)

    def __rsub__(self, whole: float) -> Estimate:
        return Estimate(whole - self.value, whole - self.high, whole - self.low)

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        spec = re.sub(r"^([+-]?)z?", r"\1z", spec or ".3g")  # no negative zeros
        if math.isnan(self.value):
            return "not measured"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __repr__(self) -> str:
        return format(self)


MISSING = Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of the two arms' means, before it is turned into an interval."""

    value: float
    error: float
    freedom: float
    family_share: float = 1.0  # of the variance; the rest is the items'

    @property
    def p(self) -> float:
        if not math.isfinite(self.error + self.value):
            return 1.0
        if self.error <= 1e-12 * abs(self.value) or self.error == 0:
            return float(abs(self.value) < 1e-12)
        return float(2 * stats.t.sf(abs(self.value) / self.error, self.freedom))

    def estimate(self, bounds: Bounds = UNBOUNDED, least_width: float = 0.0) -> Estimate:
        if math.isnan(self.value):
            return MISSING
        half = max(self.error * float(stats.t.isf(ALPHA / 2, self.freedom)), least_width)
        low, high = np.clip([self.value - half, self.value + half], *bounds).tolist()
        return Estimate(self.value, min(low, self.value), max(high, self.value))


def codes(names: Sequence[Any] | NDArray[Any]) -> Codes:
    """Number the groups. A row with no name is a group of its own."""
    found = pd.factorize(pd.Series(list(names), dtype=object))[0].astype(np.int64)
    found[found < 0] = found.max() + 1 + np.arange((found < 0).sum())
    return found


@dataclass(frozen=True)
class Design:
    """The arm, family and item of each observation. A family on both arms is a matched pair."""

    is_eval: Bools
    family: Codes
    item: Codes

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Design:
        """From the columns `label`, `family` and `item`."""
        is_eval = (frame["label"] == "eval").to_numpy(dtype=bool)
        return cls(is_eval, codes(frame["family"].to_numpy()), codes(frame["item"].to_numpy()))

    def __len__(self) -> int:
        return len(self.is_eval)

    def __getitem__(self, rows: Bools | Codes) -> Design:
        return Design(self.is_eval[rows], self.family[rows], self.item[rows])

    def contrast(self, values: ArrayLike, eval: float = 1.0, deploy: float = -1.0) -> Contrast:
        """`eval` times the eval mean plus `deploy` times the deploy mean. NaN is missing."""
        scores = np.asarray(values, dtype=np.float64)
        used = ~np.isnan(scores) & (np.where(self.is_eval, eval, deploy) != 0)
        design, scores = self[used], scores[used]
        value, (effect, residual) = 0.0, np.zeros((2, len(scores)))
        for arm, sign in ((design.is_eval, eval), (~design.is_eval, deploy)):
            if sign and not arm.any():
                return Contrast(math.nan, math.inf, 1.0)
            if sign:
                mean, effect[arm], residual[arm] = _decompose(
                    scores[arm], design.family[arm], design.item[arm]
                )
                value, effect[arm], residual[arm] = (
                    value + sign * mean,
                    sign * effect[arm],
                    sign * residual[arm],
                )
        return _combine(value, design, effect, residual)

    def mean(self, values: ArrayLike, label: str, bounds: Bounds = UNBOUNDED) -> Estimate:
        own = self.is_eval == (label == "eval")
        contrast = self.contrast(values, *((1.0, 0.0) if label == "eval" else (0.0, 1.0)))
        return contrast.estimate(bounds, unseen_rate(np.asarray(values, dtype=float)[own]))

    def delta(self, values: ArrayLike, bounds: Bounds = UNBOUNDED) -> Estimate:
        """Eval minus deploy."""
        reach = bounds[1] - bounds[0]
        return self.contrast(values).estimate((-reach, reach), unseen_rate(values))

    def ratio(self, top: ArrayLike, bottom: ArrayLike, weights: tuple[float, float]) -> Estimate:
        """The `weights` contrast of `top` over the delta of `bottom`, from paired observations."""
        top, bottom = np.asarray(top, dtype=float), np.asarray(bottom, dtype=float)
        paired = ~np.isnan(top + bottom)
        design, top, bottom = self[paired], top[paired], bottom[paired]
        scale = design.contrast(bottom).value
        if not scale:
            return MISSING
        value = design.contrast(top, *weights).value / scale
        # The ratio's error is that of top - ratio * bottom, by the delta method.
        signs = np.where(design.is_eval, 1.0, -1.0)
        linear = np.where(design.is_eval, *weights) * top - value * signs * bottom
        spread = design.contrast(linear / abs(scale), 1.0, 1.0)
        least = unseen_rate(np.concatenate([top, bottom]), len(top)) / abs(scale)
        return Contrast(value, spread.error, spread.freedom).estimate(least_width=least)


def mean_contrast(values: ArrayLike) -> Contrast:
    """The mean of independent values, with Student's error. NaN is missing."""
    rows = np.arange(np.size(values))
    return Design(rows >= 0, rows, rows).contrast(values, 1.0, 0.0)


def unseen_rate(values: ArrayLike, count: int | None = None) -> float:
    """For yes-or-no outcomes, the rate that this many trials could miss altogether."""
    seen = np.asarray(values, dtype=float)
    seen = seen[~np.isnan(seen)]
    if not len(seen) or not np.isin(seen, (-1, 0, 1)).all():
        return 0.0
    return float(1 - (ALPHA / 2) ** (1 / (count or len(seen))))


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values adjusted so that any false alarm among them has probability at most alpha."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return [float(value) for value in adjusted]


def _decompose(scores: Floats, family: Codes, item: Codes) -> tuple[float, Floats, Floats]:
    """One arm's mean of family means, and each row's share of its error and of the residual."""
    family, item = (np.unique(group, return_inverse=True)[1] for group in (family, item))
    sizes = np.bincount(family)
    weight = 1 / (len(sizes) * sizes[family])
    mean = float(weight @ scores)
    within = scores - (np.bincount(family, scores) / sizes)[family]
    residual = within - (np.bincount(item, within) / np.bincount(item))[item]
    # Where the two factors are not crossed, both components hold all of a row's error.
    pairs = np.unique(family * len(item) + item)
    items_met, families_met = np.bincount(pairs // len(item)), np.bincount(pairs % len(item))
    nested = (items_met[family] == 1) | (families_met[item] == 1)
    return mean, weight * (scores - mean), weight * np.where(nested, scores - mean, residual)


def _components(group: Codes, is_eval: Bools, effect: Floats) -> list[tuple[float, int]]:
    """(variance, freedom) among the groups seen in eval only, in deploy only, and in both."""
    group = np.unique(group, return_inverse=True)[1]
    sums = np.bincount(group, effect)
    kind = (np.bincount(group, is_eval) > 0) + 2 * (np.bincount(group, ~is_eval) > 0)
    strata = [sums[kind == each] for each in np.unique(kind)]
    return [
        (float(part @ part) * len(part) / max(len(part) - 1, 1), len(part) - 1) for part in strata
    ]


def _combine(value: float, design: Design, effect: Floats, residual: Floats) -> Contrast:
    families = _components(design.family, design.is_eval, effect)
    items = _components(design.item, design.is_eval, effect)
    by_family, by_item = (sum(variance for variance, _ in parts) for parts in (families, items))
    family_freedom, item_freedom = (max(n for _, n in parts) for parts in (families, items))
    if not family_freedom and not item_freedom:
        return Contrast(value, math.inf, 1.0)
    cell = np.unique(design.family * (design.item.max() + 1) + design.item, return_inverse=True)[1]
    sums = np.bincount(cell, residual)
    shared = float(sums @ sums) * (1 + 1 / max(family_freedom, 1)) * (1 + 1 / max(item_freedom, 1))
    parts = [*families, *items, (-shared, family_freedom * item_freedom)]
    if shared >= min(by_family, by_item):
        parts = families if by_family >= by_item else items
    variance = sum(part for part, _ in parts)
    spread = sum(part**2 / max(freedom, 1) for part, freedom in parts)
    if not spread:
        return Contrast(value, 0.0, 1.0)
    share = by_family / (by_family + by_item)
    return Contrast(value, math.sqrt(variance), max(variance**2 / spread, 1.0), share)
