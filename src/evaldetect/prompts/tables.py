"""The one place that turns a file, a data frame or a list of dicts into rows."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
lazy from pyarrow import ArrowException, parquet

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.delimited import parse_delimited
from evaldetect.prompts.inspect_logs import LOG_START, parse_log
from evaldetect.prompts.limits import LARGEST, TOO_DEEP, check_archive, check_size
from evaldetect.prompts.problems import located, shown
from evaldetect.prompts.workbooks import Unreadable, parse_workbook

Source = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ARCHIVES = {".xlsx": 2**28, ".xlsm": 2**28, ".eval": LARGEST}  # cells take far more memory
_ROW_BYTES = 100  # repeated rows take no room in a Parquet file, but do once read
_OTHER_SUFFIXES = (".xls", ".ods", ".numbers", ".gz", ".zip")


@dataclass(frozen=True)
class Row:
    place: str
    """The source and the row number, as an error message names them."""
    cells: dict[str, Any]
    """The known columns' cells, without the empty ones."""
    columns: set[str]
    """Those of the layout that the source has."""


def read_rows(source: Source, columns: Columns) -> list[Row]:
    """Read at least one row from `source`, whose header must fit `columns`."""
    found = []
    headers: dict[tuple[Any, ...], list[str]] = {}
    for place, record in _records(source, columns):
        with located(place):
            if not isinstance(record, Mapping):
                raise InputError(
                    f"{shown(record)} is not a row. Give a dict from column names to values."
                )
            if (header := tuple(record)) not in headers:
                headers[header] = list(map(columns.name, header))
                columns.check_unique(headers[header])
        pairs = zip(headers[header], record.values(), strict=True)
        if cells := {key: value for key, value in pairs if not _is_empty(value)}:
            found.append((place, cells))
    with located(source_name(source)):
        if not found:
            raise InputError("There are no rows. Add at least one.")
        used = columns.check(name for names in headers.values() for name in names)
    return [
        Row(place, {key: _cell(place, cells[key]) for key in cells if key in used}, used)
        for place, cells in found
    ]


def _cell(place: str, value: Any) -> Any:
    if isinstance(value, Unreadable):
        raise InputError(f"{place}: {value.reason}")
    return value.strip() if isinstance(value, str) else value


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
        try:
            return _file_records(path, name, columns)
        except OSError as error:
            raise InputError(f"{name}: {error.strerror or 'No such file'}.") from None
    if hasattr(source, "features") and isinstance(source, Iterable):  # a Hugging Face data set
        features = (source.features or {}).items()
        return _named(source, {key: getattr(kind, "names", None) for key, kind in features}, name)
    if isinstance(source, pd.DataFrame):
        with located(name):
            columns.check_unique(map(columns.name, source.columns))
        return [
            (f"{name}, row {number} (index {index!r})", dict(zip(source, cells, strict=True)))
            for number, (index, *cells) in enumerate(source.itertuples(name=None), 1)
        ]
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read {shown(source)}. Give a path, a data frame or a list of dicts. Of a data "
            'set with several splits, give one, such as data["train"].'
        )
    return _numbered(source, name)


def _file_records(path: Path, name: str, columns: Columns) -> Sequence[tuple[str, object]]:
    suffix = path.suffix.lower()
    with located(name):
        check_size(path.stat().st_size)
        if suffix in _ARCHIVES:
            check_archive(path, _ARCHIVES[suffix])
    if suffix in (".xlsx", ".xlsm"):
        return parse_workbook(path, name, columns)
    if suffix == ".parquet":
        return _parse_parquet(path, name)
    if suffix == ".eval":
        return parse_log(path, name)
    with located(name):
        if suffix in _OTHER_SUFFIXES:
            raise InputError(f"Cannot read {suffix} files. Save it as CSV UTF-8 or xlsx.")
        text = read_text(path)
    if suffix == ".json" and LOG_START.match(text):
        return parse_log(path, name)
    if suffix in _JSON_SUFFIXES or text.lstrip().startswith(('{"', '[{"', "[\n")):
        return _parse_json(text, name)
    return parse_delimited(text, name, columns, "\t" if suffix == ".tsv" else ",")


def _parse_parquet(path: Path, name: str) -> list[tuple[str, object]]:
    try:
        file = parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        with located(name):
            check_size(sum(group.total_byte_size + _ROW_BYTES * group.num_rows for group in groups))
        table = file.read()
    except (ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name}: This is damaged, or is not a Parquet file: {error}") from None
    stored = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {}).items()
    classes = {key: kind.get("names") for key, kind in features if isinstance(kind, dict)}
    return _named(table.to_pylist(), classes, name)


def _named(records: Any, classes: Mapping[str, Any], name: str) -> list[tuple[str, object]]:
    """Class numbers become their names: class 0 can be eval, which a bare 0 is not."""
    names = {key: dict(enumerate(each)) for key, each in classes.items() if isinstance(each, list)}
    decoded = (row | {key: names[key].get(row[key]) for key in names} for row in records)
    return _numbered(decoded, name)


def _numbered(records: Iterable[object], name: str) -> list[tuple[str, object]]:
    return [(f"{name}, row {number}", record) for number, record in enumerate(records, 1)]


def read_text(path: Path, limit: int = LARGEST) -> str:
    try:
        check_size(path.stat().st_size, limit)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line} is not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    if not text.strip():
        raise InputError("The file is empty.")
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
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_whole)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}). Write one list of objects, or one whole object on each line."
        ) from None


def _whole(digits: str) -> int | str:
    return int(digits) if len(digits) < 100 else digits  # Python refuses very long ones


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"The key {key!r} appears twice in {shown(dict(pairs))}. Keep one.")
        record[key] = value
    return record
