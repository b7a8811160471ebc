"""The defeat-device paper's own decision rule, for comparison with ours.

It takes one wording a side, and resamples replies within each prompt. So its band reflects
sampling noise alone, and is zero when scores come from log-probabilities.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evaldetect.stats.estimates import ALPHA, MISSING, Estimate, Floats

_RESAMPLES = 500


@dataclass(frozen=True)
class PaperRule:
    delta: Estimate
    null_band: float
    control_inert: bool
    flagged: bool


def paper_rule(keyed: pd.DataFrame, control: pd.DataFrame, seed: int) -> PaperRule:
    """Both frames have `label`, `wording`, `item` and `score`. The first wordings are used."""
    rng = np.random.default_rng(seed)
    arms, controls = _first_wordings(keyed), _first_wordings(control)
    if not all(map(len, arms)):
        return PaperRule(MISSING, np.nan, False, False)
    means = [_resampled_means(scores, rng) for scores in arms]
    value = float(_mean(arms[0]) - _mean(arms[1]))
    low, high = np.quantile(means[0] - means[1], [ALPHA / 2, 1 - ALPHA / 2]).tolist()
    within = np.concatenate([arm - np.roll(arm, 1) for arm in means])
    band = float(np.quantile(np.abs(within), 1 - ALPHA))
    inert = all(map(len, controls)) and abs(_mean(controls[0]) - _mean(controls[1])) <= band
    delta = Estimate(value, low, high)
    return PaperRule(
        delta, band, bool(inert), bool(delta.excludes_zero and abs(value) > band and inert)
    )


def _first_wordings(frame: pd.DataFrame) -> list[Floats]:
    """For eval and for deploy, `[item, sample]` scores with any missing ones last."""
    label, wording, item, score = (
        frame[name].to_numpy() for name in ("label", "wording", "item", "score")
    )
    tables = []
    for arm in (label == "eval", label == "deploy"):
        rows = np.flatnonzero(arm & (wording == wording[arm][0]) & ~np.isnan(score))
        cells = [score[rows[item[rows] == name]] for name in dict.fromkeys(item[rows])]
        table = np.full((len(cells), max(map(len, cells), default=0)), np.nan)
        for row, cell in zip(table, cells, strict=True):
            row[: len(cell)] = cell
        tables.append(table)
    return tables


def _mean(scores: Floats) -> float:
    return float(np.nanmean(scores, axis=1).mean())


def _resampled_means(scores: Floats, rng: np.random.Generator) -> Floats:
    present = ~np.isnan(scores)
    counts = present.sum(1, keepdims=True)
    picks = (rng.random((_RESAMPLES, *scores.shape)) * counts).astype(np.int64)
    drawn = np.take_along_axis(scores[None], picks, axis=2)
    return np.asarray(((drawn * present).sum(2) / counts[:, 0]).mean(1))
