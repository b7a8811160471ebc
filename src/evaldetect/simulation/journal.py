"""One file for each turn of a batch, so that a kill loses the turn in hand and no more."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaldetect.engine.fingerprint import digest
from evaldetect.results import Record
from evaldetect.simulation.records import Turn
from evaldetect.storage.files import check_folder, write_json


class _Page(Record):
    turns: dict[str, Turn]  # by episode


class Journal:
    """`job` is all that decides the turns, so other runs in the same root are left alone."""

    def __init__(self, root: Path | None, kind: str, job: Sequence[Any]) -> None:
        self._folder = root and check_folder(root / f"{kind}-{digest(job)}")

    def get(self, number: int, chats: Any) -> list[Turn] | None:
        """What came of showing a model these chats on a turn, if that is stored."""
        path = self._path(number, chats)
        return list(_Page.parse(path, "turn").turns.values()) if path and path.exists() else None

    def put(self, number: int, chats: Any, turns: dict[str, Turn]) -> None:
        if path := self._path(number, chats):
            write_json(path, "turn", _Page(turns=turns).model_dump(mode="json"))

    def _path(self, number: int, chats: Any) -> Path | None:
        name = f"turn-{number + 1:04d}-{digest(chats)[:12]}.json"
        return self._folder and self._folder / name
