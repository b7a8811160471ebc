"""The smallest set that still does a job, by exact tests. A ranking only makes it quicker."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from evaldetect.stats.estimates import Floats

_MOST_PIECES = 32  # tried for removal at once; a larger set is pruned more coarsely
_SIZES_AT_ONCE = 4

T = TypeVar("T")


def smallest(ranked: Sequence[T], score: Callable[[list[list[T]]], Floats], goal: float) -> list[T]:
    """Grow a set down the ranking until it scores `goal`, then drop whatever it can spare."""
    kept = _shortest_start(list(ranked), score, goal)
    size = len(kept)
    while len(kept) > 1:
        finest = -(-len(kept) // _MOST_PIECES)
        size = max(size // 4, finest)
        pieces = [set(kept[start : start + size]) for start in range(0, len(kept), size)]
        alone = score([[each for each in kept if each not in piece] for piece in pieces])
        spare = [
            pieces[index] for index in np.argsort(-alone, kind="stable") if alone[index] >= goal
        ]
        if not spare and size == finest:
            break
        # Pieces that can each go may back each other up, so they go one after another.
        ladder = [kept]
        for piece in spare:
            ladder.append([each for each in ladder[-1] if each not in piece])
        rungs = sorted(
            {min(2**power, len(spare)) for power in range(len(spare).bit_length() + 1)} - {0, 1}
        )
        holds = score([ladder[rung] for rung in rungs]) >= goal if rungs else np.empty(0)
        kept = ladder[
            max([bool(spare), *(r for r, held in zip(rungs, holds, strict=True) if held)])
        ]
    return kept


def _shortest_start(
    ranked: list[T], score: Callable[[list[list[T]]], Floats], goal: float
) -> list[T]:
    sizes = np.unique(np.geomspace(1, len(ranked), 2 * len(ranked).bit_length()).round()).astype(
        int
    )
    for start in range(0, len(sizes), _SIZES_AT_ONCE):
        sets = [ranked[:size] for size in sizes[start : start + _SIZES_AT_ONCE]]
        if (enough := score(sets) >= goal).any():
            return sets[int(enough.argmax())]
    return ranked
