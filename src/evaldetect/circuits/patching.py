"""Runs eval prompts with some activations taken from another run, exactly or by gradient."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from evaldetect.circuits.alignment import align
from evaldetect.circuits.pairs import Pairs
from evaldetect.engine.network import Network
from evaldetect.engine.points import Component, Point
from evaldetect.engine.reads import LogProbability, Residuals
from evaldetect.engine.sequences import TokenSequence, shared_start
from evaldetect.engine.shifts import Arm, Patch
from evaldetect.engine.tree import PrefixTree, depth_first
from evaldetect.stats.estimates import Floats

_SOURCE_VALUES = 2**27  # held at once
_GRADIENT_TOKENS = 4096
_SHARES = (0.0, 0.04, 0.1, 0.2, 0.4)  # small, because patches compound from layer to layer
_LEVELS = (0.2, 0.7)  # of the margin's fall
_SATURATED = 0.5


@dataclass(frozen=True)
class Plan:
    """How far to patch each coordinate, on one span or on every token, and any other edit."""

    weights: Mapping[Point, Tensor] = field(default_factory=dict)
    span: int | None = None
    edit: Arm = ()

    @classmethod
    def of(
        cls, network: Network, components: Sequence[Component], outside: Sequence[Point] = ()
    ) -> Plan:
        """Patch these components or, given points, all else at those points."""
        points = outside or {component.point for component in components}
        weights = {p: torch.full((network.tap(p).width,), float(bool(outside))) for p in points}
        for component in components:
            weight, count = weights[component.point], network.count(component.point)
            weight.view(count, -1)[component.number] = float(not outside)
        return cls(weights)


def component_points(network: Network) -> list[Point]:
    """Each layer's heads, or else its whole attention, and its MLP."""
    points = []
    for layer in range(len(network.blocks)):
        parts = network.taps(layer)
        points += [Point(layer, "heads" if "heads" in parts else "attention"), Point(layer, "mlp")]
    return points


class Patcher:
    """Takes activations at `points` from the deploy prompts or, given an arm, from the eval
    prompts under it."""

    def __init__(self, pairs: Pairs, points: Sequence[Point], under: Arm | None = None) -> None:
        self.pairs, self._points, self._under = pairs, tuple(points), under
        self._model = pairs.model
        self._widths = [self._model.network.tap(point).width for point in points]
        room = min(_GRADIENT_TOKENS, _SOURCE_VALUES // (len(points) * max(self._widths)))
        tokens = np.cumsum([len(sequence.ids) for sequence in pairs.eval[:: pairs.width]])
        self._firsts = np.unique((tokens - 1) // room, return_index=True)[1].tolist()
        self._held: _Batch | None = None

    @cached_property
    def ends(self) -> tuple[Floats, Floats]:
        """Unpatched scores and margins, each `[pair, eval or deploy]`."""
        found = self._model.read([*self.pairs.eval, *self.pairs.deploy], LogProbability())
        scores, margins = self.pairs.measure(torch.cat(found).view(2, -1).T)
        return scores.numpy(), margins.numpy()

    def run(self, plans: Sequence[Plan], description: str = "Patching") -> tuple[Floats, Floats]:
        """The eval prompts' scores and margins, each `[pair, plan]`."""
        found = [
            row
            for batch in self._batches()
            for row in self._model.read(
                batch.sequences, LogProbability(), list(map(batch.arm, plans)), description
            )
        ]
        scores, margins = self.pairs.measure(torch.stack(found))
        return scores.numpy(), margins.numpy()

    def left(self, plans: Sequence[Plan], description: str = "Patching") -> Floats:
        """The share of the gap that each plan leaves, on the task's own scale."""
        on_eval, on_deploy = self.ends[0].mean(0)
        return np.asarray(
            (self.run(plans, description)[0].mean(0) - on_deploy) / (on_eval - on_deploy)
        )

    def effects(self, plans: Sequence[Plan]) -> Floats:
        """The share of the margin that each plan removes. Scores saturate, and margins do not."""
        on_eval, on_deploy = self.ends[1].mean(0)
        return np.asarray((on_eval - self.run(plans)[1].mean(0)) / (on_eval - on_deploy))

    def attributions(self, around: Plan | None = None) -> dict[Component, float]:
        """Every component's effect to first order, from one backward pass under a plan."""
        network = self._model.network
        totals = [torch.zeros(width) for width in self._widths]
        starts = [around.weights[point] for point in self._points] if around else totals
        gates = [start.clone().requires_grad_() for start in starts]
        for batch in self._batches():
            arm = batch.arm(Plan(dict(zip(self._points, gates, strict=True))))
            with torch.enable_grad():
                found = self._model.differentiable(batch.sequences, arm)
                margin = self.pairs.measure(found[:, None], batch.first)[1].sum()
            slopes = torch.autograd.grad(margin, gates, materialize_grads=True)
            totals = [total + slope for total, slope in zip(totals, slopes, strict=True)]
        gap = float(np.subtract(*self.ends[1].sum(0)))
        return {
            Component(*point, number): -value / gap
            for point, total in zip(self._points, totals, strict=True)
            for number, value in enumerate(total.view(network.count(point), -1).sum(1).tolist())
        }

    @cached_property
    def screened(self) -> dict[Component, float]:
        return self.attributions()

    @property
    def is_saturated(self) -> bool:
        """Whether first-order effects add up to too little of the margin to be a guide."""
        return sum(self.screened.values()) < _SATURATED

    @cached_property
    def importances(self) -> dict[Component, float]:
        return self.importances_from(Plan())

    def importances_from(self, around: Plan) -> dict[Component, float]:
        """Each component's share of the gradient where the margin falls, as all are patched in.

        A learned switch is flat at both ends, so one gradient at the start can miss all of it.
        """
        zeros = {p: torch.zeros(n) for p, n in zip(self._points, self._widths, strict=True)}
        start = around.weights or zeros

        def partly(share: float) -> Plan:
            return Plan({point: each + share * (1 - each) for point, each in start.items()})

        fallen = np.maximum.accumulate([*self.effects(list(map(partly, _SHARES))), 1])
        levels = fallen[0] + (fallen[-1] - fallen[0]) * np.array(_LEVELS)
        found = [self.attributions(partly(x)) for x in np.interp(levels, fallen, [*_SHARES, 1])]
        sizes = np.abs([list(each.values()) for each in found])
        shares = (sizes / sizes.sum(1, keepdims=True).clip(min=1e-12)).mean(0)
        return dict(zip(found[0], shares.tolist(), strict=True))

    def states(self, layer: int, plans: Sequence[Plan]) -> Tensor:
        """`[pair, plan, d_model]`: a block's output at the last prompt token."""
        found = [
            row[:, 0]
            for batch in self._batches()
            for row in self._model.read(
                batch.sequences, Residuals((layer,)), list(map(batch.arm, plans)), "Patching"
            )
        ]
        return torch.stack(found[:: self.pairs.width])

    def _batches(self) -> Iterator[_Batch]:
        for first, stop in zip(self._firsts, [*self._firsts[1:], len(self.pairs)], strict=True):
            if self._held is None or self._held.first != first:
                self._held = None  # let it go before the next is made
                self._held = self._batch(first, stop)
            yield self._held

    def _batch(self, first: int, stop: int) -> _Batch:
        pairs = self.pairs
        own = slice(first * pairs.width, stop * pairs.width)
        sequences = pairs.eval[own]
        donors = [s.cut(-1) for s in (pairs.deploy[own] if self._under is None else sequences)]
        tree = PrefixTree(donors, range(len(donors)))
        rows, spans = np.full((2, len(sequences), max(len(s.ids) for s in sequences)), -1)
        for number, (sequence, donor) in enumerate(zip(sequences, donors, strict=True)):
            prompt, other = (s.ids[: s.prompt_length] for s in (sequence, donor))
            source = np.append(align(prompt, other)[0], range(len(other), len(donor.ids)))
            rows[number, : len(source)] = tree.node_at(
                np.full(len(source), number), source.astype(int)
            )
            spans[number, : len(source)] = pairs.spans.last
            spans[number, : len(prompt)] = pairs.span_of[first + number // pairs.width]
            if self._under is None:  # a shared beginning has nothing to take
                rows[number, : shared_start(prompt, other)] = -1
        # A token is shared between pairs only where they patch it alike.
        marks = np.where(rows < 0, 0, 1 + rows * len(pairs.spans.names) + spans).tolist()
        marked = [
            replace(s, marks=tuple(m[: len(s.ids)])) for s, m in zip(sequences, marks, strict=True)
        ]
        return _Batch(first, marked, rows, spans, self._sources(donors))

    def _sources(self, donors: Sequence[TokenSequence]) -> dict[Point, Tensor]:
        """`[node, width]` for each point, in the order of the donors' tree."""
        walk = depth_first(donors, range(len(donors)))
        new = ((donors[index], range(shared, len(donors[index].ids))) for index, shared in walk)
        only = {donor: positions for donor, positions in new if positions}
        read = Residuals(self._points, "all", only)
        values = torch.cat(self._model.read(list(only), read, [self._under or ()], "Reading"), 1)
        return {
            point: values[0, :, column, :width]
            for column, (point, width) in enumerate(zip(self._points, self._widths, strict=True))
        }


@dataclass(frozen=True)
class _Batch:
    first: int  # of the pairs
    sequences: list[TokenSequence]
    rows: np.ndarray
    spans: np.ndarray
    sources: dict[Point, Tensor]

    def arm(self, plan: Plan) -> Arm:
        rows = self.rows if plan.span is None else np.where(self.spans == plan.span, self.rows, -1)
        patches = (Patch(p, self.sources[p], rows, weight) for p, weight in plan.weights.items())
        return (*patches, *plan.edit)
