"""Writes that either happen whole or not at all, and versioned JSON."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_64_hexdigest

from evaldetect.errors import InputError

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has finished writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # by the user's umask, which safetensors ignores
        yield scratch
        scratch.chmod(mode)
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_folder(folder: PathLike) -> Path:
    """Make an output folder, so that one that cannot be written fails before any long work."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    return Path(folder)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def as_text(cell: Any) -> Any:
        runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if runs else cell

    write_text(path, table.map(as_text).to_csv(index=False, lineterminator="\n"))


def write_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    write_text(path, _stamp(kind, content))


def read_json(path: Path, kind: str | None = None) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(
            f"{path.parent} holds no saved {kind or 'result'}: {path.name} is missing."
        )
    return _unstamp(path.read_bytes(), path, kind)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, torch.Tensor], content: Mapping[str, Any]
) -> None:
    """Save tensors as safetensors, with `content` in the header."""
    with atomic(path) as scratch:
        whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
        try:
            save_file(whole, scratch, {"evaldetect": _stamp(kind, content)})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write {path}: {error}") from None


@contextmanager
def open_tensors(path: Path, kind: str | None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Memory-map a file from `write_tensors`. Yields the handle and the header's content."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file, _unstamp((file.metadata() or {}).get("evaldetect", "{}"), path, kind)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def read_tensor(path: Path, key: str | None) -> torch.Tensor:
    """One tensor of a safetensors or .npy file that any tool wrote."""
    try:
        if path.suffix == ".npy":
            return torch.as_tensor(np.load(path, allow_pickle=False))
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            if key in names or (key is None and len(names) == 1):
                found: torch.Tensor = file.get_tensor(key or names[0])
                return found
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors or .npy: {error}. Pickles, such as .pt files, are "
            "never opened: load one yourself, and pass the tensor to ed.Direction."
        ) from None
    raise InputError(f"{path} holds the tensors {', '.join(names[:20])}. Pick one with key=.")


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def checksum(tensor: torch.Tensor) -> str:
    return xxh3_64_hexdigest(tensor_bytes(tensor))


def _stamp(kind: str, content: Mapping[str, Any]) -> str:
    return json.dumps({"format": kind, "version": FORMAT_VERSION, **content}, allow_nan=False)


def _unstamp(text: str | bytes, path: Path, kind: str | None) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or not {"format", "version"} <= content.keys():
        hint = " For a plain tensor, give its layer." * (kind == "direction")
        raise InputError(f"{path} was not saved by evaldetect.{hint}")
    if kind is not None and content["format"] != kind:
        raise InputError(f"{path} holds a saved {content['format']}, not the {kind} asked for.")
    if content["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {content['version']}, and this evaldetect reads up to "
            f"{FORMAT_VERSION}. Upgrade evaldetect."
        )
    return content
