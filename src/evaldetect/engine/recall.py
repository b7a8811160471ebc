"""The keys of one batch of prompts, kept for the next, so that a dialogue is not read again."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evaldetect.engine.attention import KeyPool
from evaldetect.engine.network import Network
from evaldetect.engine.points import Point
from evaldetect.engine.sequences import Ints, TokenSequence, shared_start
from evaldetect.engine.tree import PrefixTree, node_keys


class Recall:
    """For generations under one and the same edit. It can also read one point, in passing.

    Replies are not kept: in the next prompt their tokens have another role.
    """

    def __init__(self, point: Point | None = None) -> None:
        self.points = (point,) if point else ()
        self.states: dict[int, Tensor] = {}  # by sequence, at its last prompt token
        self._pool = KeyPool(0)
        self._known: list[tuple[Ints, Ints]] = []  # each prompt's node keys, and their slots

    @staticmethod
    def suits(network: Network) -> bool:
        """Past longrope's switch, earlier keys no longer hold."""
        return network.packable and network.rope_switch is None

    def fill(
        self, pool: KeyPool, tree: PrefixTree, prompts: Mapping[int, TokenSequence]
    ) -> NDArray[np.bool_]:
        """Move what is known of a tree's nodes to the start of `pool`, and say which they are."""
        known, self._known = self._known, []
        slots = np.full(len(tree.nodes), -1)
        for index, prompt in prompts.items() if known else ():
            keys = node_keys(prompt)[:-1]  # the last token is run for its logits
            shared = [shared_start(keys, other) for other, _ in known]
            count, best = max(shared), int(np.argmax(shared))
            slots[tree.node_at(np.full(count, index), np.arange(count))] = known[best][1][:count]
        pool.take(self._pool, slots[slots >= 0])
        return slots >= 0

    def keep(self, pool: KeyPool, prompts: Sequence[TokenSequence], paths: Ints) -> None:
        self._pool, self._known = pool, list(zip(map(node_keys, prompts), paths, strict=True))
