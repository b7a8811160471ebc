"""What every command does before and after its work."""

import sys
from pathlib import Path
from typing import Any

import typer


def prepare(out: Path | None) -> None:
    from transformers.utils.logging import disable_progress_bar

    from evaldetect.storage.files import check_folder

    if out:
        check_folder(out)
    if not sys.stderr.isatty():
        disable_progress_bar()


def finish(result: Any, out: Path) -> None:
    from evaldetect.storage.sharing import process

    if process().rank == 0:
        typer.echo(f"\n{result!r}\n\nReport: {result.save(out)}")
