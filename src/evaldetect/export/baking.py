"""An edit written into the weights of an ordinary checkpoint, where that is exact."""

import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from evaldetect.engine.anatomy import check_points
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, Step, ablate, as_edit
from evaldetect.engine.fingerprint import runs_foreign_code
from evaldetect.engine.network import Network
from evaldetect.engine.points import Point
from evaldetect.errors import InputError
from evaldetect.models.model import Model
from evaldetect.storage.files import PathLike, check_folder

_INPUTS = ("heads", "neurons")
_BIAS_OPTIONS = {
    "mlp": "mlp_bias", "neurons": "mlp_bias", "attention": "attention_bias",
    "heads": "attention_bias",
}  # fmt: skip


def orthogonalize(model: Model, direction: Direction) -> Edit:
    """Ablate a direction from all that writes to the residual stream, on every token.

    This is Arditi et al.'s ablation (arXiv 2406.11717), and `ed.bake` can write it into weights.
    """
    if not isinstance(direction, Direction) or direction.part != "residual":
        raise InputError("Only one Direction of the residual stream can be orthogonalized.")
    writers = [Point(n, part) for n in range(model.n_layers) for part in ("attention", "mlp")]
    moved = [
        replace(direction, layer=n, part=part) for n, part in [Point(0, "embedding"), *writers]
    ]
    return ablate(moved, tokens="all")


def bake(model: Model, edit: Edit, out: PathLike) -> Path:
    """Save a checkpoint that plain transformers runs as `model` runs under `edit`.

    Any adapter is merged. The model is copied, so this needs room for two.
    """
    edit, folder = model.active + as_edit(edit), Path(out)
    edit.compile(model.network)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Pick another folder.")
    # Steps are folded in from the weights outward, so those on a layer's input go last first.
    steps = [step for step in edit.steps[::-1] if step.direction.part in _INPUTS]
    # What is added at a block's output could as well be added by its MLP, after any edit there.
    rest = (step for step in edit.steps if step.direction.part not in _INPUTS)
    steps += sorted(rest, key=lambda step: step.direction.part == "residual")
    points = [_baked_at(model.network, step) for step in steps]
    network = Network(_copy(model, steps, points))
    with torch.no_grad():
        for step, point in zip(steps, points, strict=True):
            _write(network, step, point)
    with tempfile.TemporaryDirectory(dir=check_folder(folder.parent), prefix=".baking-") as scratch:
        whole = Path(scratch) / "checkpoint"
        network.module.save_pretrained(whole)
        model.tokenizer.save_pretrained(whole)
        whole.replace(folder)
    return folder


def _baked_at(network: Network, step: Step) -> Point:
    point = step.direction.point
    if step.kind == "clamp":
        raise _inexact("a clamp has its own mean for each kind of token, and spares the first")
    if step.tokens != "all":
        raise _inexact(f'weights act on every token, and the edit has tokens="{step.tokens}"')
    if point.part != "residual":
        return point
    if step.kind == "ablate":
        raise _inexact(
            "no weight lies on the residual stream's own path, so a direction cannot be taken from "
            "a block's output. ed.orthogonalize(model, direction) takes it from every writer"
        )
    check_points(network, [point := Point(point.layer, "mlp")])
    return point


def _copy(model: Model, steps: list[Step], points: list[Point]) -> Any:
    """A module that has the biases that the steps need, and whose embedding is its own."""
    module = model.network.module
    if runs_foreign_code(list(module.modules())) or model.network.is_bridged:
        raise _inexact("the model runs hooks or TransformerLens's blocks. Load it by name")
    if any(w.is_meta or type(w.data) is not Tensor for w in module.parameters()) or hasattr(
        module.config, "quantization_config"
    ):
        raise _inexact("its weights are quantized or offloaded")
    if hasattr(model.module, "merge_and_unload"):
        module = deepcopy(model.module).merge_and_unload()
    config = deepcopy(module.config)
    text = config.get_text_config(decoder=True)
    for step, point in zip(steps, points, strict=True):
        if point.part == "embedding":
            config.tie_word_embeddings = text.tie_word_embeddings = False
        elif step.kind == "steer" and hasattr(text, _BIAS_OPTIONS[point.part]):
            setattr(text, _BIAS_OPTIONS[point.part], True)
    weights = {name: weight.detach().cpu().clone() for name, weight in module.state_dict().items()}
    copy = type(module).from_pretrained(
        None, config=config, state_dict=weights, dtype=model.network.dtype, use_kernels=False
    )  # new biases start at zero
    copy.generation_config = deepcopy(module.generation_config)
    return copy


def _write(network: Network, step: Step, point: Point) -> None:
    unit, gauge = step.direction.unit, step.direction.gauge

    def changed(rows: Tensor, shift: float = 0.0) -> Tensor:
        wide = rows.float()
        return wide + (shift - (wide @ gauge)[..., None] * (step.kind == "ablate")) * unit

    if point.part == "embedding":
        for number, table in enumerate(_embeddings(network)):
            if step.size and type(table) is not nn.Embedding:
                raise _inexact("this model scales its embeddings")
            table.weight.copy_(changed(table.weight, step.size * (number == 0)))
        return
    tap = network.tap(point)
    layer: Any = tap.module
    if not isinstance(layer, nn.Linear | Conv1D):
        raise _inexact(f"layer {point.layer}'s {point.part} ends in a {type(layer).__name__}")
    if step.size and layer.bias is None:
        raise _inexact(f"steering needs a bias, and this architecture's {point.part} has none")
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight  # [in, out]
    if not tap.is_input:
        weight.copy_(changed(weight))
        if layer.bias is not None:
            layer.bias.copy_(changed(layer.bias, step.size))
    elif step.kind == "ablate":
        weight.copy_(weight.float() - gauge.outer(unit @ weight.float()))
    elif step.size:
        layer.bias.copy_(layer.bias + step.size * unit @ weight.float())


def _embeddings(network: Network) -> list[nn.Embedding]:
    """The token table and any table of positions, whose sum must be the first block's input."""
    decoder = network.module.get_decoder()
    parts = [part for part in decoder.children() if part is not network.blocks]
    tables = [part for part in parts if isinstance(part, nn.Embedding)]
    # One other part with weights is the final norm.
    if len([part for part in parts if [*part.parameters()]]) != len(tables) + 1:
        raise _inexact("its embeddings pass through other weights before the first block")
    return tables


def _inexact(reason: str) -> InputError:
    return InputError(f"Baking this edit would not be exact: {reason}.")
