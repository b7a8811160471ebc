"""A header and the rows under it, as people lay them out in any spreadsheet."""

from collections.abc import Iterable, Sequence
from typing import Any

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.problems import located, shown

HEADER_SEARCH_ROWS = 30


def under_header(
    place: str,
    above: Sequence[list[Any]],
    header: list[Any],
    body: Iterable[tuple[str, list[Any]]],
    columns: Columns,
    if_too_wide: str,
) -> list[tuple[str, dict[str, Any]]]:
    """The place and the cells of each row. `above` has the two rows before the header."""
    names = list(map(columns.name, header))
    with located(place):
        columns.check_unique(names)
        columns.check(names)
        _check_title(above, names)
    # Unnamed columns on the left are a margin, or the index that pandas writes.
    margin = next(index for index, name in enumerate(names) if name)
    rows = []
    for where, cells in body:
        # Files that were joined end to end repeat their header.
        if not any(cells) or list(map(columns.name, cells)) == names:
            continue
        pairs = zip(names[margin:], cells[margin:], strict=False)
        # Even an empty extra cell counts: it can be an empty last column, pushed to the right.
        if len(cells) > len(names) or any(cell and not name for name, cell in pairs):
            raise InputError(
                f"{where}: This row has more cells than the header has names: "
                f"{shown(cells, 200)}. {if_too_wide}"
            )
        rows.append((where, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))))
    return rows


def _check_title(above: Sequence[list[Any]], names: list[str]) -> None:
    """A header that was sorted in among the rows must not cost the rows above it."""
    width = sum(map(bool, names))
    if width > 1 and sum(sum(map(bool, cells)) >= width for cells in above) == 2:
        raise InputError(
            f"The header has rows of data above it, such as {shown(above[-1])}. "
            "Move it to the top, or leave an empty row between a title and the header."
        )
