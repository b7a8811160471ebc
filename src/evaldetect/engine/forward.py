"""One forward pass with hooks on, all of which are gone when it returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from evaldetect.engine import kernels
from evaldetect.engine.network import Network
from evaldetect.engine.points import Point, Tap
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

    logits_at: Ints | Tensor | None = None  # None stops the pass after the deepest of `points`
    points: tuple[Point, ...] = ()
    cells: Ints | None = None  # the only tokens whose output is read, if not `logits_at`
    on_point: Callable[[Point, Tensor, Tensor], None] = lambda point, hidden, moved: None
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
    start = resume[0] if resume else -1
    scored = watch.logits_at is not None
    stop = len(network.blocks) - 1 if scored else max(point.layer for point in watch.points)
    wanted = {*watch.points, *shifts.ambient.points, *shifts.arms.points}
    wanted |= {Point(layer) for layer in (start, *watch.save, *([] if scored else [stop]))}
    waiting = {each for each in wanted if start <= each.after and 0 <= each.layer <= stop}
    unarmed = replace(nodes, arm=np.zeros_like(nodes.arm))

    def visit(point: Point, found: Any) -> Any:
        waiting.discard(point)
        state = (found if isinstance(found, Tensor) else found[0]).contiguous()
        if state.shape[:-1] != inputs["input_ids"].shape:
            raise InputError(
                f"{type(network.module).__name__} is not supported: block {point.layer} gives the "
                f"shape {tuple(state.shape)}, which is not one {point.part} vector a token."
            )
        if state.requires_grad:
            state = state.clone()  # autograd forbids writing to some tensors in place
        hidden = state.view(-1, state.shape[-1])
        if resume and point == Point(start):
            hidden[: len(nodes)] = resume[1]
        elif point in shifts.ambient.points:
            shifts.ambient.apply(point, hidden, unarmed)
        if point.part == "residual" and point.layer in watch.save:
            watch.save[point.layer](hidden[: len(nodes)])
        moved = shifts.arms.apply(point, hidden, nodes)
        if point in watch.points:
            watch.on_point(point, hidden, moved)
        if point == Point(stop) and not scored:
            raise _Finished
        return state if isinstance(found, Tensor) else type(found)((state, *found[1:]))

    def before_head(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        index = torch.as_tensor(watch.logits_at, device=args[0].device)
        return args[0].flatten(0, 1)[index][None]

    output = None
    with ExitStack() as stack, suppress(_Finished):
        for point in waiting:
            stack.enter_context(hook(network.tap(point), partial(visit, point)))
        if scored:
            stack.enter_context(network.head.register_forward_pre_hook(before_head))
        cells = watch.logits_at if scored else watch.cells
        whole = stop in watch.save or waiting & {Point(stop, "mlp"), Point(stop, "neurons")}
        if network.packable and cells is not None and len(cells) and not whole:
            stack.enter_context(_only_at(network.blocks[stop].get_submodule("mlp"), cells))
        if network.takes_our_attention:
            stack.enter_context(network.attending(kernels.NAME))
        for layer in range(start + 1):
            stack.enter_context(_skipped(network.blocks[layer]))
        output = network.module(**inputs, return_dict=True)
    if waiting:
        raise RuntimeError(
            f"The hook on block {min(waiting).layer} never fired: "
            f"{type(network.module).__name__} does not call it, so it cannot be read or edited."
        )
    return output


def hook(tap: Tap, visit: Callable[[Any], Any]) -> RemovableHandle:
    """Pass a tap's tensor, or the tuple that begins with it, through `visit`."""
    if tap.is_input:
        return tap.module.register_forward_pre_hook(lambda module, args: visit(args))
    return tap.module.register_forward_hook(lambda module, args, output: visit(output))


@contextmanager
def _only_at(mlp: nn.Module, cells: Ints | Tensor) -> Iterator[None]:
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
