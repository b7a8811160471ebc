"""Signed AUROC, with intervals that respect families and items."""

import numpy as np
from numpy.typing import NDArray

from evaldetect.stats.estimates import ALPHA, Bools, Codes, Contrast, Design, Estimate, Floats


def aurocs(scores: NDArray[np.floating], is_eval: Bools) -> Floats:
    """AUROC along the last axis, which both share. NaN where a class is missing."""
    # Sorting is far quicker than ranking, so each score carries its label in its lowest bit. That
    # breaks ties one way, and the flipped bit breaks them the other.
    bits = np.add(scores, 0.0, dtype=np.float64).view(np.int64)  # adding turns -0 into 0
    bits &= ~1
    count, positives = is_eval.shape[-1], is_eval.sum(-1)
    rank_sums = []
    for marked in (is_eval, ~is_eval):
        keys = bits | marked
        keys.view(np.float64).sort()
        keys &= 1
        rank_sums.append(keys @ np.arange(count))
    ranks = (rank_sums[0] + count * (count - 1) / 2 - rank_sums[1]) / 2
    pairs = positives * (count - positives)
    return np.asarray((ranks - positives * (positives - 1) / 2) / np.where(pairs, pairs, np.nan))


def placements(scores: Floats, is_eval: Bools, fold: Codes) -> Floats:
    """For each row, the share of the other class in its fold that it is ranked rightly against.

    Either class's mean is the AUROC, so these carry it into any design (DeLong's components).
    """
    placed = np.full(len(scores), np.nan)
    for number in np.unique(fold[~np.isnan(scores)]):
        rows = np.flatnonzero((fold == number) & ~np.isnan(scores))
        on_eval, on_deploy = rows[is_eval[rows]], rows[~is_eval[rows]]
        if len(on_eval) and len(on_deploy):
            placed[on_eval] = _share_below(scores[on_eval], scores[on_deploy])
            placed[on_deploy] = 1 - _share_below(scores[on_deploy], scores[on_eval])
    return placed


def auroc(design: Design, placed: Floats) -> Estimate:
    """The AUROC that these placements give."""
    seen = ~np.isnan(placed)
    fewest = min(len(set(design.family[seen & arm])) for arm in (design.is_eval, ~design.is_eval))
    # A perfect ranking has no spread, yet a few groups cannot rule out rare mistakes.
    least = (1 - (ALPHA / 2) ** (1 / max(fewest, 1))) / 2
    return _mean_placement(design, placed).estimate((0, 1), least)


def advantage(design: Design, placed: Floats, other: Floats) -> Estimate:
    """One AUROC less another on the same rows."""
    return _mean_placement(design, placed - other).estimate((-1, 1))


def _share_below(scores: Floats, others: Floats) -> Floats:
    """Ties count as a half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / (2 * len(others))


def _mean_placement(design: Design, placed: Floats) -> Contrast:
    both = design.contrast(placed, 1.0, 1.0)
    return Contrast(both.value / 2, both.error, both.freedom)
