"""Token sequences, and the role that each token plays in one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Role(IntEnum):
    """Roles only rise along a sequence, so an edit changes nothing before its lowest role."""

    FIRST = 0
    PROMPT = 1
    LAST = 2
    REPLY = 3


@dataclass(frozen=True)
class TokenSequence:
    """A prompt and as much of a reply as is known."""

    ids: tuple[int, ...]
    prompt_length: int
    reasoning_length: int = 0  # reply tokens that come before the answer
    marks: tuple[int, ...] = ()  # by token: equal tokens with different marks are run apart

    @property
    def reply(self) -> tuple[int, ...]:
        return self.ids[self.prompt_length :]

    def extend(self, ids: tuple[int, ...]) -> Self:
        return replace(self, ids=self.ids + ids)

    def cut(self, length: int) -> Self:
        return replace(self, ids=self.ids[:length], marks=self.marks[:length])

    def roles(self) -> Ints:
        roles = np.full(len(self.ids), Role.PROMPT, dtype=np.int64)
        roles[0] = Role.FIRST
        roles[self.prompt_length - 1 :] = Role.LAST
        roles[self.prompt_length :] = Role.REPLY
        return roles


def shared_start(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    """How many tokens the two have in common before they part."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differs[0]) if len(differs) else length


@dataclass(frozen=True)
class Nodes:
    """Tokens to run, as parallel arrays."""

    token: Ints
    position: Ints
    role: Ints
    sequence: Ints  # a sequence of the run that holds the token
    arm: Ints  # the edit that it runs under; 0 is none

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, index: slice | Ints) -> Nodes:
        return Nodes(**{name: column[index] for name, column in vars(self).items()})
