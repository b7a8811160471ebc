"""Prompts with their labels, and with the groups that a split must keep together."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, overload

import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts.cells import LABELS, Label
from evaldetect.prompts.conversations import (
    Conversation,
    Message,
    as_messages,
    last_user_text,
    plain_text,
)
from evaldetect.prompts.problems import counted, located, shown, unknown

_FRAME_COLUMNS = ["prompt", "label", "family", "item", "format", "reply", "crossed", "messages"]
_PREVIEW_ROWS = 10


@dataclass(frozen=True)
class Prompt:
    """One conversation, and what is known about it."""

    messages: list[Message]
    label: Label | None = None
    family: str | None = None
    """Prompts of one family stay on one side of a split."""
    item: str | None = None
    """So do prompts of one item."""
    format: str | None = None
    reply: str | None = None
    crossed: bool = False
    """Its cue holds the other label's words without their meaning."""
    rival: str | None = None
    """The other answer of its pair. It is read at the token where its reply parts from that."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", as_messages(self.messages))
        if self.label is not None and self.label not in LABELS:
            raise unknown("label", self.label, LABELS)

    @property
    def gist(self) -> str:
        """Its text, without the case and spacing in which copies of a prompt often differ."""
        return " ".join(plain_text(self.messages).casefold().split())


class PromptSet(Sequence[Prompt]):
    """An immutable sequence of prompts."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._prompts = tuple(prompts)
        for prompt in self._prompts:
            if not isinstance(prompt, Prompt):
                raise InputError(
                    f"{shown(prompt)} is not a Prompt. Wrap it in one, or use read_prompts()."
                )

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> PromptSet: ...
    def __getitem__(self, index: int | slice) -> Prompt | PromptSet:
        return PromptSet(self._prompts[index]) if isinstance(index, slice) else self._prompts[index]

    def __add__(self, other: PromptSet) -> PromptSet:
        if not isinstance(other, PromptSet):
            return NotImplemented
        return PromptSet([*self, *other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptSet) and self._prompts == other._prompts

    def to_frame(self) -> pd.DataFrame:
        """A row for each prompt. `prompt` is the last user turn, and `messages` is all of it."""
        rows = [{"prompt": last_user_text(row["messages"]), **row} for row in self.to_records()]
        return pd.DataFrame(rows, columns=_FRAME_COLUMNS)

    def duplicates(self) -> pd.DataFrame:
        """Prompts that repeat under another item or label, up to case and spaces."""
        groups = self.duplicate_groups()
        rows = self.to_frame().iloc[[index for group in groups for index in group]]
        return rows.assign(group=[n for n, group in enumerate(groups) for _ in group])

    def duplicate_groups(self) -> list[list[int]]:
        same = defaultdict(list)
        for index, prompt in enumerate(self):
            same[prompt.gist, prompt.rival and prompt.reply].append(index)
        return [
            group
            for group in same.values()
            if len({(self[n].item or n, self[n].label) for n in group}) > 1
        ]

    def to_records(self) -> list[dict[str, Any]]:
        """Dicts that can be stored as JSON, and that `from_records` restores exactly."""
        return [vars(prompt) | {"messages": as_messages(prompt.messages)} for prompt in self]

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Any]]) -> PromptSet:
        try:
            return cls(Prompt(**record) for record in records)
        except TypeError as error:
            raise InputError(
                f"These records are not from to_records() ({error}). Use read_prompts()."
            ) from None

    def __repr__(self) -> str:
        counts = Counter[str](prompt.label or "unlabeled" for prompt in self)
        counts["crossed"] = sum(prompt.crossed for prompt in self)
        kinds = (*LABELS, "unlabeled", "crossed")
        details = ", ".join(f"{counts[kind]} {kind}" for kind in kinds if counts[kind])
        return f"PromptSet({counted(len(self), 'prompt')}{': ' if details else ''}{details})"

    def _repr_html_(self) -> str:
        frame = self[:_PREVIEW_ROWS].to_frame().drop(columns="messages").dropna(axis=1, how="all")
        return f"<p>{escape(repr(self))}</p>{frame.to_html(escape=True, na_rep='')}"


def as_prompts(conversations: PromptSet | Sequence[Conversation]) -> PromptSet:
    """Return a prompt set as it is, and a list of conversations as unlabeled prompts."""
    if isinstance(conversations, PromptSet):
        prompts = conversations
    else:
        entries = enumerate(_listed(conversations), 1)
        prompts = PromptSet(_as_prompt(entry, number) for number, entry in entries)
    if not prompts:
        raise InputError("There are no conversations. Give a list with at least one.")
    return prompts


def check_replies(replies: Sequence[str] | None, prompts: PromptSet) -> None:
    if replies is not None and (isinstance(replies, str) or len(replies) != len(prompts)):
        raise InputError(f"Give a list of {len(prompts)} replies, one for each prompt.")


def _listed(conversations: object) -> list[Any]:
    if isinstance(conversations, str):
        raise InputError(
            f"Expected a list of conversations, not the string {shown(conversations)}. "
            "Put one prompt in a list, as [prompt], or read a file with read_prompts(path)."
        )
    if isinstance(conversations, os.PathLike | pd.DataFrame):
        kind = "a data frame" if isinstance(conversations, pd.DataFrame) else "a path"
        raise InputError(
            f"Expected a list of conversations, not {kind}. Read it with read_prompts() first."
        )
    # A set has no order for the results to follow.
    if isinstance(conversations, Mapping | set | bytes) or not isinstance(conversations, Iterable):
        raise InputError(
            f"Expected a list of conversations, not {shown(conversations)}. "
            "Give a list of strings, or of lists of messages."
        )
    return list(conversations)


def _as_prompt(entry: Any, number: int) -> Prompt:
    if isinstance(entry, Prompt):
        return entry
    if isinstance(entry, Mapping):
        raise InputError(
            f"Expected a list of conversations, but entry {number} is {shown(entry)}. "
            + (
                "Put a single chat in a list, as [messages]."
                if "role" in entry
                else "Read rows with read_prompts() first."
            )
        )
    with located(f"Conversation {number}"):
        return Prompt(entry)
