"""The smallest set that still does a job, by exact tests. Estimates only say what to try."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from evaldetect.stats.estimates import Floats

ONE_BY_ONE = 24  # a set up to this size has each member's removal tested
_WORTH_A_ROUND = 0.05  # of a larger set
_GROWTH = 3

type Score[T] = Callable[[list[list[T]]], Floats]


def smallest[T](
    ranked: Sequence[T], score: Score[T], worth: Callable[[list[T]], Mapping[T, float]], goal: float
) -> list[T]:
    """Grow a set down the ranking until it scores `goal`, then drop whatever it can spare.

    `worth` estimates what a set would lose with each of its members.
    """
    size = 1
    while size < len(ranked) and not score([list(ranked[:size])])[0] >= goal:
        size *= _GROWTH
    kept = list(ranked[:size])
    # Estimates are poor until the set only just does the job, so the ranking gets it there.
    kept = _without_most(kept, kept[: size // _GROWTH : -1], score, goal)
    while len(kept) > 1:
        size = len(kept)
        kept = _without_most(kept, sorted(kept, key=worth(kept).__getitem__)[:-1], score, goal)
        if size - len(kept) <= _WORTH_A_ROUND * size:
            break
    spare = kept
    while len(kept) > 1 and 0 < len(spare) <= ONE_BY_ONE:
        alone = score([[each for each in kept if each != other] for other in spare])
        spare = [spare[n] for n in np.argsort(-alone, kind="stable") if alone[n] >= goal]
        # Members that can each go may back each other up, so the rest are tested again.
        kept = [each for each in kept if each not in spare[:1]]
        kept = _without_most(kept, spare[1:][: len(kept) - 1], score, goal)
        spare = [each for each in spare if each in kept]
    return kept


def _without_most[T](kept: list[T], order: list[T], score: Score[T], goal: float) -> list[T]:
    """Drop as much of the start of `order` as bisection finds to be safe."""
    best, low, high = kept, 0, len(order)
    while high - low > _WORTH_A_ROUND / 2 * len(best):
        middle = (low + high + 1) // 2
        dropped = set(order[:middle])
        trial = [each for each in kept if each not in dropped]
        if score([trial])[0] >= goal:
            best, low = trial, middle
        else:
            high = middle - 1
    return best
