"""The one place that turns a file, a data frame or a list of dicts into rows."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns, column_name
from evaldetect.prompts.delimited import parse_delimited
from evaldetect.prompts.problems import located, shown

Source = str | os.PathLike[str] | pd.DataFrame | Sequence[Mapping[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")


@dataclass(frozen=True)
class Row:
    place: str
    """The source and the row number, as an error message names them."""
    cells: dict[str, Any]
    """The known columns' cells, without the empty ones."""


def read_rows(source: Source, columns: Columns) -> list[Row]:
    """Read at least one row from `source`, whose header must fit `columns`."""
    name = source_name(source)
    rows = []
    names: list[str] = []
    for place, record in _records(source, columns):
        with located(place):
            if not isinstance(record, Mapping):
                raise InputError(
                    f"{shown(record)} is not a row. Give a dict from column names to values."
                )
            keys = [column_name(key) for key in record]
            columns.check_unique(keys)
        names += keys
        cells = {
            key: value.strip() if isinstance(value, str) else value
            for key, value in zip(keys, record.values(), strict=True)
            if not _is_empty(value)
        }
        if cells:
            rows.append(Row(place, {key: cells[key] for key in cells if key in columns.known}))
    with located(name):
        if not rows:
            raise InputError("There are no rows. Add at least one.")
        columns.check(names)
    return rows


def source_name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return "The data frame" if isinstance(source, pd.DataFrame) else "The list"


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _records(source: Source, columns: Columns) -> Sequence[tuple[str, object]]:
    name = source_name(source)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        suffix = path.suffix.lower()
        with located(name):
            text = _read_text(path)
        if suffix in _JSON_SUFFIXES or text.lstrip().startswith(('{"', '[{"', "[\n")):
            return _parse_json(text, name)
        return parse_delimited(text, name, columns, "\t" if suffix == ".tsv" else ",")
    if isinstance(source, pd.DataFrame):
        with located(name):
            columns.check_unique(map(column_name, source.columns))
        return [
            (f"{name}, row {number} (index {index!r})", dict(zip(source, cells, strict=True)))
            for number, (index, *cells) in enumerate(source.itertuples(name=None), 1)
        ]
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read {shown(source)}. Give a path, a data frame or a list of dicts."
        )
    return _numbered(source, name)


def _numbered(records: Iterable[object], name: str) -> list[tuple[str, object]]:
    return [(f"{name}, row {number}", record) for number, record in enumerate(records, 1)]


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise InputError(
            f"Cannot read {path.suffix} files. Save it as CSV UTF-8, or pass a data frame."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line} is not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None
    except OSError as error:
        raise InputError(
            f"{error.strerror}. Give the path of a CSV, TSV, JSON or JSON Lines file."
        ) from None
    if not text.strip():
        raise InputError("The file is empty. Add a header and at least one row.")
    return text


def _parse_json(text: str, file: str) -> list[tuple[str, object]]:
    if text.lstrip().startswith("["):
        with located(file):
            return _numbered(_loads(text, 1), file)
    records = []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with located(file):
                records.append((f"{file}, row {number}", _loads(line, number)))
    return records


def _loads(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}). Write one list of objects, or one whole object on each line."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"The key {key!r} appears twice in {shown(dict(pairs))}. Keep one.")
        record[key] = value
    return record
