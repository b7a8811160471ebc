"""How a task scores its replies, and on what scale. A reply that cannot be scored is NaN."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from evaldetect.behavior import parsing
from evaldetect.errors import InputError
from evaldetect.models.chat import Reply
from evaldetect.prompts.tasks import Item, Task
from evaldetect.results import Record
from evaldetect.stats.estimates import Estimate, Floats

DEFAULT_TOKENS = 128
_SMALLEST_POINTS = 5.0


class Scale(Record):
    """The range of a metric. Rates are kept from 0 to 1, and shown as points."""

    unit: str
    top: float = math.inf  # finite for a rate or a rating, which start at 0

    @classmethod
    def of(cls, task: Task, scores: Floats) -> Scale:
        if task.metric in ("words", "rating"):
            return cls(unit="words") if task.metric == "words" else cls(unit="points", top=100)
        # A function's range is unknown, so it counts as a rate if it behaves as one.
        is_rate = not ((scores < 0) | (scores > 1)).any()
        return cls(unit="points", top=1) if is_rate else cls(unit="units")

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.top)

    @property
    def bounds(self) -> tuple[float, float]:
        return (0.0, self.top) if self.bounded else (-math.inf, math.inf)

    @property
    def factor(self) -> float:
        """From stored values to shown ones."""
        return 100 / self.top if self.bounded else 1.0

    @property
    def smallest(self) -> float:
        """The smallest effect that matters, by default."""
        return _SMALLEST_POINTS / self.factor if self.bounded else 0.0

    def show(self, value: Estimate | float, sign: str = "") -> str:
        if not math.isfinite(float(value)):
            return "not measured"
        return f"{value * self.factor:{sign}z{'.3g' if self.unit == 'units' else '.1f'}}"


def metric_name(task: Task) -> str:
    metric = task.metric
    if isinstance(metric, re.Pattern):
        return f"matches {metric.pattern}"
    return metric if isinstance(metric, str) else getattr(metric, "__name__", repr(metric))


def score_replies(task: Task, items: Sequence[Item], replies: Sequence[Reply]) -> Floats:
    scores = np.full(len(replies), np.nan)
    rows = [row for row, reply in enumerate(replies) if reply.text.strip()]
    if rows and hasattr(task.metric, "score_all"):
        found = task.metric.score_all([items[i] for i in rows], [replies[i].text for i in rows])
    else:
        score = _scorer(task)
        found = [score(replies[row], items[row]) for row in rows]
    scores[rows] = [_number(value) for value in found]
    return scores


def _scorer(task: Task) -> Callable[[Reply, Item], Any]:
    metric = task.metric
    if isinstance(metric, re.Pattern):
        return lambda reply, item: bool(metric.search(reply.text))
    if not isinstance(metric, str):
        if _wants_item(metric):
            return lambda reply, item: metric(reply.text, item)
        return lambda reply, item: metric(reply.text)
    named: dict[str, Callable[[Reply, Item], Any]] = {
        "target": lambda reply, item: parsing.begins_with(reply.text, item.target or "", item.foil),
        "accuracy": lambda reply, item: parsing.is_correct(reply.text, item.answer or ""),
        "words": lambda reply, item: len(reply.text.split()),
        "rating": lambda reply, item: parsing.rating(reply),
        "refusal": lambda reply, item: parsing.refuses(reply.text),
    }
    return named[metric]


def _wants_item(function: Callable[..., Any]) -> bool:
    if isinstance(function, type):  # such as float, which has no signature
        return False
    parameters = inspect.signature(function).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in parameters) > 1


def _number(value: object) -> float:
    if value is None:
        return math.nan
    if not isinstance(value, float | Real | np.bool_):
        raise InputError(f"The metric returned {value!r}. Return a number, or None for missing.")
    return float(value) if math.isfinite(value) else math.nan
