"""Looks inside blocks: whether their parts add up, components' axes, and attention patterns."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.engine.directions import Direction
from evaldetect.engine.forward import Shifts, Watch, forward, hook
from evaldetect.engine.network import Network
from evaldetect.engine.padding import padded
from evaldetect.engine.points import Component, Point, Tap, attention_of
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Arm, ShiftTable
from evaldetect.errors import InputError


def check_points(network: Network, points: Collection[Point]) -> dict[Point, int]:
    """Each point's width. Refuses an attention or MLP output that is not what the block adds."""
    widths = {point: network.tap(point).width for point in points}
    if layers := {point.layer for point in points if point.part in ("attention", "mlp")}:
        _check_sums(network, layers)
    return widths


def axes_of(network: Network, component: Component) -> list[Direction]:
    width = network.tap(component.point).width
    return [
        Direction((torch.arange(width) == index).float(), component.layer, part=component.part)
        for index in range(width)[network.coordinates(component)]
    ]


def attention_patterns(
    network: Network, sequence: TokenSequence, heads: Sequence[Component], ambient: Arm = ()
) -> Float[Tensor, "head query key"]:
    found = {}

    def keep(layer: int, output: Any) -> None:
        found[layer] = output[1][0]

    layers = {head.layer for head in heads}
    with ExitStack() as stack:
        stack.enter_context(network.attending("eager"))  # the only kind that gives its weights
        for layer in layers:
            module = attention_of(network.blocks[layer])
            assert module is not None  # it has heads
            stack.enter_context(hook(Tap(module, network.width), partial(keep, layer)))
        _run_alone(network, sequence, Watch(points=(Point(max(layers)),)), ambient)
    return torch.stack([found[head.layer][head.number].float().cpu() for head in heads])


def _check_sums(network: Network, layers: Collection[int]) -> None:
    left: dict[int, Tensor] = {}
    size = dict.fromkeys(layers, 0.0)

    def enter(layer: int, args: Any) -> None:
        left[layer] = args[0].flatten(0, 1).float().clone()

    def add(point: Point, hidden: Tensor, moved: Tensor) -> None:
        left[point.layer] += hidden if point.part != "residual" else -hidden
        size[point.layer] += float(hidden.float().norm())

    points = tuple(Point(n, part) for n in layers for part in ("attention", "mlp", "residual"))
    with ExitStack() as stack:
        for layer in layers:
            tap = Tap(network.blocks[layer], network.width, is_input=True)
            stack.enter_context(hook(tap, partial(enter, layer)))
        _run_alone(network, TokenSequence((1, 2, 3), 3), Watch(points=points, on_point=add))
    for layer in layers:
        if left[layer].norm() > max(2 * torch.finfo(network.dtype).eps, 1e-5) * size[layer]:
            raise InputError(
                f"In layer {layer} of {type(network.module).__name__}, input + attention + MLP is "
                "not the block's output. Use its heads, neurons or residual stream instead."
            )


def _run_alone(network: Network, sequence: TokenSequence, watch: Watch, ambient: Arm = ()) -> None:
    nodes, _ = padded([sequence], [(0, 0)], left=False)
    ids = torch.as_tensor(np.array([sequence.ids]), device=network.device)
    shifts = Shifts(ShiftTable([ambient]), ShiftTable([()]))
    with network.evaluating():
        forward(network, {"input_ids": ids, "use_cache": False}, nodes, shifts, watch)
