"""How processes share a store, so that each piece of work is done once.

They never talk to each other. A piece is claimed by a file lock, which ends with its process, so
whatever a killed one had claimed falls to the others.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from evaldetect.storage.files import PathLike


class Process(NamedTuple):
    """This process's place among those that torchrun or `accelerate launch` started."""

    rank: int
    local_rank: int
    world_size: int


def process() -> Process:
    names = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    return Process(*(int(os.environ.get(name) or default) for name, default in names.items()))


def store_root(store: PathLike | bool) -> Path | None:
    """The folder that a `store` argument names, if any."""
    root = (os.environ.get("EVALDETECT_STORE") or "activations") if store is True else store
    return Path(root).absolute() if root else None


def locked(folder: Path, name: object, *, wait: bool = True) -> FileLock:
    return FileLock(folder / ".locks" / str(name), timeout=-1 if wait else 0)


def each_once(
    folder: Path, count: int, is_done: Callable[[int], bool], work: Callable[[int], None]
) -> Iterator[int]:
    """Yield each number below `count` once its piece is done, here or by another process."""
    # Starting apart also helps on a file system whose locks do not reach other machines.
    first = process().rank * count // process().world_size
    waiting = [(first + step) % count for step in range(count)]
    for wait in (False, True):
        taken, waiting = waiting, []
        for number in taken:
            try:
                if not is_done(number):  # a finished store may be read-only, so look first
                    with locked(folder, number, wait=wait):
                        if not is_done(number):
                            work(number)
            except Timeout:
                waiting.append(number)
            else:
                yield number
