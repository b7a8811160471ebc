"""The prefix tree: each token that several sequences share is one node, run once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evaldetect.engine.sequences import Ints, Nodes, Role, TokenSequence, shared_start


def node_keys(sequence: TokenSequence) -> Ints:
    # Edits act by role, so equal tokens in different roles are different nodes.
    keys = np.array(sequence.ids, dtype=np.int64) * len(Role) + sequence.roles()
    keys[: len(sequence.marks)] += np.array(sequence.marks, dtype=np.int64) << 32
    return keys


def depth_first(sequences: Sequence[TokenSequence], among: Sequence[int]) -> list[tuple[int, int]]:
    """Order sequences as a walk of their tree: (index, tokens shared with the one before)."""
    keys = {index: node_keys(sequences[index]) for index in among}
    order = sorted(among, key=lambda index: keys[index].astype(">u8").tobytes())
    return [
        (index, shared_start(keys[order[rank - 1]], keys[index]) if rank else 0)
        for rank, index in enumerate(order)
    ]


@dataclass(frozen=True)
class Fork:
    """Copies of a tree's nodes, one for each arm whose edit reaches them."""

    nodes: Nodes
    original: Ints  # [copy] the node that each copies
    slots: Ints  # [arm, node] where the arm finds the node: its own copy, or the original


class PrefixTree:
    """The nodes of some of a run's sequences, parents before children."""

    def __init__(self, sequences: Sequence[TokenSequence], members: Sequence[int]) -> None:
        self._row = np.zeros(len(sequences), dtype=np.int64)
        self._row[list(members)] = np.arange(len(members))
        depth = max(len(sequences[index].ids) for index in members)
        self._paths = np.zeros((len(members), depth), dtype=np.int32)
        parts, count, previous = [], 0, self._paths[0]
        for index, shared in depth_first(sequences, members):
            sequence, path = sequences[index], self._paths[self._row[index]]
            position = np.arange(shared, len(sequence.ids))
            path[:shared] = previous[:shared]
            path[position] = count + position - shared
            token = np.array(sequence.ids[shared:], dtype=np.int64)
            parts.append((token, position, sequence.roles()[shared:], np.full_like(token, index)))
            count, previous = count + len(position), path
        token, position, role, owner = (np.concatenate(part) for part in zip(*parts, strict=True))
        self.nodes = Nodes(token, position, role, owner, np.zeros_like(token))

    def node_at(self, sequence: Ints, position: Ints) -> Ints:
        return self._paths[self._row[sequence], position].astype(np.int64)

    def paths(self, nodes: Nodes, slots: Ints | None = None) -> Ints:
        """[node, position] the slots of each node's ancestors and itself, then -1."""
        depth = int(nodes.position.max()) + 1
        paths = self._paths[self._row[nodes.sequence], :depth]
        found = paths if slots is None else slots[nodes.arm[:, None], paths]
        return np.where(np.arange(depth) <= nodes.position[:, None], found, -1)

    def fork(self, reaches: Mapping[int, NDArray[np.bool_]]) -> Fork:
        """Copy, for each arm, the nodes that it reaches. Copies follow the originals."""
        reached = {arm: np.flatnonzero(nodes) for arm, nodes in reaches.items()}
        original = np.concatenate(list(reached.values()))
        arm = np.repeat(list(reached), [len(nodes) for nodes in reached.values()])
        # Arms of one sequence sit together, so that they share the keys of its prompt.
        branch = np.cumsum(np.diff(self.nodes.sequence, prepend=-1) != 0)
        order = np.lexsort((original, arm, branch[original]))
        original, arm = original[order], arm[order]
        slots = np.tile(np.arange(len(self.nodes)), (max(reached) + 1, 1))
        slots[arm, original] = len(self.nodes) + np.arange(len(arm))
        return Fork(replace(self.nodes[original], arm=arm), original, slots)
