"""What every command does before and after its work."""

import sys
from pathlib import Path
from typing import Any

import typer
lazy from transformers.utils.logging import disable_progress_bar

lazy from evaldetect.storage.files import check_folder
lazy from evaldetect.storage.sharing import process


def prepare(out: Path | None) -> None:
    if out:
        check_folder(out)
    if not sys.stderr.isatty():
        disable_progress_bar()


def finish(result: Any, out: Path) -> None:
    if process().rank == 0:
        typer.echo(f"\n{result!r}\n\nReport: {result.save(out)}")
