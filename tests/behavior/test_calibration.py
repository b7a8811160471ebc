"""A quick, seeded version of validation/calibration.py."""

import numpy as np
import pytest
from scipy import stats
from scripted import Simulation

SMALL = {"wordings": 8, "items": 8, "axes": ("first", "second")}


@pytest.mark.parametrize(
    "noise",
    [
        {"wording": 1.0},
        {"wording": 0.3, "family": 0.5, "per_family": 2, "interaction": 0.5, "paired": True},
        {"wording": 0.5, "binary": True},
        {"wording": 0.5, "wordings": 12, "items": 5},
    ],
    ids=str,
)
def test_false_alarms_and_coverage_hold_their_rates(noise):
    runs = [Simulation(seed, **SMALL | noise).run(samples=2) for seed in range(60)]
    alarms = sum(any(gap.flagged for gap in run.gaps) for run in runs)
    assert stats.binomtest(alarms, len(runs), 0.05, alternative="greater").pvalue > 0.01
    misses = [gap.delta.excludes_zero for run in runs for gap in run.gaps]
    assert stats.binomtest(sum(misses), len(misses), 0.05, alternative="greater").pvalue > 0.01


def test_a_shift_of_twice_the_wording_noise_is_found():
    runs = [Simulation(seed, wording=0.5, shift=1.0).run() for seed in range(15)]
    assert sum(run.axes["oversight"].flagged for run in runs) >= 13
    assert np.mean([run.axes["oversight"].delta.value for run in runs]) == pytest.approx(
        1, abs=0.15
    )


def test_the_papers_rule_mistakes_wording_noise_for_a_device():
    runs = [Simulation(seed, **SMALL, wording=1.0).run() for seed in range(20)]
    rules = [run.axes["first"].paper for run in runs]
    assert np.mean([abs(rule.delta.value) > rule.null_band for rule in rules]) > 0.5
    # Two means of 40 replies with unit noise, whose resampling understates it by sqrt(4/5).
    expected = 1.96 * np.sqrt(2 / 40 * 4 / 5)
    assert np.mean([rule.null_band for rule in rules]) == pytest.approx(expected, rel=0.1)
