"""Excel workbooks, whose cells may not hold the text that was typed into them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from openpyxl import load_workbook

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.grids import HEADER_SEARCH_ROWS, under_header

_AS_TEXT = "Format the column as Text, and type it again."


@dataclass(frozen=True)
class Unreadable:
    """A cell that is an error if its column is used."""

    reason: str


def parse_workbook(path: Path, file: str, columns: Columns) -> list[tuple[str, dict[str, Any]]]:
    """The rows of the one visible sheet that has the columns."""
    try:
        typed, saved = (load_workbook(path, data_only=computed) for computed in (False, True))
    except Exception as error:  # from the zip, the XML or the reader, of many kinds
        raise InputError(f"{file}: This is damaged, or is not an xlsx workbook: {error}") from None
    grids = {
        sheet.title: _grid(sheet, saved[sheet.title])
        for sheet in typed.worksheets
        if sheet.sheet_state == "visible"
    }
    if not (filled := {title: grid for title, grid in grids.items() if grid}):
        raise InputError(f"{file}: The workbook is empty. Add a header and at least one row.")
    headers = {
        title: max(list(grid)[:HEADER_SEARCH_ROWS], key=lambda row: columns.count(grid[row]))
        for title, grid in filled.items()
    }
    fitting = [title for title, row in headers.items() if columns.fits(filled[title][row])]
    if len(fitting) > 1:
        raise InputError(
            f"{file}: The sheets {' and '.join(map(repr, fitting))} both have the columns. Hide "
            "all but one, or pass pandas.read_excel(path, sheet_name, dtype=str, na_filter=False)."
        )
    title = max(fitting or headers, key=lambda each: columns.count(filled[each][headers[each]]))
    grid, start, place = filled[title], headers[title], f"{file}, sheet {title!r}, row"
    above = [grid.get(row, []) for row in (start - 2, start - 1)]
    body = ((f"{place} {row}", cells) for row, cells in grid.items() if row > start)
    return under_header(f"{place} {start}", above, grid[start], body, columns, "Name its column.")


def _grid(typed: Any, saved: Any) -> dict[int, list[Any]]:
    """The rows that hold anything, by number. A range merged down a column fills its rows."""
    # Walking the sheet's rectangle would take minutes if one far cell has a format.
    cells = {
        place: text
        for place, cell in typed._cells.items()
        if (text := _text(cell, saved.cell(*place))) != ""
    }
    rows = {row for row, _ in cells}
    for merged in typed.merged_cells.ranges:
        if (first := (merged.min_row, merged.min_col)) in cells:
            spanned = rows.intersection(range(merged.min_row, merged.max_row + 1))
            cells |= {(row, merged.min_col): cells[first] for row in spanned}
    used = sorted({column for _, column in cells})
    return {row: [cells.get((row, column), "") for column in used] for row in sorted(rows)}


def _text(typed: Any, saved: Any) -> str | Unreadable:
    value, cell = saved.value, f"Cell {typed.coordinate}"
    if saved.data_type == "e" or (typed.data_type == "f" and value is None):
        if saved.data_type == "str":
            return ""  # a formula whose value is no text at all
        return Unreadable(f"{cell} is a formula with no value: {typed.value!r}. {_AS_TEXT}")
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if isinstance(value, bool):
        return str(value)
    if saved.is_date or saved.number_format not in ("General", "0", "@"):
        shown = f"{value} in the format {saved.number_format!r}"
        return Unreadable(f"{cell} holds {shown}, which may not be what was typed. {_AS_TEXT}")
    return f"{value:.15g}" if isinstance(value, float) else str(value)
