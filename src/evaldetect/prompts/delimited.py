"""CSV and TSV text, as spreadsheets and people write it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.grids import HEADER_SEARCH_ROWS, under_header
from evaldetect.prompts.problems import shown

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab"}


def parse_delimited(
    text: str, file: str, columns: Columns, default_delimiter: str
) -> list[tuple[str, dict[str, str]]]:
    """Return the place and the cells of each row under the header."""
    lines = io.StringIO(text).readlines()
    with _cells_as_long_as(len(text)):
        start, delimiter = _find_header(lines, columns, default_delimiter)
        above = [_split(line, delimiter) for line in lines[:start][-2:]]
        body = _rows("".join(lines[start + 1 :]), start + 1, delimiter, file)
        advice = (
            f"Put text that holds a {_DELIMITERS[delimiter]} in double quotes, or add the extra "
            "column to the header."
        )
        header = _split(lines[start], delimiter)
        return under_header(f"{file}, row {start + 1}", above, header, body, columns, advice)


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
        return columns.count(_split(lines[index], delimiter))

    filled = [index for index, line in enumerate(lines) if line.strip()][:HEADER_SEARCH_ROWS]
    delimiters = dict.fromkeys([default_delimiter, *_DELIMITERS])
    return max(((index, each) for index in filled for each in delimiters), key=known_columns)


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
