"""A decoding step as a CUDA graph: one launch, where Python would make a thousand.

A graph replays fixed kernels on fixed memory. So tokens, masks and edits are all tensors on the
device, and a finished row stays in the batch, running its last token again.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from evaldetect.engine.attention import KeyPool
from evaldetect.engine.fingerprint import runs_foreign_code
from evaldetect.engine.forward import Shifts, Watch, forward
from evaldetect.engine.network import Network
from evaldetect.engine.sequences import Ints, Nodes
from evaldetect.engine.shifts import HeldShifts

FEWEST_TURNS = 4  # recording a step costs about as much as running two from Python

_MOST_TURNS = 128  # a graph attends over the keys of its last turn from its first
_FREE_ROWS = 96  # so few rows take no longer than reading the weights does
_LIVE_SHARE = 0.7
_ROUTED_TYPES = frozenset({"mixtral", "qwen3_moe"})
_KNOWN_PARTS = (
    "transformers.models.", "transformers.activations", "transformers.pytorch_utils",
    "torch.nn.modules.", "peft.tuners.lora.layer",
)  # fmt: skip
_RECORDING = Lock()
_stream = cache(torch.cuda.Stream)  # one a device, because cuBLAS keeps a workspace for each


def suits(network: Network) -> bool:
    """Whether a step's kernels depend on shapes alone. A replay would skip any Python in it."""
    module, parts = network.module, list(network.module.modules())
    rope = str(getattr(network.config, "rope_parameters", None))
    return (
        {each.device for each in chain(module.parameters(), module.buffers())} == {network.device}
        and all(type(weight) is nn.Parameter for weight in module.parameters())
        and all(type(part).__module__.startswith(_KNOWN_PARTS) for part in parts)
        and not runs_foreign_code(parts)
        and not torch.is_autocast_enabled(network.device.type)
        and network.config.model_type not in _ROUTED_TYPES
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def available(network: Network) -> bool:
    return network.device.type == "cuda" and os.environ.get("EVALDETECT_CUDA_GRAPHS") == "1"


def recorded(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record `work` without running it. Each replay overwrites the last one's result."""
    graph = torch.cuda.CUDAGraph()
    recording = torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local")
    with _RECORDING, torch.cuda.device(device), recording:
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Step:
    """The next logits of one set of rows, for up to `turns` turns."""

    def __init__(
        self, network: Network, shifts: Shifts, pool: KeyPool, nodes: Nodes, paths: Ints, turns: int
    ) -> None:
        device = network.device
        self._network, self._pool, self._nodes = network, pool, nodes
        self._turns, self._live = min(turns, _MOST_TURNS), np.arange(len(nodes))
        self._columns = np.zeros((3, len(nodes)), dtype=np.int64)  # token, position and slot
        self._fed = torch.tensor(self._columns, device=device)
        # PyTorch's fused attention copies a mask whose rows are not a multiple of 16 long.
        keys = -(-(int(nodes.position.max()) + self._turns) // 16) * 16
        wanted = np.pad(paths, ((0, 0), (0, keys)), constant_values=-1)[:, :keys]
        # Spare columns repeat a real key: masking would not hide a NaN in an unwritten slot.
        self._wanted = torch.tensor(np.where(wanted < 0, paths[:, :1], wanted), device=device)
        self._shifts = (
            HeldShifts(shifts.ambient, replace(nodes, arm=np.zeros_like(nodes.arm)), device),
            HeldShifts(shifts.arms, nodes, device),
        )
        self._replay: Callable[[], Tensor] = recorded(self._logits, device)

    def serves(self, rows: int) -> bool:
        """False when its turns are over, or a smaller batch would repay its recording."""
        size = len(self._nodes)
        return self._turns > 0 and (size <= _FREE_ROWS or rows > _LIVE_SHARE * size)

    def advance(self, kept: Ints, nodes: Nodes, slots: Ints) -> Tensor:
        """Run `nodes`, which continue the `kept` ones of the last turn's rows."""
        self._live, self._turns = self._live[kept], self._turns - 1
        self._columns[:, self._live] = nodes.token, nodes.position, slots
        self._fed.copy_(torch.from_numpy(self._columns))
        for shifts in self._shifts:
            shifts.move_to(self._columns[1])
        live = torch.as_tensor(self._live, device=self._fed.device)
        return self._replay().index_select(0, live)

    def _logits(self) -> Tensor:
        network, (token, position, slot) = self._network, self._fed[..., None]
        self._pool.aim_at(slot[:, 0], self._wanted.scatter_(1, position, slot))
        rows, keys = (torch.arange(size, device=slot.device) for size in self._wanted.shape)

        def mask(window: int | None) -> Tensor:
            hidden: Tensor = (keys > position) | (keys <= position - (window or len(keys)))
            return hidden[:, None, None].to(network.dtype).mul(torch.finfo(network.dtype).min)

        inputs = self._pool.inputs(network, token, position, mask)
        output = forward(network, inputs, self._nodes, Shifts(*self._shifts), Watch(rows))
        logits: Tensor = output.logits[0]
        return logits
