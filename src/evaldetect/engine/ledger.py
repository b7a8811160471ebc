"""Keeps each pack's result, so that runs resume, repeat for free and spread over processes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evaldetect.engine.fingerprint import Fingerprint
from evaldetect.engine.network import Network
from evaldetect.errors import InputError
from evaldetect.storage.files import check_folder, checksum, open_tensors, write_tensors
from evaldetect.storage.sharing import each_once


class Ledger:
    """The packs that one network has run. With no `root`, it keeps nothing."""

    def __init__(self, network: Network, root: Path | None = None) -> None:
        self._fingerprint, self._root = Fingerprint(network), root

    def results(
        self, job: Callable[[], Any], count: int, work: Callable[[int], Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each number below `count` with its `work`, in any order. `job` gives all its inputs."""
        if not (self._root and count and (key := self._fingerprint.key(job()))):
            yield from ((number, work(number)) for number in range(count))
            return
        folder, found = self._root / "passes" / key, {}

        def is_done(number: int) -> bool:
            try:
                with open_tensors(folder / f"{number}.safetensors", "pass") as (file, header):
                    values = file.get_tensor("values").clone()
            except InputError:
                check_folder(folder)
                return False
            found[number] = values.float() if values.is_floating_point() else values
            return bool(header.get("of") == [key, number, list(values.shape), checksum(values)])

        def keep(number: int) -> None:
            found[number] = values = work(number)
            if values.is_floating_point() and torch.equal(values.bfloat16().float(), values):
                values = values.bfloat16()
            header = {"of": [key, number, list(values.shape), checksum(values)]}
            write_tensors(folder / f"{number}.safetensors", "pass", {"values": values}, header)

        for number in each_once(folder, count, is_done, keep):
            yield number, found.pop(number)
