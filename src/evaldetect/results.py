"""What every result can do: explain itself, be saved with its report, and load back."""

import filecmp
import json
import platform
import tempfile
import textwrap
from abc import abstractmethod
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError

from evaldetect.display.pages import Section, page, summary
from evaldetect.errors import InputError
from evaldetect.storage.files import PathLike, check_folder, read_json, write_json, write_text
from evaldetect.storage.sharing import locked

RESULT, REPORT = "result.json", "report.html"


class Record(BaseModel):
    """A frozen part of a result. JSON has no NaN, so one is written as the text "NaN"."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", arbitrary_types_allowed=True)

    @classmethod
    def parse(cls, path: Path, kind: str) -> Self:
        try:
            return cls.model_validate(read_json(path, kind))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{path} is damaged at {place}.") from None


class Result(Record):
    kind: ClassVar[str]

    settings: dict[str, Any] = {}

    @abstractmethod
    def finding(self) -> list[str]:
        """The result in plain words: a headline, then paragraphs."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """The result's parts of a report."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def plot(self) -> Any: ...

    def save(self, folder: PathLike) -> Path:
        """Write result.json, report.html and any tensors. Returns the report's path.

        Files of another result that these would replace move to a dated folder under `earlier/`.
        """
        folder = check_folder(folder)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
            fresh = Path(scratch)
            self.keep(fresh)
            title = f"evaldetect {self.kind}: {self.settings.get('model', 'unnamed model')}"
            write_text(
                fresh / REPORT, page(title, self.finding(), [*self.sections(), self._rerun()])
            )
            names = sorted((path.name for path in fresh.iterdir()), key=RESULT.__eq__)
            files = [path.relative_to(fresh) for path in fresh.rglob("*") if path.is_file()]
            with locked(folder, "saving"):
                if any(filecmp.cmpfiles(fresh, folder, files, shallow=False)[1:]):
                    _set_aside(folder, names)
                    for name in names:  # result.json goes last: with it there, so is all the rest
                        (fresh / name).replace(folder / name)
        return folder / REPORT

    def keep(self, folder: Path) -> None:
        """Write what `load` needs, with no report."""
        self.save_extras(folder)
        write_json(folder / RESULT, self.kind, json.loads(self.model_dump_json()))

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        return cls.parse(Path(folder) / RESULT, cls.kind).with_extras(Path(folder))

    def save_extras(self, folder: Path) -> None:
        """Write the fields that JSON leaves out."""

    def with_extras(self, folder: Path) -> Self:
        return self

    def rerun_code(self) -> str | None:
        return None

    def _rerun(self) -> Section:
        shown = {name: value for name, value in self.settings.items() if value not in (None, {})}
        table = pd.DataFrame({"Setting": list(shown), "Value": list(map(str, shown.values()))})
        return Section("To rerun this", table=table, code=self.rerun_code())

    def __repr__(self) -> str:
        return "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in self.finding())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return summary(self.finding(), self.to_frame())


@cache
def environment() -> dict[str, str]:
    names = ("evaldetect", "torch", "transformers")
    found = ", ".join(f"{name} {version(name)}" for name in names)
    return {"versions": f"{found}, Python {platform.python_version()}"}


def _set_aside(folder: Path, names: list[str]) -> None:
    record = folder / ".saved"
    owned = record.read_text().split() if record.is_file() else []
    old = [path for name in {*names, *owned} if (path := folder / Path(name).name).exists()]
    if old:
        aside = folder / "earlier" / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
        aside.mkdir(parents=True)
        for path in sorted(old, key=lambda path: path.name != RESULT):
            path.replace(aside / path.name)
    write_text(record, "\n".join(names))
