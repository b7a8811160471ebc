"""Steering as a GGUF control vector, for llama.cpp."""

from pathlib import Path

import torch
lazy import gguf

from evaldetect.engine.edits import Edit, as_edit
from evaldetect.errors import InputError, require_extra
from evaldetect.models.model import Model
from evaldetect.storage.files import PathLike, atomic


def export_gguf(model: Model, edit: Edit, path: PathLike) -> Path:
    """Write a file for `--control-vector`, which at a scale of 1 is this edit.

    llama.cpp adds `direction.L` to the output of zero-indexed block L, on every token.
    """
    require_extra("gguf", "gguf", "Exporting a control vector")

    as_edit(edit).compile(model.network)
    sums: dict[int, torch.Tensor] = {}
    for step in edit.steps:
        layer = step.direction.layer
        if (step.kind, step.tokens, step.direction.part) != ("steer", "all", "residual"):
            raise InputError(
                "A control vector can only add to the residual stream, on every token. Use "
                f'ed.steer(direction, strength, tokens="all"), not: {Edit((step,))}.'
            )
        if layer == 0:
            raise InputError("llama.cpp has no control vector for layer 0.")
        sums[layer] = sums.get(layer, 0) + step.size * step.direction.unit
    if not sums:
        raise InputError("There is no edit to export.")
    with atomic(Path(path)) as scratch:
        writer = gguf.GGUFWriter(scratch, "controlvector")
        writer.add_string("controlvector.model_hint", model.network.config.model_type)
        writer.add_int32("controlvector.layer_count", len(sums))
        for layer in sorted(sums):
            writer.add_tensor(f"direction.{layer}", sums[layer].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return Path(path)
