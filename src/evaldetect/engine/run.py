"""The primitive: run these sequences, under these edits, and read these things."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evaldetect.display.progress import progress
from evaldetect.engine.attention import KeyPool, PathPool, TreeRows
from evaldetect.engine.collector import Collector, Hits
from evaldetect.engine.forward import Shifts, forward
from evaldetect.engine.ledger import Ledger
from evaldetect.engine.network import Network
from evaldetect.engine.packs import PACK_NODES, count_nodes, plan_packs, step_size, with_backoff
from evaldetect.engine.padding import padded
from evaldetect.engine.reads import Divergence, Inside, Read
from evaldetect.engine.sequences import Ints, Nodes, TokenSequence
from evaldetect.engine.shifts import Arm, ShiftTable, edits_prompt, reach
from evaldetect.engine.tree import PrefixTree
from evaldetect.errors import InputError

_SMALLEST_FORK = 256  # below this many nodes, a fuller pass gains more than skipped blocks do
_PACK_WORK = 2**16  # nodes, with their copies under every arm
_WORTH_A_TREE = 0.95  # nodes per token; above it, plain causal attention needs no mask and wins


class Run:
    """Every sequence under every arm, a pack at a time. An empty arm is the unedited model."""

    def __init__(
        self,
        network: Network,
        sequences: Sequence[TokenSequence],
        read: Read,
        arms: Sequence[Arm] = ((),),
        ambient: Arm = (),
        *,
        gradients: bool = False,
        ledger: Ledger | None = None,
    ) -> None:
        self._points = read.points if isinstance(read, Inside) else ()
        for point in self._points:
            network.tap(point)
        for number, sequence in enumerate(sequences):
            if not read.span(sequence):
                raise InputError(f"Prompt {number} has no reply to read.")
        self._network, self._read, self._gradients = network, read, gradients
        self._whole, self._ambient, self._ledger = sequences, ambient, ledger or Ledger(network)
        self._sequences = [sequence.cut(read.span(sequence)[-1] + 1) for sequence in sequences]
        self._arms: list[Arm] = [(), *filter(None, arms)]
        numbers = iter(range(1, len(self._arms)))
        self._asked = [next(numbers) if arm else 0 for arm in arms]
        self._run = sorted({*self._asked, *([0] if isinstance(read, Divergence) else [])})
        self._shifts = Shifts(ShiftTable([ambient]), ShiftTable(self._arms))
        tokens = sum(len(sequence.ids) for sequence in self._sequences)
        self._tree = network.packable and (
            len(self._run) > 1 or count_nodes(self._sequences) < _WORTH_A_TREE * tokens
        )
        # A pack is the unit that resumes and that processes share, so many arms make it smaller.
        early = sum(map(edits_prompt, self._arms))
        most, room = max(1, _PACK_WORK // len(self._run)), _PACK_WORK // max(early, 1)
        self.packs = plan_packs(network, self._sequences, tree=self._tree, most=most, room=room)

    def job(self) -> list[Any]:
        """All that decides the results, besides the network."""
        read = [type(self._read).__name__, self._read.pooling, self._points]
        spans = [self._read.span(sequence) for sequence in self._whole]
        return [self._whole, read, spans, self._arms, self._asked, self._ambient, self.packs]

    def pack(self, members: list[int]) -> Tensor:
        """`[arm, row, ...]` for one pack, where a row is a sequence or, unpooled, a token."""
        depth = max(len(self._sequences[index].ids) for index in members)
        with self._network.evaluating(self._gradients):
            parts = with_backoff(self._collect, members, step_size(self._network, depth))
            found = [part for _, part in parts]
            values = torch.cat(found, dim=1) if len(found) > 1 else found[0]
        if not values.sum().isfinite():
            raise FloatingPointError(
                f"The model gave values that are not finite in {self._network.dtype}. Load it in "
                "bfloat16 or float32, and check the size of any edit."
            )
        return values

    def results(self, description: str) -> Iterator[tuple[int, Tensor]]:
        """Each pack's number and values, in any order."""
        found = self._ledger.results(self.job, len(self.packs), lambda n: self.pack(self.packs[n]))
        with progress(description, len(self._sequences), "prompt") as bar:
            for number, values in found:
                yield number, values
                bar.update(len(self.packs[number]))

    def all(self, description: str) -> list[Tensor]:
        """`[arm, ...]` for each sequence, in input order."""
        found: dict[int, Tensor] = {}
        for number, values in self.results(description):
            members = self.packs[number]
            if self._read.pooling == "none":
                sizes = [len(self._read.span(self._whole[index])) for index in members]
                found.update(zip(members, values.split(sizes, dim=1), strict=True))
            else:
                found.update(zip(members, values.unbind(1), strict=True))
        return [found[index] for index in range(len(found))]

    def _collect(self, members: list[int], step: int) -> Tensor:
        collector = Collector(self._read, self._whole, members, len(self._arms))
        (self._as_tree if self._tree else self._as_rows)(members, step, collector)
        values = collector.result()
        return values if self._asked == list(range(len(values))) else values[self._asked]

    def _pass(
        self,
        inputs: dict[str, Any],
        nodes: Nodes,
        collector: Collector,
        hits: Hits,
        save: Any = (),
        resume: tuple[int, Tensor] | None = None,
    ) -> None:
        watch = replace(collector.watch(hits), save=dict(save))
        output = forward(self._network, inputs, nodes, self._shifts, watch, resume)
        if watch.logits_at is not None:
            collector.take_logits(hits, output.logits[0])

    def _as_rows(self, members: list[int], step: int, collector: Collector) -> None:
        rows = [(arm, index) for arm in self._run for index in members]
        taps = {index: np.flatnonzero(collector.sequence == index) for index in members}
        for batch in self._batches(rows, step):
            nodes, real = padded(self._sequences, batch, left=False)
            tap = np.concatenate([taps[index] for _, index in batch])
            row = np.repeat(np.arange(len(batch)), [len(taps[index]) for _, index in batch])
            cell = row * real.shape[1] + collector.position[tap]
            ids = torch.as_tensor(nodes.token.reshape(real.shape), device=self._network.device)
            # Padding on the right needs no mask: no real token can look ahead to it.
            inputs = {"input_ids": ids, "use_cache": False}
            self._pass(inputs, nodes, collector, Hits(tap, nodes.arm[cell], cell))

    def _batches(self, rows: list[tuple[int, int]], step: int) -> Iterator[list[tuple[int, int]]]:
        batch: list[tuple[int, int]] = []
        width = 0
        for row in rows:
            length = len(self._sequences[row[1]].ids)
            if batch and (len(batch) + 1) * max(width, length) > step:
                yield batch
                batch, width = [], 0
            batch.append(row)
            width = max(width, length)
        yield batch

    def _as_tree(self, members: list[int], step: int, collector: Collector) -> None:
        tree = PrefixTree(self._sequences, members)
        tapped = tree.node_at(collector.sequence, collector.position)
        # A lone arm has nothing to share with, so the trunk itself runs under it.
        trunk = replace(tree.nodes, arm=tree.nodes.arm + (self._run[0] * (len(self._run) == 1)))
        forked = [arm for arm in self._run if arm != trunk.arm[0]]
        late = trunk.role >= trunk.role[tapped].min()
        reaches = {arm: late | reach(self._arms[arm], trunk) for arm in forked}
        sizes = {arm: int(reached.sum()) for arm, reached in reaches.items()}
        groups = self._groups(sizes)
        spare = max((sum(map(sizes.__getitem__, arms)) for _, arms in groups), default=0)
        past = self._network.past_switch(int(trunk.position.max()) + 1)
        rows = TreeRows(self._network, KeyPool(len(trunk) + spare) if groups else PathPool(), past)

        needed = np.any([late, *reaches.values()], axis=0)
        saved: dict[int, list[Tensor]] = {layer: [] for layer, _ in groups if layer >= 0}

        def save(layer: int, keep: Tensor, hidden: Tensor) -> None:
            saved[layer].append(hidden[keep.to(hidden.device)])

        arms = [int(trunk.arm[0])] if trunk.arm[0] in self._run else []
        for part in steps(len(trunk), step):
            nodes, keep = trunk[part], torch.as_tensor(needed[part])
            hits = _hits(np.tile(tapped, (len(arms), 1)), arms, part)
            savers = {layer: partial(save, layer, keep) for layer in saved}
            inputs = rows.inputs(nodes, tree.paths(nodes), part.start)
            self._pass(inputs, nodes, collector, hits, savers)

        place = np.cumsum(needed) - 1
        for layer, arms in groups:
            fork = tree.fork({arm: reaches[arm] for arm in arms})
            known = torch.cat(saved[layer]) if layer in saved else None
            copies = fork.slots[arms][:, tapped] - len(trunk)
            for part in steps(len(fork.nodes), step):
                nodes = fork.nodes[part]
                inputs = rows.inputs(nodes, tree.paths(nodes, fork.slots), len(trunk) + part.start)
                resume = None if known is None else (layer, known[place[fork.original[part]]])
                self._pass(inputs, nodes, collector, _hits(copies, arms, part), (), resume)

    def _groups(self, sizes: dict[int, int]) -> list[tuple[int, list[int]]]:
        """Arms that run together, with the layer that they resume from, or -1 for none."""
        points = {arm: (*(each.point for each in self._arms[arm]), *self._points) for arm in sizes}
        start = {arm: min(point.after for point in points[arm]) for arm in sizes}
        groups: list[tuple[int, list[int]]] = []
        nodes = 0
        for arm in sorted(sizes, key=start.__getitem__):
            joins = groups and (start[arm] == groups[-1][0] or nodes < _SMALLEST_FORK)
            if not joins or nodes + sizes[arm] > PACK_NODES:
                groups.append((start[arm], []))
                nodes = 0
            groups[-1][1].append(arm)
            nodes += sizes[arm]
        return [(layer, sorted(arms)) for layer, arms in groups]


def steps(count: int, most: int) -> list[slice]:
    """Cut `count` nodes into passes of nearly equal size."""
    edges = np.linspace(0, count, -(-count // most) + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _hits(nodes: Ints, arms: list[int], part: slice) -> Hits:
    """The taps that fall in one step, given the `[arm, tap]` node that each reads."""
    arm, tap = np.nonzero((part.start <= nodes) & (nodes < part.stop))
    return Hits(tap, np.array(arms, dtype=np.int64)[arm], nodes[arm, tap] - part.start)
