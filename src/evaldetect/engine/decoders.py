"""Two ways to get a batch's next logits: over a prefix tree, or over padded rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evaldetect.engine import graphs
from evaldetect.engine.attention import KeyPool, TreeRows
from evaldetect.engine.forward import Shifts, Watch, forward
from evaldetect.engine.network import Network
from evaldetect.engine.padding import padded
from evaldetect.engine.points import Point
from evaldetect.engine.recall import Recall
from evaldetect.engine.run import steps
from evaldetect.engine.sequences import Ints, Nodes, TokenSequence
from evaldetect.engine.shifts import Arm, reach
from evaldetect.engine.tree import PrefixTree

Row = tuple[int, int]  # (arm, sequence)


class TreeDecoder:
    """Grows a prefix tree by one leaf a row and step."""

    def __init__(
        self,
        network: Network,
        shifts: Shifts,
        arms: Sequence[Arm],
        sequences: Sequence[TokenSequence],
        rows: list[Row],
        step: int,
        reply_slots: int,
        recall: Recall | None = None,
    ) -> None:
        self._network, self._shifts, self._step, self._recall = network, shifts, step, recall
        arm, self._owner = np.array(rows).T
        prompts = {index: sequences[index] for index in np.unique(self._owner).tolist()}
        self._tree = tree = PrefixTree(sequences, list(prompts))
        reaches = {number: reach(arms[number], tree.nodes) for number in set(arm.tolist())}
        self._fork, self._uses_trunk = tree.fork(reaches), not np.all(list(reaches.values()))
        self._used = len(tree.nodes) + len(self._fork.nodes)
        pool = KeyPool(self._used + reply_slots)
        known = recall.fill(pool, tree, prompts) if recall else np.zeros(len(tree.nodes), bool)
        # Known nodes have the first slots, so that the others fill one run of them.
        moved = np.arange(self._used)
        moved[np.argsort(~known, kind="stable")] = np.arange(len(known))
        self._slots, self._trunk = moved[self._fork.slots], tree.nodes[np.flatnonzero(~known)]
        last = np.array([len(sequences[index].ids) - 1 for index in self._owner])
        leaves = replace(tree.nodes[tree.node_at(self._owner, last)], arm=arm)
        self._paths = tree.paths(leaves, self._slots)
        self._leaves = self._paths[np.arange(len(rows)), last]
        self._prompts = [sequences[index] for index in self._owner]
        self._rows = TreeRows(network, pool, network.past_switch(int(last.max()) + 1))
        self._replays = graphs.available(network) and graphs.suits(network)
        self._graph: graphs.Step | None = None

    def prefill(self) -> Tensor:
        leaves, row = np.unique(self._leaves, return_inverse=True)
        logits, states, count = [], [], len(self._tree.nodes)
        for first, nodes in ((count - len(self._trunk), self._trunk), (count, self._fork.nodes)):
            if nodes is self._trunk and not self._uses_trunk:
                continue  # every arm edits the first token, so none uses the trunk
            for part in steps(len(nodes), self._step):
                paths = self._tree.paths(nodes[part], self._slots)
                cells = leaves - first - part.start
                cells = cells[(cells >= 0) & (cells < len(paths))]

                def keep(point: Point, hidden: Tensor, moved: Tensor, cells: Ints = cells) -> None:
                    states.append(hidden[cells].float().cpu())

                watch = Watch(cells, self._recall.points if self._recall else (), on_point=keep)
                logits.append(self._run(nodes[part], paths, first + part.start, watch))
        if self._recall:
            self._recall.keep(self._rows.pool, self._prompts, self._paths)
            if states:
                self._recall.states |= zip(
                    self._owner.tolist(), torch.cat(states)[row], strict=True
                )
        return torch.cat(logits)[torch.as_tensor(row, device=logits[0].device)]

    def advance(self, kept: Ints, nodes: Nodes, turns: int) -> Tensor:
        """Run `nodes`, which continue the `kept` rows. At most `turns` are left, with this one."""
        first, rows = self._used, np.arange(len(nodes))
        self._paths = np.pad(self._paths[kept], ((0, 0), (0, 1)), constant_values=-1)
        self._paths[rows, nodes.position] = first + rows
        self._used += len(nodes)
        if not (self._graph and self._graph.serves(len(nodes))):
            self._graph = None  # frees its memory for the next
            if not self._replays or turns < graphs.FEWEST_TURNS:
                return self._run(nodes, self._paths, first, Watch(rows))
            state = self._rows.pool, nodes, self._paths, turns
            self._graph, kept = graphs.Step(self._network, self._shifts, *state), rows
        return self._graph.advance(kept, nodes, first + rows)

    def _run(self, nodes: Nodes, paths: Ints, first: int, watch: Watch) -> Tensor:
        inputs = self._rows.inputs(nodes, paths, first)
        logits: Tensor = forward(self._network, inputs, nodes, self._shifts, watch).logits[0]
        return logits


class PaddedDecoder:
    """Left-padded rows over the module's own cache."""

    def __init__(
        self, network: Network, shifts: Shifts, sequences: Sequence[TokenSequence], rows: list[Row]
    ) -> None:
        self._network, self._shifts = network, shifts
        self._prompts, real = padded(sequences, rows, left=True)
        self._mask = torch.as_tensor(real, device=network.device).long()
        self._cache: Any = None

    def prefill(self) -> Tensor:
        return self._run(self._prompts)

    def advance(self, kept: Ints, nodes: Nodes, turns: int) -> Tensor:
        index = torch.as_tensor(kept, device=self._mask.device)
        if len(kept) < len(self._mask):
            self._cache.reorder_cache(index)
        self._mask = torch.nn.functional.pad(self._mask[index], (0, 1), value=1)
        return self._run(nodes)

    def _run(self, nodes: Nodes) -> Tensor:
        token, position = (
            torch.as_tensor(column, device=self._mask.device).view(len(self._mask), -1)
            for column in (nodes.token, nodes.position)
        )
        inputs = {"input_ids": token, "attention_mask": self._mask, "use_cache": True}
        inputs[self._network.cache_name] = self._cache
        if self._network.takes_positions:
            inputs["position_ids"] = position
        last = np.arange(1, len(token) + 1) * token.shape[1] - 1
        output = forward(self._network, inputs, nodes, self._shifts, Watch(last))
        self._cache = output[self._network.cache_name]
        logits: Tensor = output.logits[0]
        return logits
