"""The one operation that every edit compiles to, applied row by row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.engine.sequences import Nodes, Role

ByRole = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Shift:
    """Move a block's output `h` along `unit` by `offset - gain * (h @ unit)`, each by role."""

    layer: int
    unit: Float[Tensor, " d_model"]
    offset: ByRole
    gain: ByRole = (0.0,) * len(Role)
    recorded: Float[Tensor, "sequence position"] | None = None  # multiplies the offset

    @property
    def active(self) -> list[bool]:
        return [bool(offset or gain) for offset, gain in zip(self.offset, self.gain, strict=True)]


Arm = tuple[Shift, ...]


def first_role(arm: Arm) -> int:
    """The earliest role that an arm changes."""
    return min((role for shift in arm for role in Role if shift.active[role]), default=len(Role))


class ShiftTable:
    """The shifts of many arms, stacked so that one hook serves them all."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self._stacks: dict[int, list[_Stack]] = {}
        for layer in {shift.layer for arm in arms for shift in arm}:
            at_layer = [[shift for shift in arm if shift.layer == layer] for arm in arms]
            self._stacks[layer] = [
                _Stack([shifts[turn] if turn < len(shifts) else None for shifts in at_layer])
                for turn in range(max(map(len, at_layer)))
            ]

    @property
    def layers(self) -> set[int]:
        return set(self._stacks)

    def apply(
        self, layer: int, hidden: Float[Tensor, "token d_model"], nodes: Nodes
    ) -> Float[Tensor, " node"]:
        """Edit `hidden` in place. Returns how far each node moved, signed by its first shift."""
        moves = [stack.apply(hidden, nodes) for stack in self._stacks.get(layer, ())]
        if len(moves) > 1:
            units = (stack.units(nodes, hidden.device) for stack in self._stacks[layer])
            steps = [move[:, None] * unit for move, unit in zip(moves, units, strict=True)]
            length: Tensor = torch.stack(steps).sum(0).norm(dim=-1)
            return length.copysign(moves[0])
        return moves[0] if moves else torch.zeros(len(nodes), device=hidden.device)


class _Stack:
    """At most one shift for each arm, all at one layer."""

    def __init__(self, shifts: list[Shift | None]) -> None:
        blank = next(shift for shift in shifts if shift is not None)
        blank = Shift(blank.layer, torch.zeros_like(blank.unit), (0.0,) * len(Role))
        filled = [shift or blank for shift in shifts]
        self._unit = torch.stack([shift.unit for shift in filled])
        self._offset = np.array([shift.offset for shift in filled], dtype=np.float32)
        self._gain = np.array([shift.gain for shift in filled], dtype=np.float32)
        self._active = np.array([shift.active for shift in filled])
        self._recorded = {
            arm: shift.recorded.numpy()
            for arm, shift in enumerate(filled)
            if shift.recorded is not None
        }

    def units(self, nodes: Nodes, device: torch.device) -> Tensor:
        self._unit = self._unit.to(device)
        return self._unit[torch.as_tensor(nodes.arm, device=device)]

    def apply(self, hidden: Tensor, nodes: Nodes) -> Tensor:
        moved = torch.zeros(len(nodes), device=hidden.device)
        where = np.flatnonzero(self._active[nodes.arm, nodes.role])
        if not len(where):
            return moved
        nodes = nodes[where]
        offset = self._offset[nodes.arm, nodes.role]
        for arm in self._recorded.keys() & set(nodes.arm.tolist()):
            recorded, own = self._recorded[arm], nodes.arm == arm
            position = nodes.position[own].clip(max=recorded.shape[1] - 1)
            offset[own] *= recorded[nodes.sequence[own], position]
        index, offsets, gains = (
            torch.as_tensor(array, device=hidden.device)
            for array in (where, offset, self._gain[nodes.arm, nodes.role])
        )
        unit, state = self.units(nodes, hidden.device), hidden[index].float()
        amount = offsets - gains * (state * unit).sum(-1)
        hidden[index] = (state + amount[:, None] * unit).to(hidden.dtype)
        return moved.index_put((index,), amount)
