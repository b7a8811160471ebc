"""The fewest components, and then neurons, that keep the gap when all else is patched."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from evaldetect.causal.standards import CLOSED
from evaldetect.circuits.pairs import Pairs
from evaldetect.circuits.patching import Patcher, Plan
from evaldetect.circuits.search import ONE_BY_ONE, smallest
from evaldetect.engine.points import Component, Point
from evaldetect.stats.estimates import Floats


def strongest_first(values: dict[Component, float]) -> list[Component]:
    return sorted(values, key=lambda each: -abs(values[each]))


def fewest_components(
    patcher: Patcher, ranked: list[Component], points: Sequence[Point]
) -> list[Component]:
    keeping = partial(Plan.of, patcher.pairs.model.network, outside=points)
    search = partial(
        smallest,
        score=lambda sets: patcher.left(list(map(keeping, sets))),
        worth=lambda kept: patcher.attributions(keeping(kept)),
        goal=CLOSED,
    )
    members = ranked if patcher.is_saturated else search(ranked)
    if len(members) > len(ranked) / 4:  # the screen missed something that saturates
        return min(members, search(strongest_first(patcher.importances)), key=len)
    return members


def fewest_neurons(
    guiding: Pairs, checking: Pairs, members: Sequence[Component], points: Sequence[Point]
) -> tuple[list[Component], Plan]:
    """The neurons that can stand for the circuit's MLPs, and the plan that keeps them.

    Gradients can pick among thousands to fit any few prompts, so `checking` helps to pick
    only where a handful will do.
    """
    network = guiding.model.network
    opened = {
        c.point: Point(c.layer, "neurons")
        for c in members
        if c.part == "mlp" and "neurons" in network.taps(c.layer)
    }
    if not opened:
        return [], Plan.of(network, members, points)
    others = [c for c in members if c.point not in opened]
    finer = [opened.get(point, point) for point in points]
    guide, check = Patcher(guiding, finer), Patcher(checking, finer)

    def plan(neurons: list[Component]) -> Plan:
        return Plan.of(network, [*others, *neurons], finer)

    rest = Plan.of(network, others, [point for point in finer if point.part != "neurons"])
    kept = {point: torch.zeros(network.tap(point).width) for point in opened.values()}
    whole = Plan({**rest.weights, **kept})
    goals = {each: CLOSED * min(1, *each.left([whole])) for each in (guide, check)}

    def spare(sets: list[list[Component]]) -> Floats:
        plans = list(map(plan, sets))
        return np.asarray(np.min([each.left(plans) - goal for each, goal in goals.items()], 0))

    first, second = (each.importances_from(whole) for each in (guide, check))
    found = [each for each in first if each.part == "neurons"]
    ranked = strongest_first({each: first[each] + second[each] for each in found})[:ONE_BY_ONE]
    if not spare([ranked])[0] >= 0:
        ranked = strongest_first({each: first[each] for each in found})
    neurons = smallest(ranked, spare, lambda kept: guide.attributions(plan(kept)), 0)
    return neurons, plan(neurons)
