"""Timing side by side, and printing the tables."""

import argparse
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Work = Callable[[], Any]


def options(description: str, repeats: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def timed(work: Work, repeats: int = 1) -> tuple[float, Any]:
    """The fastest run's seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        found = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds), found


def fastest(choices: Iterable[Work]) -> Work:
    return min(choices, key=lambda work: timed(work)[0])


def race(runs: Mapping[str, Work], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Each tool's best time and its result. They take turns, so that drift hits all alike."""
    seconds, results = dict.fromkeys(runs, float("inf")), {}
    for _ in range(repeats):
        for tool, work in runs.items():
            taken, results[tool] = timed(work)
            seconds[tool] = min(seconds[tool], taken)
    return seconds, results


def difference(results: Mapping[str, torch.Tensor], dtype: torch.dtype) -> float:
    """The largest relative difference from evaldetect's values, which must be only rounding."""
    ours = results["evaldetect"]
    worst = max(float((values - ours).norm() / ours.norm()) for values in results.values())
    if not worst <= (1e-4 if dtype == torch.float32 else 5e-2):
        raise SystemExit(f"The tools' values differ by {worst:.1e}.")
    return worst


def table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    print(f"\n{title}, {torch.get_num_threads()} threads\n")
    for number, row in enumerate(rows):
        lines = [row, ["---"] * len(row)] * (number == 0) + [row.values()]
        print(*(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
