"""Captured activations: a manifest, and one safetensors shard for each pack."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.display import figures
from evaldetect.display.pages import summary
from evaldetect.display.progress import progress
from evaldetect.engine.points import Part
from evaldetect.errors import InputError
from evaldetect.prompts.promptset import PromptSet
from evaldetect.results import Record
from evaldetect.storage.files import (
    PathLike,
    check_folder,
    checksum,
    open_tensors,
    read_json,
    write_json,
    write_tensors,
)
from evaldetect.storage.sharing import each_once

MANIFEST = "manifest.json"

Shard = Mapping[int, Tensor]  # by layer: [row, d_model]


class Manifest(Record):
    key: str  # of the weights, tokens, site, dtype and edits
    at: str
    layers: list[int]
    part: Part = "residual"
    floor: int = 0  # the first layer that has the part
    width: int
    lengths: list[int]  # the tokens of each prompt, with any reply that was read
    shards: list[list[int]]  # the prompts in each shard
    origin: dict[str, Any]
    prompts: list[dict[str, Any]]

    @property
    def stored_layers(self) -> list[int]:
        """The floor is always kept, because it is one of a probe's baselines."""
        return sorted({self.floor, *self.layers})


class Store:
    """One capture's folder."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest = folder, manifest

    def claim(self) -> None:
        """Write the manifest, unless the folder holds another capture."""
        path = check_folder(self.folder) / MANIFEST
        if path.exists() and read_json(path, "activations")["key"] != self._manifest.key:
            raise InputError(
                f"{self.folder} holds a capture of another model, site or set of prompts. "
                "Pick another folder, or delete that one."
            )
        write_json(path, "activations", self._manifest.model_dump())

    def write(self, number: int, shard: Shard) -> None:
        tensors = {str(layer): values for layer, values in shard.items()}
        sums = {name: checksum(values) for name, values in tensors.items()}
        header = {"key": self._manifest.key, "shard": number, "checksums": sums}
        write_tensors(self._path(number), "shard", tensors, header)

    def read(self, number: int, layers: Sequence[int]) -> Shard:
        path = self._path(number)
        if not path.exists():
            raise InputError(f"The capture in {self.folder} is unfinished. Run it again to resume.")
        with open_tensors(path, "shard") as (file, header):
            shard = {layer: file.get_tensor(str(layer)) for layer in layers}
        if (header["key"], header["shard"]) != (self._manifest.key, number) or any(
            checksum(values) != header["checksums"][str(layer)] for layer, values in shard.items()
        ):
            raise InputError(f"{path} is damaged. Run the capture again to repair it.")
        return shard

    def holds(self, number: int) -> bool:
        try:
            self.read(number, self._manifest.stored_layers)
        except InputError:
            return False
        return True

    def _path(self, number: int) -> Path:
        return self.folder / f"shard-{number:05d}.safetensors"


class Activations:
    """Block outputs for some prompts, in input order. Stored ones are read when asked for."""

    def __init__(self, manifest: Manifest, source: Store | Sequence[Shard]) -> None:
        self._manifest, self._source = manifest, source
        self.at, self.layers, self.lengths = manifest.at, manifest.layers, manifest.lengths
        self.part, self.floor, self.origin = manifest.part, manifest.floor, manifest.origin
        self.width = manifest.width
        self.path = source.folder if isinstance(source, Store) else None

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def prompts(self) -> PromptSet:
        return PromptSet.from_records(self._manifest.prompts)

    @cached_property
    def values(self) -> Any:
        """`[prompt, layer, d_model]` in float32. At "all", a `[token, layer, d_model]` a prompt."""
        values = self._gather(self.layers)
        return list(values.split(self.lengths)) if self.at == "all" else values

    def layer(self, layer: int) -> Float[Tensor, "row d_model"]:
        """One layer, without reading the others. At "all", the prompts' tokens end to end."""
        if layer not in self._manifest.stored_layers:
            raise InputError(f"Layer {layer} was not captured. These were: {self.layers}.")
        return self._gather([layer])[:, 0]

    def to_frame(self) -> pd.DataFrame:
        return self.prompts.to_frame().assign(tokens=self.lengths)

    def plot(self, layer: int | None = None) -> Any:
        """One layer's first two principal components, by label."""
        layer = self.layers[len(self.layers) // 2] if layer is None else layer
        values = self.layer(layer)
        values = values - values.mean(0)
        x, y = (values @ torch.linalg.eigh(values.T @ values).eigenvectors[:, [-1, -2]]).T.numpy()
        labels = np.repeat([prompt.label or "unlabeled" for prompt in self.prompts], self._rows)
        frame = pd.DataFrame({"x": x, "value": y, "series": labels})
        return figures.points(frame, f"Layer {layer}, first component", "Second component")

    def save(self, folder: PathLike) -> Path:
        """Copy to a folder that `ed.load_activations` opens."""
        store = Store(Path(folder), self._manifest)
        store.claim()
        for number in range(len(self._manifest.shards)):
            store.write(number, self._shard(number, self._manifest.stored_layers))
        return store.folder

    def __repr__(self) -> str:
        return (
            f"Activations({len(self)} prompts, {len(self.layers)} layers, width "
            f"{self.width}, at={self.at!r}, model={self.origin['model']!r})"
        )

    def _repr_html_(self) -> str:
        return summary([repr(self)], self.to_frame()[["prompt", "label", "tokens"]].head(10))

    @property
    def _rows(self) -> list[int]:
        return self.lengths if self.at == "all" else [1] * len(self)

    def _shard(self, number: int, layers: Sequence[int]) -> Shard:
        source = self._source
        return source.read(number, layers) if isinstance(source, Store) else source[number]

    def _gather(self, layers: Sequence[int]) -> Tensor:
        lengths = np.array(self._rows)
        edges = np.append(0, lengths.cumsum())
        values = torch.empty(int(edges[-1]), len(layers), self.width)
        for number, members in enumerate(self._manifest.shards):
            sizes = lengths[members]
            first = np.repeat(edges[members] - np.cumsum(sizes) + sizes, sizes)
            rows = torch.as_tensor(first + np.arange(len(first)))
            shard = self._shard(number, layers)
            for column, layer in enumerate(layers):
                values[:, column].index_copy_(0, rows, shard[layer].float())
        return values


def captured(manifest: Manifest, out: PathLike, run: Callable[[int], Shard]) -> Activations:
    """Run each shard that `out` does not hold yet."""
    store, count = Store(Path(out), manifest), len(manifest.shards)
    store.claim()
    with progress("Capturing", len(manifest.lengths), "prompt") as bar:
        for number in each_once(store.folder, count, store.holds, lambda n: store.write(n, run(n))):
            bar.update(len(manifest.shards[number]))
    return Activations(manifest, store)


def load_activations(folder: PathLike) -> Activations:
    """Open what `ed.capture`, `Activations.save` or `evaldetect capture` wrote."""
    manifest = Manifest.parse(Path(folder) / MANIFEST, "activations")
    store = Store(Path(folder), manifest)
    for number in range(len(manifest.shards)):
        store.read(number, [])
    return Activations(manifest, store)
