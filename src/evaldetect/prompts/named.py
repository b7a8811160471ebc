"""Tasks and cues by a built-in name or a file's, as commands and study files give them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaldetect.errors import InputError
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues, read_cues
from evaldetect.prompts.tasks import Task, read_task

_HERE = Path()


def is_file(name: str, home: Path = _HERE) -> bool:
    return bool(Path(name).suffix) or (home / name).is_file()


def named_task(source: str, home: Path = _HERE, **options: Any) -> Task:
    """`options` are `read_task`'s, where a metric may also be "regex:PATTERN"."""
    options = {name: value for name, value in options.items() if value is not None}
    if options.get("metric", "").startswith("regex:"):
        try:
            options["metric"] = re.compile(options["metric"].removeprefix("regex:"))
        except re.error as error:
            raise InputError(f"The metric is not a regular expression: {error}.") from None
    if is_file(source, home):
        return read_task(home / Path(source).expanduser(), **options)
    if "columns" in options:
        raise InputError(f"{source!r} is not a file, so it has no columns to map.")
    return replace(builtin.task(source), **options)


def named_cues(names: Sequence[str], home: Path = _HERE) -> Cues:
    first, *rest = (
        read_cues(home / Path(name).expanduser()) if is_file(name, home) else builtin.cues(name)
        for name in names
    )
    return sum(rest, first)
