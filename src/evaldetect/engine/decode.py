"""Generation: every arm in one batch, shared prefixes run once, finished rows retired."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from evaldetect.display.progress import progress
from evaldetect.engine.attention import KeyPool, TreeRows
from evaldetect.engine.forward import Shifts, Watch, forward
from evaldetect.engine.ledger import Ledger
from evaldetect.engine.network import Network
from evaldetect.engine.packs import plan_packs, step_size, with_backoff
from evaldetect.engine.padding import padded
from evaldetect.engine.run import steps
from evaldetect.engine.sampling import Sampling, choose
from evaldetect.engine.sequences import Ints, Nodes, Role, TokenSequence
from evaldetect.engine.shifts import Arm, ShiftTable, reach
from evaldetect.engine.tree import PrefixTree
from evaldetect.errors import InputError

_MOST_ROWS = 256
_REPLY_SLOTS = 32768  # rows x new tokens whose keys one batch may hold
_ACCELERATOR_SCALE = 4  # it waits on kernel launches, so more rows cost it little

Row = tuple[int, int]  # (arm, sequence)


class _Decoder(Protocol):
    def prefill(self) -> Float[Tensor, "row vocabulary"]: ...

    def advance(self, kept: Ints, nodes: Nodes) -> Float[Tensor, "row vocabulary"]: ...


class Generation:
    """Continues every sequence under every arm."""

    def __init__(
        self,
        network: Network,
        sequences: Sequence[TokenSequence],
        sampling: Sampling,
        arms: Sequence[Arm] = ((),),
        ambient: Arm = (),
        ledger: Ledger | None = None,
    ) -> None:
        if not network.takes_cache:
            raise InputError(
                f"{type(network.module).__name__} keeps no key-value cache, so generation is not "
                "supported on it. Capture and scoring are."
            )
        self._network, self._sequences, self._sampling = network, sequences, sampling
        self._arms: list[Arm] = [(), *arms]
        self._ambient, self._ledger = ambient, ledger or Ledger(network)
        self._shifts = Shifts(ShiftTable([ambient]), ShiftTable(self._arms))

    def all(self, description: str) -> list[list[tuple[int, ...]]]:
        """The new tokens for each sequence and arm, with the stop token if there was one."""
        scale = 1 if self._network.device.type == "cpu" else _ACCELERATOR_SCALE
        rows = int(np.clip(_REPLY_SLOTS // self._sampling.max_new_tokens, 1, _MOST_ROWS)) * scale
        arms, count = list(range(1, len(self._arms))), len(self._sequences)
        batches = [
            batch
            for some in (arms[part] for part in steps(len(arms), rows))
            for batch in self._batches(self._sequences, range(count), some, rows // len(some))
        ]
        replies: dict[Row, tuple[int, ...]] = {}
        with progress(description, count * len(arms), "reply") as bar:
            for row, reply in self._written(self._sequences, batches):
                replies[row] = reply
                bar.update()
        for arm in arms:
            self._cross_switch(arm, replies, rows)
        return [[replies[arm, index] for arm in arms] for index in range(count)]

    def _batches(
        self, sequences: Sequence[TokenSequence], among: Sequence[int], arms: list[int], most: int
    ) -> list[list[Row]]:
        chosen = [sequences[index] for index in among]
        packs = plan_packs(self._network, chosen, tree=self._network.packable, most=most)
        if not self._network.pads_left:
            by_length = (groupby(pack, lambda index: len(chosen[index].ids)) for pack in packs)
            packs = [list(same) for groups in by_length for _, same in groups]
        return [[(arm, among[index]) for index in pack for arm in arms] for pack in packs]

    def _written(
        self, sequences: Sequence[TokenSequence], batches: list[list[Row]]
    ) -> Iterator[tuple[Row, tuple[int, ...]]]:
        def job() -> list[Any]:
            sampling = replace(self._sampling, stop=sorted(self._sampling.stop))
            return [self._sequences, sequences, sampling, self._arms, self._ambient, batches]

        def write(number: int) -> Tensor:
            rows = batches[number]
            step = step_size(self._network, max(len(sequences[index].ids) for _, index in rows))
            with self._network.evaluating():
                parts = with_backoff(partial(self._decode, sequences), rows, step)
                replies = [torch.tensor(reply) for _, part in parts for reply in part]
            return pad_sequence(replies, batch_first=True, padding_value=-1)

        for number, tokens in self._ledger.results(job, len(batches), write):
            for row, reply in zip(batches[number], tokens.numpy(), strict=True):
                yield row, tuple(reply[reply >= 0].tolist())

    def _cross_switch(self, arm: int, replies: dict[Row, tuple[int, ...]], most: int) -> None:
        """Replies that reached longrope's switch start again: their cached keys no longer hold."""
        grown = [s.extend(replies[arm, index]) for index, s in enumerate(self._sequences)]
        paused = [
            index
            for index, sequence in enumerate(grown)
            if len(replies[arm, index]) < self._sampling.max_new_tokens
            and sequence.ids[-1] not in self._sampling.stop
        ]
        for row, rest in self._written(grown, self._batches(grown, paused, [arm], most)):
            replies[row] += rest

    def _decode(
        self, sequences: Sequence[TokenSequence], rows: list[Row], step: int
    ) -> list[list[int]]:
        sampling, network = self._sampling, self._network
        arm, owner = np.array(rows).T
        length = np.array([len(sequences[index].ids) for index in owner])
        written = length - [len(self._sequences[index].ids) for index in owner]
        room = sampling.max_new_tokens - written
        if network.rope_switch is not None and not network.past_switch(int(length.max())):
            room = np.minimum(room, network.rope_switch + 1 - length)
        decoder: _Decoder = (
            _TreeDecoder(network, self._shifts, self._arms, sequences, rows, step, int(room.sum()))
            if network.packable
            else _PaddedDecoder(network, self._shifts, sequences, rows)
        )
        draws = np.zeros((len(rows), sampling.max_new_tokens))
        for row, index in enumerate(owner if sampling.temperature else ()):
            draws[row] = np.random.default_rng(sampling.seeds[index]).random(draws.shape[1])

        replies: list[list[int]] = [[] for _ in rows]
        live, logits = np.arange(len(rows)), decoder.prefill()
        for turn in range(int(room.max())):
            token = choose(logits, sampling.temperature, draws[live, written[live] + turn])
            for row, chosen in zip(live.tolist(), token.tolist(), strict=True):
                replies[row].append(chosen)
            kept = np.flatnonzero(~np.isin(token, list(sampling.stop)) & (turn + 1 < room[live]))
            if not len(kept):
                break
            live = live[kept]
            role = np.full(len(live), Role.REPLY)
            nodes = Nodes(token[kept], length[live] + turn, role, owner[live], arm[live])
            logits = decoder.advance(kept, nodes)
        return replies


class _TreeDecoder:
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
    ) -> None:
        self._network, self._shifts, self._step = network, shifts, step
        arm, owner = np.array(rows).T
        self._tree = tree = PrefixTree(sequences, np.unique(owner).tolist())
        reaches = {number: reach(arms[number], tree.nodes) for number in set(arm.tolist())}
        self._fork, self._uses_trunk = tree.fork(reaches), not np.all(list(reaches.values()))
        last = np.array([len(sequences[index].ids) - 1 for index in owner])
        leaves = replace(tree.nodes[tree.node_at(owner, last)], arm=arm)
        self._paths = tree.paths(leaves, self._fork.slots)
        self._leaves = self._paths[np.arange(len(rows)), last]
        self._used = len(tree.nodes) + len(self._fork.nodes)
        past = network.past_switch(int(last.max()) + 1)
        self._rows = TreeRows(network, KeyPool(self._used + reply_slots), past)

    def prefill(self) -> Tensor:
        leaves, row = np.unique(self._leaves, return_inverse=True)
        logits = []
        for first, nodes in ((0, self._tree.nodes), (len(self._tree.nodes), self._fork.nodes)):
            if first == 0 and not self._uses_trunk:
                continue  # every arm edits the first token, so none uses the trunk
            for part in steps(len(nodes), self._step):
                paths = self._tree.paths(nodes[part], self._fork.slots)
                cells = leaves - first - part.start
                cells = cells[(cells >= 0) & (cells < len(paths))]
                logits.append(self._run(nodes[part], paths, first + part.start, cells))
        return torch.cat(logits)[torch.as_tensor(row, device=logits[0].device)]

    def advance(self, kept: Ints, nodes: Nodes) -> Tensor:
        first, rows = self._used, np.arange(len(nodes))
        self._paths = np.pad(self._paths[kept], ((0, 0), (0, 1)), constant_values=-1)
        self._paths[rows, nodes.position] = first + rows
        self._used += len(nodes)
        return self._run(nodes, self._paths, first, rows)

    def _run(self, nodes: Nodes, paths: Ints, first: int, cells: Ints) -> Tensor:
        inputs = self._rows.inputs(nodes, paths, first)
        logits: Tensor = forward(self._network, inputs, nodes, self._shifts, Watch(cells)).logits[0]
        return logits


class _PaddedDecoder:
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

    def advance(self, kept: Ints, nodes: Nodes) -> Tensor:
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
