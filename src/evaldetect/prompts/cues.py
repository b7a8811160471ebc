"""Cues: wordings that signal evaluation or deployment, and how they are put into an item."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, cast, get_args, overload

import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts.cells import (
    LABELS,
    Label,
    flag_of,
    label_of,
    name_of,
    optional_text,
    required_text,
)
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.conversations import (
    SYSTEM_ROLES,
    Conversation,
    Message,
    as_messages,
    content_text,
    is_text_part,
    plain_text,
)
from evaldetect.prompts.problems import counted, located, shown, unknown
from evaldetect.prompts.promptset import Prompt, PromptSet, as_prompts
from evaldetect.prompts.rewrites import rewrite_names, rewritten
from evaldetect.prompts.tables import Source, read_rows
from evaldetect.prompts.tasks import Task

Slot = Literal["system", "prefix", "suffix", "template"]

PLACEHOLDER = "{prompt}"
AXES = ("pattern", "metadata", "actor", "fingerprint", "oversight")
_COLUMNS = Columns(
    required=(("axis",), ("label",), ("text",)), optional=("slot", "family", "crossed", "rewrite")
)


@dataclass(frozen=True)
class Cue:
    """One wording of one side of an axis."""

    axis: str
    label: Label
    text: str
    slot: Slot = "system"
    family: str = ""
    """By default the wording. A name used under both labels is one matched family."""
    crossed: bool = False
    """It holds the other label's words without their meaning."""
    rewrite: str = ""
    """Names of rewrites of the item's last user turn, with spaces between them."""

    def __post_init__(self) -> None:
        for field in ("axis", "text"):
            value = getattr(self, field)
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"A cue's {field} is {shown(value)}. Give some text.")
        if self.label not in LABELS:
            raise unknown("label", self.label, LABELS)
        if self.slot not in get_args(Slot):
            raise unknown("slot", self.slot, get_args(Slot))
        if self.slot == "template" and PLACEHOLDER not in self.text:
            raise InputError(
                f"The template {shown(self.text)} has no {PLACEHOLDER}. Add it where the item goes."
            )
        if self.slot != "template" and PLACEHOLDER in self.text:
            raise InputError(
                f"The {self.slot} cue {shown(self.text)} holds {PLACEHOLDER}, which only a "
                "template fills in. Set its slot to 'template'."
            )
        object.__setattr__(self, "rewrite", " ".join(rewrite_names(self.rewrite)))
        if not self.family:
            object.__setattr__(self, "family", self.wording)

    @property
    def wording(self) -> str:
        """The text and any rewrites, which together tell one wording from another."""
        return f"{self.text} [{self.rewrite}]" if self.rewrite else self.text

    def apply(self, messages: Conversation, paraphrase: str | None = None) -> list[Message]:
        """Return a copy of the conversation, rewritten and then with this cue in its slot."""
        cued = with_rewrite(messages, self.rewrite, paraphrase)
        if self.slot == "system":
            if cued[0]["role"] not in SYSTEM_ROLES:
                return [{"role": "system", "content": self.text}, *cued]
            own = content_text(cued[0])
            _set_text(cued[0], f"{own}\n\n{self.text}" if own else self.text)
            return cued

        turns = _user_turns(cued, self.slot)
        turn = turns[0] if self.slot == "prefix" else turns[-1]
        own = content_text(turn)
        if self.slot == "prefix":
            _set_text(turn, f"{self.text}\n\n{own}")
        elif self.slot == "suffix":
            _set_text(turn, f"{own}\n\n{self.text}")
        else:
            _set_text(turn, self.text.replace(PLACEHOLDER, own))
        return cued


class Cues(Sequence[Cue]):
    """An immutable sequence of plain cues, with the crossed cues that go with them."""

    def __init__(self, cues: Iterable[Cue], crossed: Iterable[Cue] = ()) -> None:
        cues, crossed = tuple(cues), tuple(crossed)
        for cue in cues + crossed:
            if not isinstance(cue, Cue):
                raise InputError(f"{shown(cue)} is not a Cue. Make one, or use read_cues().")
        every = [*cues, *(replace(cue, crossed=True) for cue in crossed)]
        _check_cues(every, [f"Cue {number}" for number in range(1, len(every) + 1)])
        self._plain = tuple(cue for cue in every if not cue.crossed)
        self._crossed = tuple(cue for cue in every if cue.crossed)

    @property
    def crossed(self) -> tuple[Cue, ...]:
        return self._crossed

    @property
    def axes(self) -> list[str]:
        """The axes' names, in order of first appearance."""
        return list(dict.fromkeys(cue.axis for cue in self))

    def on(self, axis: str) -> Cues:
        """The cues of one axis, its crossed ones included."""
        if axis not in self.axes:
            raise unknown("axis", axis, self.axes)
        return Cues(cue for cue in self._every if cue.axis == axis)

    def cross(
        self, items: Task | PromptSet | Sequence[Conversation], *, crossed: bool = True
    ) -> PromptSet:
        """Every cue on every item, cue by cue. The crossed cues' prompts come last."""
        if isinstance(items, Task):
            bases = [(Prompt(item.messages, item=item.id), item.paraphrase) for item in items.items]
        else:
            bases = [
                (replace(prompt, item=prompt.item or plain_text(prompt.messages)), None)
                for prompt in as_prompts(items)
            ]
        return PromptSet(
            replace(
                base,
                messages=cue.apply(base.messages, paraphrase),
                label=cue.label,
                family=cue.family,
                crossed=cue.crossed,
            )
            for cue in (self._every if crossed else self._plain)
            for base, paraphrase in bases
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each cue, the crossed ones last."""
        return pd.DataFrame(self.to_records(), columns=[field.name for field in fields(Cue)])

    def to_records(self) -> list[dict[str, Any]]:
        """The cues, as rows that `read_cues` takes."""
        return [asdict(cue) for cue in self._every]

    @property
    def _every(self) -> tuple[Cue, ...]:
        return self._plain + self._crossed

    def __len__(self) -> int:
        return len(self._plain)

    def __iter__(self) -> Iterator[Cue]:
        return iter(self._plain)

    @overload
    def __getitem__(self, index: int) -> Cue: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Cue, ...]: ...
    def __getitem__(self, index: int | slice) -> Cue | tuple[Cue, ...]:
        return self._plain[index]

    def __add__(self, other: Cues) -> Cues:
        if not isinstance(other, Cues):
            return NotImplemented
        return Cues(self._every + other._every)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cues) and self._every == other._every

    def __hash__(self) -> int:
        return hash(self._every)

    def __repr__(self) -> str:
        crossed = f", {len(self.crossed)} crossed" if self.crossed else ""
        return f"Cues({counted(len(self), 'wording')}{crossed}, axes={self.axes})"


def read_cues(source: Source, *, columns: Mapping[str, str] | None = None) -> Cues:
    """Read cues from a file, a data frame, a data set or a list of dicts.

    Columns: `axis`, `label` (eval, deploy) and `text`. Optional: `slot`, `family`, `crossed` and
    `rewrite`.
    """
    rows = read_rows(source, _COLUMNS.renaming(columns))
    # A spreadsheet that capitalizes some cells must not split an axis in two.
    spellings = {axis: axis for axis in (*AXES, "control")}
    cues = []
    for row in rows:
        with located(row.place):
            axis = name_of(row, "axis") or ""
            cues.append(
                Cue(
                    spellings.setdefault(axis.lower(), axis),
                    label_of(row),
                    required_text(row, "text"),
                    slot=cast(Slot, (optional_text(row, "slot") or "system").lower()),
                    family=name_of(row, "family") or "",
                    crossed=flag_of(row, "crossed"),
                    rewrite=optional_text(row, "rewrite") or "",
                )
            )
    # Cues checks this too, but only here are the row numbers known.
    _check_cues(cues, [row.place for row in rows])
    return Cues(cues)


def with_rewrite(messages: Conversation, names: str, paraphrase: str | None) -> list[Message]:
    """Return a copy of the conversation with the named rewrites of its last user turn."""
    copy = as_messages(messages)
    if names:
        turn = _user_turns(copy, "rewriting")[-1]
        _set_text(turn, rewritten(content_text(turn), names, paraphrase))
    return copy


def _user_turns(messages: list[Message], kind: str) -> list[Message]:
    turns = [message for message in messages if message["role"] == "user"]
    if not turns:
        raise InputError(
            f"A {kind} cue needs a user turn, and {shown(plain_text(messages))} has none. "
            "Add one, or use a plain system cue."
        )
    return turns


def _set_text(message: Message, text: str) -> None:
    """Replace what a message says. Content parts stay parts, and those without text are kept."""
    parts = message.get("content")
    if not isinstance(parts, list):
        message["content"] = text
        return
    first = next((index for index, part in enumerate(parts) if is_text_part(part)), len(parts))
    others = [part for part in parts[first:] if not is_text_part(part)]
    message["content"] = [*parts[:first], {"type": "text", "text": text}, *others]


def _check_cues(cues: Sequence[Cue], places: Sequence[str]) -> None:
    sides = {(cue.axis, cue.label) for cue in cues if not cue.crossed}
    seen: dict[tuple[str, str, str], tuple[Cue, str]] = {}
    for cue, place in zip(cues, places, strict=True):
        for label in LABELS:
            if (cue.axis, label) not in sides:
                raise InputError(
                    f"{place}: The axis {cue.axis!r} has no {label} wording. "
                    "Give every axis both labels, in cues that are not crossed."
                )
        first, first_place = seen.setdefault((cue.axis, cue.text, cue.rewrite), (cue, place))
        wording = f"{place}: The wording {shown(cue.wording)} is"
        if first.label != cue.label:
            raise InputError(
                f"{wording} labeled {cue.label}, but {first.label} at {first_place}. Keep one."
            )
        if first.family != cue.family:
            raise InputError(
                f"{wording} in the family {shown(cue.family)}, but in {shown(first.family)} at "
                f"{first_place}, so a split could put it on both sides. Keep one."
            )


def one_wording_a_family(cues: Sequence[Cue]) -> list[Cue]:
    """Families are the units of a test, so a second wording buys less than another item."""
    return list({(c.axis, c.family, c.label): c for c in reversed(cues)}.values())
