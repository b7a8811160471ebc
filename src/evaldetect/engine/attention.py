"""Attention over a tree, through the module's own cache and mask arguments.

Nodes are dealt into short rows. Every layer writes its keys and values to a pool, then hands each
row only the ancestors of its own nodes. So the linear layers see no repeated token and no padding,
while attention stays as cheap as on one prompt, however large the pack.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache

from evaldetect.engine.kernels import Pooled
from evaldetect.engine.network import Network
from evaldetect.engine.sequences import Ints, Nodes

_ROW_WIDTHS = (1, 16, 32, 64, 128, 256, 1024)
_FETCH_COST = 24  # fetching a key costs about as much as this many queries attending to it


class KeyPool(Cache):
    """Keys and values by slot, for every layer."""

    def __init__(self, capacity: int) -> None:
        super().__init__(layers=[])
        self._capacity = capacity
        self._stored: dict[tuple[int, int], torch.Tensor] = {}
        self._slots: slice | torch.Tensor = slice(0)  # that the next pass fills
        self._count = 0
        self._gathers = True  # or leaves that to the attention function
        self._wanted = torch.empty(0)

    def take(self, other: KeyPool, slots: Ints) -> None:
        """Fill the first slots with some of another pool's, which is emptied on the way."""
        self._slots = slice(len(slots))
        for name in list(other._stored):
            self._store(name, other._stored.pop(name)[slots])

    def aim(self, first: int, paths: Ints, wanted: Ints) -> None:
        """Have the next pass fill slots from `first` on, and read the `[row, key]` `wanted`."""
        self._slots, self._count = slice(first, first + len(paths)), len(paths)
        self._wanted = torch.as_tensor(wanted)

    def aim_at(self, slots: torch.Tensor, wanted: torch.Tensor) -> None:
        """The same for slots that only the device knows."""
        self._slots, self._count, self._wanted = slots, len(slots), wanted

    def inputs(
        self,
        network: Network,
        token: torch.Tensor,
        position: torch.Tensor,
        mask: Callable[[int | None], torch.Tensor],
    ) -> dict[str, Any]:
        """The module's arguments for the next pass. `mask` takes the size of a sliding window."""
        self._gathers, windows = not network.takes_our_attention, network.windows
        masks = (
            {kind: mask(window) for kind, window in windows.items()}
            if isinstance(windows, dict)
            else mask(windows)
        )
        return {
            "input_ids": token,
            "position_ids": position,
            "attention_mask": masks,
            network.cache_name: self,
            "use_cache": True,
        }

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[Any, Any]:
        return self._swap((layer_idx, 0), key_states), self._swap((layer_idx, 1), value_states)

    def _swap(self, name: tuple[int, int], states: torch.Tensor) -> Pooled | torch.Tensor:
        stored = self._store(name, states.transpose(1, 2).flatten(0, 1)[: self._count])
        self._wanted = self._wanted.to(stored.device)
        pooled = Pooled(stored.contiguous(), self._wanted)
        return pooled.rows(slice(None)) if self._gathers else pooled

    def _store(self, name: tuple[int, int], fresh: torch.Tensor) -> torch.Tensor:
        if name not in self._stored:
            self._stored[name] = fresh.new_empty((self._capacity, *fresh.shape[1:]))
        self._stored[name][self._slots] = fresh
        return self._stored[name]


class PathPool(KeyPool):
    """For a tree walked once, depth first: later nodes need only the last node's ancestors."""

    def __init__(self) -> None:
        super().__init__(0)
        self._path, self._kept = np.zeros(0, dtype=np.int64), torch.empty(0)

    def aim(self, first: int, paths: Ints, wanted: Ints) -> None:
        slots = np.concatenate([self._path, first + np.arange(len(paths))])
        super().aim(first, paths, np.searchsorted(slots, wanted))
        self._path = paths[-1][paths[-1] >= 0]
        self._kept = torch.as_tensor(np.searchsorted(slots, self._path))

    def _store(self, name: tuple[int, int], fresh: torch.Tensor) -> torch.Tensor:
        stored = torch.cat([self._stored[name], fresh]) if name in self._stored else fresh
        self._kept = self._kept.to(stored.device)
        self._stored[name] = stored[self._kept]
        return stored


@dataclass(frozen=True)
class TreeRows:
    """Lays nodes out as the inputs of one forward pass."""

    network: Network
    pool: KeyPool
    past_switch: bool  # whether these sequences take longrope's long frequencies

    def inputs(self, nodes: Nodes, paths: Ints, first_slot: int) -> dict[str, Any]:
        """The module's arguments for nodes that fill the pool from `first_slot` on."""
        count = len(nodes)
        # A filler token at a far position makes longrope treat early tokens as long ones.
        rows, width = _shape(paths, count + self.past_switch)
        index = np.arange(rows * width).clip(max=count - 1)
        position = nodes.position[index].reshape(rows, width)
        own, paths = paths, paths[index].reshape(rows, width, -1)
        wanted, column = _keys_of_rows(paths)
        self.pool.aim(first_slot, own, wanted)

        def mask(window: int | None) -> torch.Tensor:
            visible = paths >= 0
            if window is not None:
                visible &= np.arange(paths.shape[-1]) > position[..., None] - window
            return _additive_mask(visible, column, wanted.shape[1], self.network)

        token, given = (
            torch.tensor(array, device=self.network.device)
            for array in (nodes.token[index].reshape(rows, width), position)
        )
        if self.past_switch:
            given[-1, -1] = cast(int, self.network.rope_switch)
        return self.pool.inputs(self.network, token, given, mask)


def _shape(paths: Ints, cells: int) -> tuple[int, int]:
    """The rows and width that make attention cheapest: wide rows share keys, narrow ones skip."""
    length = (paths >= 0).sum(1)
    added = ((paths[1:] != paths[:-1]) & (paths[1:] >= 0)).sum(1)
    total = np.concatenate([[0], np.cumsum(added)])

    def cost(shape: tuple[int, int]) -> int:
        rows, width = shape
        first = np.arange(0, len(paths), width)
        last = (first + width - 1).clip(max=len(paths) - 1)
        keys = int((length[first] + total[last] - total[first]).max())
        return rows * keys * (width + _FETCH_COST)

    counts = (-(-cells // width) for width in _ROW_WIDTHS)
    return min(((rows, -(-cells // rows)) for rows in counts), key=cost)


def _keys_of_rows(paths: Ints) -> tuple[Ints, NDArray[np.int32]]:
    """The [row, key] slots that each row needs, and the column of each ancestor among them."""
    fresh = paths >= 0
    fresh[:, 1:] &= paths[:, 1:] != paths[:, :-1]
    column = fresh.reshape(len(paths), -1).cumsum(1, dtype=np.int32).reshape(paths.shape) - 1
    # Spare columns repeat a real key: masking would not hide a NaN in an unwritten slot.
    wanted = np.repeat(paths[:, :1, 0], column.max() + 1, axis=1)
    wanted[np.nonzero(fresh)[0], column[fresh]] = paths[fresh]
    return wanted, np.maximum.accumulate(np.where(fresh, column, 0), axis=1)


def _additive_mask(
    visible: NDArray[np.bool_], column: NDArray[np.int32], keys: int, network: Network
) -> torch.Tensor:
    # Eager attention adds the mask to its scores, so a boolean one would hide nothing.
    shape, dtype = (*visible.shape[:2], keys + 1), network.dtype
    mask = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=network.device)
    target = torch.as_tensor(np.where(visible, column, keys), device=network.device)
    return mask.scatter_(2, target.long(), 0.0)[:, None, :, :keys].contiguous()
