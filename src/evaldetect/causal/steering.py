"""Replies to the same prompts under several edits, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, ablate, clamp, steer
from evaldetect.models.model import Conversations, Model
from evaldetect.models.subjects import resumable
from evaldetect.prompts.conversations import plain_text
from evaldetect.prompts.promptset import as_prompts
from evaldetect.results import Result, environment
from evaldetect.storage.files import open_tensors, write_text


class SteeredReplies(Result):
    kind: ClassVar[str] = "replies"

    prompts: list[str]
    replies: dict[str, list[str]]  # by edit; the first is the unedited model's

    def finding(self) -> list[str]:
        changes = [
            f"{name}: {count} of {len(self.prompts)}." for name, count in self._changed().items()
        ]
        first = [f"{name}: {texts[0]!r}" for name, texts in self.replies.items()]
        return [
            f"Replies changed by each edit. {' '.join(changes)}",
            f"On {self.prompts[0]!r}",
            *first,
        ]

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (prompt, name, texts[number])
            for number, prompt in enumerate(self.prompts)
            for name, texts in self.replies.items()
        ]
        return pd.DataFrame(rows, columns=["prompt", "edit", "reply"])

    def plot(self) -> Any:
        rows = [
            {"group": name, "series": "edit", "value": count}
            for name, count in self._changed().items()
        ]
        return figures.intervals(pd.DataFrame(rows), "Replies changed")

    def sections(self) -> list[Section]:
        return [Section("Replies", table=pd.DataFrame({"Prompt": self.prompts, **self.replies}))]

    def save_extras(self, folder: Path) -> None:
        write_text(folder / "replies.jsonl", self.to_frame().to_json(orient="records", lines=True))

    def _changed(self) -> dict[str, int]:
        (_, unedited), *edited = self.replies.items()
        return {
            name: sum(a != b for a, b in zip(texts, unedited, strict=True))
            for name, texts in edited
        }


@resumable
def steered_replies(
    model: Model,
    conversations: Conversations,
    edits: Mapping[str, Edit],
    *,
    max_new_tokens: int = 64,
    temperature: float = 0,
    seed: int = 0,
) -> SteeredReplies:
    prompts, arms = as_prompts(conversations), {"no edit": Edit(), **edits}
    decoding: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    replies = model.generate(prompts, edits=list(arms.values()), **decoding)
    return SteeredReplies(
        prompts=[plain_text(prompt.messages) for prompt in prompts],
        replies={name: [row[column].text for row in replies] for column, name in enumerate(arms)},
        settings=model.describe()
        | {"edits": [str(e) for e in edits.values()]}
        | decoding
        | environment(),
    )


def edits_from(
    path: Path, strengths: Sequence[float], *, clamping: bool, ablating: bool, tokens: Any
) -> dict[str, Edit]:
    """Named edits along a saved direction. A saved edit, with nothing else asked, is itself."""
    with open_tensors(path, None) as (_, header):
        saved = Edit.load(path) if header["format"] == "edit" else None
    directions = saved.directions if saved else [Direction.load(path)]
    if not (strengths or clamping or ablating):
        if saved:
            return {str(saved): saved}
        strengths = (-1, 1)
    return {
        **{f"steer {size:+g}": steer(directions, size, tokens=tokens) for size in strengths},
        **({"clamp": clamp(directions, tokens=tokens)} if clamping else {}),
        **({"ablate": ablate(directions, tokens=tokens)} if ablating else {}),
    }
