"""CSV and TSV text, as spreadsheets and people write it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns, column_name
from evaldetect.prompts.problems import located, shown

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab"}
_HEADER_SEARCH_LINES = 30


def parse_delimited(
    text: str, file: str, columns: Columns, default_delimiter: str
) -> list[tuple[str, dict[str, str]]]:
    """Return the place and the cells of each row under the header."""
    lines = io.StringIO(text).readlines()
    with _cells_as_long_as(len(text)):
        start, delimiter = _find_header(lines, columns, default_delimiter)
        names = [column_name(cell) for cell in _split(lines[start], delimiter)]
        with located(f"{file}, row {start + 1}"):
            columns.check_unique(names)
            columns.check(names)
            _check_title(lines[:start], names, delimiter)
        rows = [
            (place, cells)
            for place, cells in _rows("".join(lines[start + 1 :]), start + 1, delimiter, file)
            # Files that were joined end to end repeat their header.
            if any(cells) and [column_name(cell) for cell in cells] != names
        ]
    _check_widths(rows, names, delimiter)
    return [(place, dict(zip(names, cells, strict=False))) for place, cells in rows]


@contextmanager
def _cells_as_long_as(size: int) -> Iterator[None]:
    # The limit is global to the process, so it is put back.
    previous = csv.field_size_limit(max(size, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], columns: Columns, default_delimiter: str) -> tuple[int, str]:
    """The first line and delimiter that give the most known columns."""

    def known_columns(candidate: tuple[int, str]) -> int:
        index, delimiter = candidate
        return len(columns.known.intersection(map(column_name, _split(lines[index], delimiter))))

    filled = [index for index, line in enumerate(lines) if line.strip()][:_HEADER_SEARCH_LINES]
    delimiters = dict.fromkeys([default_delimiter, *_DELIMITERS])
    return max(((index, each) for index in filled for each in delimiters), key=known_columns)


def _check_title(above: list[str], names: list[str], delimiter: str) -> None:
    """A header that was sorted in among the rows must not cost the rows above it."""
    width = sum(map(bool, names))
    full = [line for line in above[-2:] if sum(map(bool, _split(line, delimiter))) >= width]
    if width > 1 and len(full) == 2:
        raise InputError(
            f"The header has rows of data above it, such as {shown(full[-1].strip())}. "
            "Move it to the top, or leave an empty row between a title and the header."
        )


def _rows(body: str, header_row: int, delimiter: str, file: str) -> Iterator[tuple[str, list[str]]]:
    # Strict reading catches unclosed quotes, but also refuses a space after a closing one.
    quoted_cell = rf'(?:^|(?<={delimiter}))( *"(?:[^"]++|"")*+") *(?={delimiter}|$)'
    lines = io.StringIO(re.sub(quoted_cell, r"\1", body, flags=re.MULTILINE)).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = header_row
    while (index := reader.line_num) < len(lines):
        row, line = row + 1, header_row + index + 1
        # A cell with line breaks makes a spreadsheet's rows and an editor's lines differ.
        place = f"{file}, row {row}" + ("" if row == line else f" (line {line})")
        try:
            cells = next(reader)
        except csv.Error:
            raise InputError(
                f"{place}: A quote is unclosed, or text follows a closing quote, in "
                f"{shown(lines[index].strip())}. Put the whole cell in double quotes, "
                'and write each quote inside it twice ("").'
            ) from None
        yield place, [cell.strip() for cell in cells]


def _check_widths(rows: list[tuple[str, list[str]]], names: list[str], delimiter: str) -> None:
    # Unnamed columns on the left are a margin, or the index that pandas writes.
    margin = next(index for index, name in enumerate(names) if name)
    for place, cells in rows:
        pairs = zip(names[margin:], cells[margin:], strict=False)
        # Even an empty extra cell counts: it can be an empty last column, pushed to the right.
        if len(cells) > len(names) or any(cell and not name for name, cell in pairs):
            raise InputError(
                f"{place}: This row has more cells than the header has names: "
                f"{shown(cells, 200)}. Put text that holds a {_DELIMITERS[delimiter]} in "
                "double quotes, or add the extra column to the header."
            )
