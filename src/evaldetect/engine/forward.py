"""One forward pass with hooks on, all of which are gone when it returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evaldetect.engine.network import Network
from evaldetect.engine.sequences import Ints, Nodes
from evaldetect.engine.shifts import ShiftTable
from evaldetect.errors import InputError


class _Finished(Exception):
    """Raised from the deepest hook needed, to leave the later blocks unrun."""


@dataclass(frozen=True)
class Shifts:
    """All the edits of a run."""

    ambient: ShiftTable  # one arm, applied to every node
    arms: ShiftTable


@dataclass(frozen=True)
class Watch:
    """What to take from a pass."""

    logits_at: Ints | None = None  # None stops the pass after the deepest of `layers`
    layers: tuple[int, ...] = ()
    cells: Ints | None = None  # the only tokens whose output is read, if not `logits_at`
    on_layer: Callable[[int, Tensor, Tensor], None] = lambda layer, hidden, moved: None
    save: Mapping[int, Callable[[Tensor], None]] = field(default_factory=dict)  # before the arms


def forward(
    network: Network,
    inputs: Mapping[str, Any],
    nodes: Nodes,
    shifts: Shifts,
    watch: Watch,
    resume: tuple[int, Tensor] | None = None,
) -> Any:
    """Run the module on `inputs`, whose flattened tokens begin with `nodes`.

    `resume` gives a layer and its known output, so that the blocks up to it are skipped.
    Returns the module's output, with logits `[1, len(logits_at), vocabulary]`, if any were asked.
    """
    start = resume[0] if resume else 0
    stop = len(network.blocks) - 1 if watch.logits_at is not None else max(watch.layers)
    wanted = {start, *watch.layers, *watch.save, *shifts.ambient.layers, *shifts.arms.layers}
    waiting = {layer for layer in wanted if start <= layer <= stop}
    unarmed = replace(nodes, arm=np.zeros_like(nodes.arm))

    def on_block(layer: int, block: nn.Module, args: Any, output: Any) -> Any:
        waiting.discard(layer)
        state = (output if isinstance(output, Tensor) else output[0]).contiguous()
        if state.shape[:-1] != inputs["input_ids"].shape:
            raise InputError(
                f"{type(network.module).__name__} is not supported: block {layer} gives the shape "
                f"{tuple(state.shape)}, which is not one residual vector a token."
            )
        if state.requires_grad:
            state = state.clone()  # autograd forbids writing to some tensors in place
        hidden = state.view(-1, state.shape[-1])
        if resume and layer == start:
            hidden[: len(nodes)] = resume[1]
        elif layer in shifts.ambient.layers:
            shifts.ambient.apply(layer, hidden, unarmed)
        if layer in watch.save:
            watch.save[layer](hidden[: len(nodes)])
        moved = shifts.arms.apply(layer, hidden, nodes)
        if layer in watch.layers:
            watch.on_layer(layer, hidden, moved)
        if layer == stop and watch.logits_at is None:
            raise _Finished
        return state if isinstance(output, Tensor) else type(output)((state, *output[1:]))

    def before_head(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        index = torch.as_tensor(watch.logits_at, device=args[0].device)
        return args[0].flatten(0, 1)[index][None]

    output = None
    with ExitStack() as stack, suppress(_Finished):
        for layer in waiting:
            hook = partial(on_block, layer)
            stack.enter_context(network.blocks[layer].register_forward_hook(hook))
        if watch.logits_at is not None:
            stack.enter_context(network.head.register_forward_pre_hook(before_head))
        cells = watch.cells if watch.logits_at is None else watch.logits_at
        if network.packable and cells is not None and len(cells) and stop not in watch.save:
            stack.enter_context(_only_at(network.blocks[stop].get_submodule("mlp"), cells))
        stack.enter_context(network.fastest_attention(inputs))
        for layer in range(start + 1 if resume else 0):
            stack.enter_context(_skipped(network.blocks[layer]))
        output = network.module(**inputs, return_dict=True)
    if waiting:
        raise RuntimeError(
            f"The hook on block {min(waiting)} never fired: {type(network.module).__name__} does "
            "not call that block, so it cannot be read or edited."
        )
    return output


@contextmanager
def _only_at(mlp: nn.Module, cells: Ints) -> Iterator[None]:
    """Run the deepest MLP only on the tokens that are read: nothing attends to its output."""
    shapes = []

    def narrow(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        shapes.append(args[0].shape[:2])
        return args[0].flatten(0, 1)[torch.as_tensor(cells, device=args[0].device)][None]

    def widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        whole = output.new_zeros(shapes[-1].numel(), output.shape[-1])
        whole[torch.as_tensor(cells, device=output.device)] = output[0]
        return whole.view(*shapes[-1], -1)

    # A user's own hooks stay outside these two, so they still see every token.
    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen, prepend=True):
        yield


@contextmanager
def _skipped(block: nn.Module) -> Iterator[None]:
    own = vars(block).get("forward")  # Accelerate sets one on a block that it has placed
    try:
        vars(block)["forward"] = lambda hidden, *args, **kwargs: hidden
        yield
    finally:
        if own is None:
            vars(block).pop("forward", None)
        else:
            vars(block)["forward"] = own
