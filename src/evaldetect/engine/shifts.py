"""The two operations that every edit compiles to, applied row by row."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from evaldetect.engine.points import Point
from evaldetect.engine.sequences import Ints, Nodes, Role

ByRole = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Shift:
    """Move an activation `h` along `unit` by `offset - gain * (h @ gauge)`, each by role."""

    point: Point
    unit: Float[Tensor, " width"]
    offset: ByRole | Float[Tensor, " role"]
    gain: ByRole = (0.0,) * len(Role)
    recorded: Float[Tensor, "sequence position"] | None = None  # multiplies the offset
    gauge: Float[Tensor, " width"] | None = None  # by default `unit`
    counted: bool = True  # in the displacement of a point that has several shifts

    @property
    def active(self) -> list[bool]:
        return [bool(gain or offset) for offset, gain in zip(self.offset, self.gain, strict=True)]


@dataclass(frozen=True, eq=False)
class Patch:
    """Move each coordinate `weight` of the way to its value in another run."""

    point: Point
    source: Float[Tensor, "row width"]
    rows: Ints  # [sequence, position] the source of each token, or -1 to leave it alone
    weight: Float[Tensor, " width"]


Arm = tuple[Shift | Patch, ...]


def edits_prompt(arm: Arm) -> bool:
    return any(isinstance(each, Patch) or any(each.active[: Role.LAST]) for each in arm)


def reach(arm: Arm, nodes: Nodes) -> NDArray[np.bool_]:
    """The nodes that an arm changes, and all that follow them."""
    shifts = [each for each in arm if isinstance(each, Shift)]
    first = min((role for each in shifts for role in Role if each.active[role]), default=len(Role))
    reached = nodes.role >= first
    for rows in {id(each.rows): each.rows for each in arm if isinstance(each, Patch)}.values():
        reached |= np.maximum.accumulate(rows >= 0, axis=1)[nodes.sequence, nodes.position]
    return reached


@dataclass(frozen=True)
class _Move:
    """An operation on certain tokens, with all that it needs already on their device."""

    act: Callable[[Tensor, Tensor], None]  # on the activations, and on how far each has moved
    offsets: Tensor | None = None  # that `act` reads, if they depend on the tokens' positions


class ShiftTable:
    """The operations of many arms, stacked so that one hook serves them all."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        shifts: dict[Point, dict[int, list[Shift]]] = defaultdict(lambda: defaultdict(list))
        patches: dict[tuple[Point, int], dict[int, Patch]] = defaultdict(dict)
        for number, arm in enumerate(arms):
            for each in arm:
                if isinstance(each, Shift):
                    shifts[each.point][number].append(each)
                else:
                    patches[each.point, id(each.source)][number] = each
        self._steps: dict[Point, list[_Stack | _Chain | _Patches]] = defaultdict(list)
        for (point, _), by_arm in patches.items():
            self._steps[point].append(_Patches(by_arm, len(arms)))
        for point, chains in shifts.items():
            alone = {
                number: chain[0]
                for number, chain in chains.items()
                if len(chain) == 1 and not chain[0].unit.requires_grad
            }
            self._steps[point] += [_Stack(alone, len(arms))] if alone else []
            self._steps[point] += [_Chain(n, chains[n]) for n in chains.keys() - alone.keys()]

    @property
    def points(self) -> set[Point]:
        return set(self._steps)

    def apply(
        self, point: Point, hidden: Float[Tensor, "token width"], nodes: Nodes
    ) -> Float[Tensor, " node"]:
        """Edit `hidden` in place. Returns how far shifts moved each node, signed by the first."""
        moved = torch.zeros(len(nodes), device=hidden.device)
        for move in self.moves(point, nodes, hidden.device):
            move.act(hidden, moved)
        return moved

    def moves(self, point: Point, nodes: Nodes, device: torch.device) -> list[_Move]:
        return [move for step in self._steps.get(point, ()) for move in step.moves(nodes, device)]


class HeldShifts(ShiftTable):
    """A table's moves for one set of nodes. Applying them copies nothing from the host."""

    def __init__(self, table: ShiftTable, nodes: Nodes, device: torch.device) -> None:
        self._steps, self._nodes = table._steps, nodes
        self._held = {point: table.moves(point, nodes, device) for point in table.points}

    def moves(self, point: Point, nodes: Nodes, device: torch.device) -> list[_Move]:
        return self._held.get(point, [])

    def move_to(self, position: Ints) -> None:
        nodes = replace(self._nodes, position=position)
        for point, held in self._held.items():
            if devices := {move.offsets.device for move in held if move.offsets is not None}:
                for old, new in zip(held, super().moves(point, nodes, *devices), strict=True):
                    if old.offsets is not None and new.offsets is not None:
                        old.offsets.copy_(new.offsets)


class _Stack:
    """One shift for each of some arms, all at one point."""

    def __init__(self, shifts: Mapping[int, Shift], arms: int) -> None:
        some = next(iter(shifts.values()))
        blank = Shift(some.point, torch.zeros_like(some.unit), (0.0,) * len(Role))
        filled = [shifts.get(number, blank) for number in range(arms)]
        self._unit, self._gauge = _vectors(filled)
        self._offset = np.array([shift.offset for shift in filled], dtype=np.float32)
        self._gain = np.array([shift.gain for shift in filled], dtype=np.float32)
        self._active = np.array([shift.active for shift in filled])
        self._recorded = {arm: s.recorded for arm, s in shifts.items() if s.recorded is not None}

    def moves(self, nodes: Nodes, device: torch.device) -> Iterator[_Move]:
        where = np.flatnonzero(self._active[nodes.arm, nodes.role])
        if not len(where):
            return
        nodes = nodes[where]
        offset = self._offset[nodes.arm, nodes.role]
        for number in self._recorded.keys() & set(nodes.arm.tolist()):
            own = nodes.arm == number
            offset[own] *= _replayed(self._recorded[number], nodes[np.flatnonzero(own)]).numpy()
        index, arm, offsets, gains = (
            torch.as_tensor(array, device=device)
            for array in (where, nodes.arm, offset, self._gain[nodes.arm, nodes.role])
        )
        self._unit, self._gauge = unit, gauge = self._unit.to(device), self._gauge.to(device)

        def act(hidden: Tensor, moved: Tensor) -> None:
            state = hidden[index].float()
            amount = offsets - gains * (state * gauge[arm]).sum(-1)
            hidden[index] = (state + amount[:, None] * unit[arm]).to(hidden.dtype)
            moved[index] = amount.detach()

        yield _Move(act, offsets if self._recorded else None)


class _Chain:
    """One arm's shifts at one point. Each sees those before it, which is a triangular system."""

    def __init__(self, arm: int, shifts: Sequence[Shift]) -> None:
        self._arm, self._active = arm, np.any([shift.active for shift in shifts], axis=0)
        offset = torch.stack([torch.as_tensor(s.offset, dtype=torch.float32) for s in shifts], 1)
        gain = torch.tensor([shift.gain for shift in shifts]).T
        counted = torch.tensor([n for n, s in enumerate(shifts) if s.counted], dtype=torch.long)
        self._tensors = (*_vectors(shifts), offset, gain, counted)
        self._recorded = {n: s.recorded for n, s in enumerate(shifts) if s.recorded is not None}

    def moves(self, nodes: Nodes, device: torch.device) -> Iterator[_Move]:
        own = (nodes.arm == self._arm) & self._active[nodes.role]
        for role in np.unique(nodes.role[own]).tolist():
            where = np.flatnonzero(own & (nodes.role == role))
            yield self._move(role, nodes[where], torch.as_tensor(where, device=device))

    def _move(self, role: int, nodes: Nodes, index: Tensor) -> _Move:
        unit, gauge, offset, gain, counted = (each.to(index.device) for each in self._tensors)
        offsets, read = offset[role].repeat(len(index), 1), gain[role, :, None] * gauge
        for number, recorded in self._recorded.items():
            offsets[:, number] *= _replayed(recorded, nodes).to(index.device)

        def act(hidden: Tensor, moved: Tensor) -> None:
            state = hidden[index].float()
            amounts = torch.linalg.solve_triangular(
                unit @ read.T, offsets - state @ read.T, upper=True, left=False,
                unitriangular=True,
            )  # fmt: skip
            hidden[index] = (state + amounts @ unit).to(hidden.dtype)
            own = amounts.detach()[:, counted]
            step = own @ unit.detach()[counted]
            moved[index] = step.norm(dim=-1).copysign(own[:, :1].sum(1))

        return _Move(act, offsets if self._recorded else None)


class _Patches:
    """One patch for each of some arms, all at one point and from one source."""

    def __init__(self, patches: Mapping[int, Patch], arms: int) -> None:
        self._source = next(iter(patches.values())).source
        self._slot = np.full(arms, -1)
        self._slot[list(patches)] = range(len(patches))
        self._rows = np.stack([patch.rows for patch in patches.values()])
        self._weight = torch.stack([patch.weight for patch in patches.values()])

    def moves(self, nodes: Nodes, device: torch.device) -> Iterator[_Move]:
        slot = self._slot[nodes.arm]
        row = self._rows[slot, nodes.sequence, nodes.position]
        where = np.flatnonzero((slot >= 0) & (row >= 0))
        if not len(where):
            return
        index = torch.as_tensor(where, device=device)
        source, weight = self._source[row[where]].to(device), self._weight[slot[where]].to(device)

        def act(hidden: Tensor, moved: Tensor) -> None:
            hidden[index] = hidden[index].float().lerp(source, weight).to(hidden.dtype)

        yield _Move(act)


def _replayed(recorded: Tensor, nodes: Nodes) -> Tensor:
    return recorded[nodes.sequence, nodes.position.clip(max=recorded.shape[1] - 1)]


def _vectors(shifts: Sequence[Shift]) -> tuple[Tensor, Tensor]:
    gauges = [shift.unit if shift.gauge is None else shift.gauge for shift in shifts]
    return torch.stack([shift.unit for shift in shifts]), torch.stack(gauges)
