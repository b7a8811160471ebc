"""A digest of everything that decides an activation, so that the store is never stale."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules
from xxhash import xxh3_128

from evaldetect.engine.sequences import TokenSequence
from evaldetect.models.model import Model

_LIBRARY_HOOKS = ("transformers.", "peft.", "accelerate.")
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")


def fingerprint(model: Model, sequences: Sequence[TokenSequence], details: Any) -> str | None:
    """None if the model holds something that cannot be hashed, and so must not be cached."""
    network = model.network
    # Weights are hashed anew each time: an in-place change leaves no other trace.
    weights = network.module.state_dict()
    if _has_foreign_hooks(network.module) or not all(map(_is_plain, weights.values())):
        return None
    digest = xxh3_128()
    for tensor in [*weights.values(), *(direction.vector for direction in model.active.directions)]:
        digest.update(tensor_bytes(tensor))
    for sequence in sequences:
        digest.update(
            np.array([len(sequence.ids), sequence.prompt_length, *sequence.ids]).tobytes()
        )
    config = network.module.config.to_dict()
    config.pop("_name_or_path", None)
    adapters = [
        [getattr(layer, name, None) for name in _ADAPTER_STATE]
        for layer in network.module.modules()
        if hasattr(layer, "adapter_layer_names")
    ]
    runtime = [str(network.dtype), network.device.type, network.attention, version("transformers")]
    runtime.append(str(torch.is_autocast_enabled(network.device.type)))
    described = [list(weights), config, adapters, runtime, model.active.header(), details]
    digest.update(json.dumps(described, default=str).encode())
    return digest.hexdigest()


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _is_plain(weight: object) -> bool:
    return type(weight) is torch.Tensor and not weight.is_meta and not weight.is_quantized


def _has_foreign_hooks(module: torch.nn.Module) -> bool:
    tables = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
    for part in module.modules():
        tables += [part._forward_hooks, part._forward_pre_hooks]
    return any(
        not str(getattr(hook, "__module__", "")).startswith(_LIBRARY_HOOKS)
        for table in tables
        for hook in table.values()
    )
