"""An edit on a batch that another tool runs, whose tokens get their roles from a mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from evaldetect.engine.points import PARTS, Point
from evaldetect.engine.sequences import Nodes, Role
from evaldetect.engine.shifts import Arm, ShiftTable
from evaldetect.errors import InputError


class BatchEdit:
    """`prompt` is the prompts' length in tokens, or their `[row, column]` attention mask.

    Whatever follows a row's prompt is its reply, and so is a pass too short to hold the prompts.
    """

    def __init__(self, arm: Arm, prompt: Any) -> None:
        self._table = ShiftTable([arm])
        self.points = sorted(self._table.points, key=lambda p: (p.layer, PARTS.index(p.part)))
        given = torch.as_tensor(prompt).cpu().numpy()
        mask = np.ones((1, max(int(given), 0))) if given.ndim == 0 else np.atleast_2d(given)
        if mask.ndim != 2 or mask.shape[1] < 2 or not np.isin(mask, (0, 1)).all():
            raise InputError(
                "prompt must be the prompts' length, of at least 2 tokens, or their attention "
                "mask of ones and zeros. It is not the token ids."
            )
        self._width = mask.shape[1]
        self._first = mask.argmax(1)[:, None]
        self._last = self._width - 1 - mask[:, ::-1].argmax(1)[:, None]

    def __call__(self, point: Point, hidden: Tensor) -> Tensor:
        """An edited copy of `[row, token, ...]` activations."""
        rows, length = hidden.shape[:2]
        if len(self._first) not in (1, rows):
            raise InputError(f"The mask has {len(self._first)} rows, and this batch has {rows}.")
        if 1 < length < self._width:
            raise InputError(f"The prompts have {self._width} tokens, and this batch has {length}.")
        column = np.arange(length) + self._width * (length < self._width)
        role = np.select(
            [column > self._last, column == self._last, column > self._first],
            [Role.REPLY, Role.LAST, Role.PROMPT],
            Role.FIRST,
        )
        role = np.broadcast_to(role, (rows, length)).ravel()
        zeros, edited = np.zeros_like(role), hidden.clone(memory_format=torch.contiguous_format)
        self._table.apply(
            point, edited.view(len(role), -1), Nodes(zeros, zeros, role, zeros, zeros)
        )
        return edited
