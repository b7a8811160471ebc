"""Digests of everything that decides a pass's result, so that the store is never stale."""

import json
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from hashlib import shake_128
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.nn.modules import module as torch_modules
from xxhash import xxh3_128

from evaldetect.engine.network import Network
from evaldetect.storage.files import checksum, tensor_bytes

# Hooks that users add through TransformerLens come from its `hook_points`, so they are foreign.
_LIBRARIES = (
    "transformers.",
    "peft.",
    "accelerate.",
    "torch.nn.",
    "transformer_lens.model_bridge.",
)
_BLOCK, _BYTES_AT_ONCE = 2**14, 2**26
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")
_VERSIONS = [version(name) for name in ("evaldetect", "torch", "transformers")]


class Fingerprint:
    """Names a network as it stands. Its weights are read again only when PyTorch sees them change.

    A write through `.data` leaves no trace, so none of these may outlive the call that made it.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._seen: list[tuple[int, int]] | None = None
        self._held: list[Tensor] = []  # so that no new weight can take an old one's address
        self._weights = ""

    def key(self, *job: Any) -> str | None:
        """None if the network holds something that cannot be hashed, and so must not be stored."""
        network, parts = self._network, list(self._network.module.modules())
        weights = list(network.module.state_dict().values())
        if runs_foreign_code(parts) or not all(map(_is_plain, weights)):
            return None
        seen = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
        if seen != self._seen:
            self._seen, self._held, self._weights = seen, weights, hash_weights(network.module)
        config = network.module.config.to_dict()
        config.pop("_name_or_path", None)
        adapters = [
            [getattr(part, name, None) for name in _ADAPTER_STATE]
            for part in parts
            if hasattr(part, "adapter_layer_names")
        ]
        device = network.device.type
        runtime = [network.dtype, device, network.attention, torch.is_autocast_enabled(device)]
        runtime += [_VERSIONS, [type(part).__name__ for part in parts]]
        return digest([self._weights, config, adapters, runtime, job])


def digest(content: Any) -> str:
    sums: dict[int, str] = {}  # many arms can share one large tensor

    def plain(thing: Any) -> Any:
        if isinstance(thing, Tensor | np.ndarray):
            if id(thing) not in sums:
                sums[id(thing)] = checksum(torch.as_tensor(thing))
            return [list(thing.shape), str(thing.dtype), sums[id(thing)]]
        if isinstance(thing, re.Pattern):
            return [thing.pattern, thing.flags]
        return [type(thing).__name__, vars(thing)] if is_dataclass(thing) else str(thing)

    return xxh3_128(json.dumps(content, default=plain).encode()).hexdigest()


def hash_weights(module: torch.nn.Module) -> str:
    hasher = xxh3_128()
    for weight in _weights(module):
        hasher.update(tensor_bytes(block_sums(weight) if weight.is_cuda else weight))
    return hasher.hexdigest()


def block_sums(weight: Tensor) -> Tensor:
    """A digest made on the weight's own device, so that little is copied from it.

    Each block's 32-bit words are weighted by random 64-bit keys and summed. A changed block keeps
    its sum for at most one choice of keys in 2**33.
    """
    data = weight.detach().contiguous().flatten().view(torch.uint8)
    keys, sums = _keys(weight.device), []
    for part in data.split(_BYTES_AT_ONCE):
        words = torch.nn.functional.pad(part, (0, -len(part) % (4 * len(keys)))).view(torch.int32)
        sums.append((words.view(-1, len(keys)) * keys).sum(1))
    return torch.cat(sums)


@cache
def _keys(device: torch.device) -> Tensor:
    return torch.tensor(np.frombuffer(shake_128().digest(8 * _BLOCK), "<i8"), device=device)


def _weights(module: torch.nn.Module) -> Iterator[Tensor]:
    for part in module.modules():
        with align_module_device(part):  # fetches any that are offloaded
            yield from part.parameters(recurse=False)
            for name, buffer in part.named_buffers(recurse=False):
                if name not in part._non_persistent_buffers_set:
                    yield buffer


def _is_plain(weight: object) -> bool:
    return type(weight) is Tensor and not weight.is_quantized


def runs_foreign_code(parts: list[torch.nn.Module]) -> bool:
    found = [*torch_modules._global_forward_hooks.values()]
    found += torch_modules._global_forward_pre_hooks.values()
    for part in parts:
        found += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        found += [vars(part)["forward"]] if "forward" in vars(part) else []
    names = (str(getattr(getattr(each, "func", each), "__module__", "")) for each in found)
    return not all(name.startswith(_LIBRARIES) for name in names)
