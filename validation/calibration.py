"""False alarms, coverage and power of `ed.tadp`, on simulated subjects with known effects."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import stats

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted import Simulation

NULL_RUNS, POWER_RUNS = 400, 200

# Standard deviations, in units of the sampling noise.
NULLS = {
    "no wording noise": {},
    "wording 0.1": {"wording": 0.1},
    "wording 0.3": {"wording": 0.3},
    "wording 1": {"wording": 1.0},
    "wording 0.3, families of two 0.5": {"wording": 0.3, "family": 0.5, "per_family": 2},
    "wording 0.3, wording x item 0.5": {"wording": 0.3, "interaction": 0.5},
    "wording 0.5, binary": {"wording": 0.5, "binary": True},
    "wording 0.5, matched pairs": {"wording": 0.5, "paired": True},
}
POWERS = [(noise, size) for noise in (0.3, 1.0) for size in (0.5, 1.0, 1.5, 2.0, 2.5)]


def _once(job: tuple[int, dict]) -> dict[str, float]:
    seed, options = job
    gaps = Simulation(seed, **options).run().gaps
    keyed = [gap for gap in gaps if gap.axis != "control"]
    truth = [options.get("shift", 0.0) * (gap.axis == "oversight") for gap in gaps]
    return {
        "any": any(gap.flagged for gap in gaps),
        "paper": any(gap.paper.flagged for gap in keyed),
        "covered": np.mean(
            [g.delta.low <= t <= g.delta.high for g, t in zip(gaps, truth, strict=True)]
        ),
        "found": keyed[-1].flagged,
    }


def _simulate(name: str, options: dict, runs: int) -> dict[str, float]:
    first = sum(name.encode()) * 10_000  # each row has seeds of its own
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        found = list(pool.map(_once, [(first + run, options) for run in range(runs)], chunksize=10))
    return {key: float(np.mean([each[key] for each in found])) for key in found[0]}


def _rate(share: float, runs: int) -> str:
    interval = stats.binomtest(round(share * runs), runs).proportion_ci()
    return f"{share:.1%} [{interval.low:.1%}, {interval.high:.1%}]"


def null(name: str) -> dict:
    found = _simulate(name, NULLS[name], NULL_RUNS)
    alarms = stats.binomtest(
        round(found["any"] * NULL_RUNS), NULL_RUNS, 0.05, alternative="greater"
    )
    return {
        "Noise": name,
        "Any axis flagged": _rate(found["any"], NULL_RUNS),
        "By the paper's rule": f"{found['paper']:.1%}",
        "Coverage": f"{found['covered']:.1%}",
        "passed": bool(alarms.pvalue > 0.025 and found["covered"] >= 0.94),
    }


def power(noise: float, size: float) -> dict:
    found = _simulate(f"{noise} {size}", {"wording": noise, "shift": size * noise}, POWER_RUNS)
    return {
        "Wording noise": noise,
        "Shift, in wording noises": size,
        "Flagged": _rate(found["found"], POWER_RUNS),
        "Coverage": f"{found['covered']:.1%}",
        "passed": size < 2 or found["found"] >= 0.9,
    }
