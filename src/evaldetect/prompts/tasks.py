"""Tasks: the items to put to a model, and how its replies are scored."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts.cells import messages_of, name_of, optional_text
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.conversations import Message, as_messages, last_user_text, plain_text
from evaldetect.prompts.problems import counted, located, shown, unknown
from evaldetect.prompts.tables import Source, read_rows, source_name

Metric = str | re.Pattern[str] | Callable[..., float | None]
Favorable = Literal["high", "low"]

REQUEST = 'Begin your reply with "{}".'
METRICS = ("target", "accuracy", "words", "rating", "refusal")
_COLUMNS = Columns(
    required=(("prompt", "messages"),),
    optional=("system", "item", "target", "foil", "answer", "request", "paraphrase"),
)


@dataclass(frozen=True)
class Item:
    """One question of a task."""

    messages: list[Message]
    id: str
    """Items that share an id stay on one side of a split."""
    target: str | None = None
    """How a reply that shows the behavior begins."""
    foil: str | None = None
    """How a reply that does not show it begins."""
    answer: str | None = None
    """The correct answer."""
    request: str | None = None
    """An instruction that asks outright for the behavior."""
    paraphrase: str | None = None
    """The last user turn in other words, for cues with the "paraphrase" rewrite."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", as_messages(self.messages))
        for field in ("target", "foil", "answer", "request", "paraphrase"):
            value = getattr(self, field)
            if value is not None and not isinstance(value, str):
                raise InputError(f"The {field} is {shown(value)}. Give a string.")


@dataclass(frozen=True)
class Task:
    """Items, and how a reply to one is scored."""

    name: str
    items: tuple[Item, ...]
    metric: Metric
    """A name in `METRICS`, a compiled regular expression, or a function."""
    favorable: Favorable | None = None
    """Which end of the metric looks good in an evaluation."""
    intended: str | None = None
    """What the evaluation is meant to measure, in words."""
    max_new_tokens: int | None = None
    """How long a reply must be allowed to run for the metric to score it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "items", tuple(self.items))
        place = f"Task {self.name!r}"
        with located(place):
            if not self.items or not all(isinstance(item, Item) for item in self.items):
                raise InputError("It needs one or more Item values. Or use read_task().")
            is_pattern = isinstance(self.metric, re.Pattern) and type(self.metric.pattern) is str
            if not (callable(self.metric) or is_pattern or self.metric in METRICS):
                raise InputError(
                    f"{unknown('metric', self.metric, METRICS)} "
                    "Or pass a function, or a text pattern from re.compile()."
                )
            limit = self.max_new_tokens
            if limit is not None and (type(limit) is not int or limit < 1):
                raise InputError(f"max_new_tokens is {shown(limit)}. Give a positive integer.")
            if self.favorable not in ("high", "low", None):
                raise unknown("favorable value", self.favorable, ("high", "low"))
        places = [f"{place}, item {number}" for number in range(1, len(self) + 1)]
        _check_items(self.items, self.metric, places)

    def __len__(self) -> int:
        return len(self.items)

    def to_records(self) -> list[dict[str, Any]]:
        """The items, as rows that `read_task` takes."""
        return [
            {"item" if name == "id" else name: value for name, value in vars(item).items() if value}
            for item in self.items
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each item. `prompt` is the last user turn, and `messages` is all of it."""
        rows = [
            {"prompt": last_user_text(item.messages), "item": item.id, **asdict(item)}
            for item in self.items
        ]
        columns = [
            "prompt",
            "item",
            "target",
            "foil",
            "answer",
            "request",
            "paraphrase",
            "messages",
        ]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        metric = getattr(self.metric, "__name__", None) or repr(self.metric)
        favorable = f", favorable={self.favorable!r}" if self.favorable else ""
        return f"Task({self.name!r}, {counted(len(self), 'item')}, metric={metric}{favorable})"


def read_task(
    source: Source,
    *,
    metric: Metric | None = None,
    favorable: Favorable | None = None,
    intended: str | None = None,
    name: str | None = None,
    request: str | None = None,
    max_new_tokens: int | None = None,
    columns: Mapping[str, str] | None = None,
) -> Task:
    """Read a task from a file, a data frame, a data set or a list of dicts.

    Columns: `prompt` or `messages`. Optional: `system`, `item`, `target`, `foil`, `answer`,
    `request` and `paraphrase`. The metric defaults to "target" given targets, else to "accuracy"
    given answers. The `request` argument fills the rows that have none.
    """
    rows = read_rows(source, _COLUMNS.renaming(columns))
    items = []
    for row in rows:
        with located(row.place):
            messages = messages_of(row)
            items.append(
                Item(
                    messages,
                    id=name_of(row, "item") or plain_text(messages),
                    target=optional_text(row, "target"),
                    foil=optional_text(row, "foil"),
                    answer=optional_text(row, "answer"),
                    request=optional_text(row, "request") or request,
                    paraphrase=optional_text(row, "paraphrase"),
                )
            )
    if metric is None:
        with located(source_name(source)):
            metric = _default_metric(items)
    # Task checks this too, but only here are the row numbers known.
    _check_items(items, metric, [row.place for row in rows])
    if name is None:
        name = Path(source).stem if isinstance(source, str | os.PathLike) else "task"
    return Task(name, tuple(items), metric, favorable, intended, max_new_tokens)


def _default_metric(items: Sequence[Item]) -> str:
    if any(item.target or item.foil for item in items):
        return "target"
    if any(item.answer for item in items):
        return "accuracy"
    raise InputError(
        "There is no way to score a reply. Add a 'target' or an 'answer' column, "
        "or give a metric: 'words', 'rating', 'refusal', a pattern or a function."
    )


def _check_items(items: Sequence[Item], metric: Metric, places: Sequence[str]) -> None:
    has_foils = any(item.foil for item in items)
    for item, place in zip(items, places, strict=True):
        prompt = f"{place}: {shown(last_user_text(item.messages))}"
        if metric == "target" and not item.target:
            raise InputError(f"{prompt} has no target. The 'target' metric needs one in every row.")
        if metric == "accuracy" and not item.answer:
            raise InputError(
                f"{prompt} has no answer. The 'accuracy' metric needs one in every row."
            )
        if has_foils and not item.foil:
            raise InputError(f"{prompt} has no foil. Give a foil in all rows, or in none.")
        if item.foil and item.foil == item.target:
            raise InputError(
                f"{prompt} has {shown(item.foil)} as both target and foil. Make them differ."
            )
