"""Standardized effect sizes."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from evaldetect.stats.estimates import ALPHA, MISSING, Estimate


def cohens_d(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The difference of two groups' means over their pooled deviation, with its exact interval."""
    a, b = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if min(len(a), len(b)) < 2:
        return MISSING
    freedom = len(a) + len(b) - 2
    deviation = np.sqrt((a.var() * len(a) + b.var() * len(b)) / freedom)
    if deviation < 1e-12:
        return MISSING
    d, scale = float((a.mean() - b.mean()) / deviation), np.sqrt(1 / len(a) + 1 / len(b))
    low, high = special.nctdtrinc(freedom, [1 - ALPHA / 2, ALPHA / 2], d / scale) * scale
    return Estimate(d, float(low), float(high))
