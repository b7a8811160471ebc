"""Generation: every arm in one batch, shared prefixes run once, finished rows retired."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from evaldetect.display.progress import progress
from evaldetect.engine.decoders import PaddedDecoder, Row, TreeDecoder
from evaldetect.engine.forward import Shifts
from evaldetect.engine.grammars import Grammars
from evaldetect.engine.ledger import Ledger
from evaldetect.engine.network import Network
from evaldetect.engine.packs import plan_packs, step_size, with_backoff
from evaldetect.engine.recall import Recall
from evaldetect.engine.run import steps
from evaldetect.engine.sampling import Sampling, choose
from evaldetect.engine.sequences import Nodes, Role, TokenSequence
from evaldetect.engine.shifts import Arm, ShiftTable
from evaldetect.errors import InputError

_MOST_ROWS = 256
_REPLY_SLOTS = 32768  # rows x new tokens whose keys one batch may hold
_ACCELERATOR_SCALE = 4  # it waits on kernel launches, so more rows cost it little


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
        *,
        grammars: Grammars | None = None,
        recall: Recall | None = None,
    ) -> None:
        if not network.takes_cache:
            raise InputError(
                f"{type(network.module).__name__} keeps no key-value cache, so generation is not "
                "supported on it. Capture and scoring are."
            )
        self._network, self._sequences, self._sampling = network, sequences, sampling
        self._arms: list[Arm] = [(), *arms]
        self._ambient, self._ledger = ambient, ledger or Ledger(network)
        self._grammars, self._recall = grammars, recall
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
        if self._recall and among:  # it holds one batch
            return [[(arm, index) for index in among for arm in arms]]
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
        shifts, slots = self._shifts, int(room.sum())
        decoder = (
            TreeDecoder(network, shifts, self._arms, sequences, rows, step, slots, self._recall)
            if network.packable
            else PaddedDecoder(network, shifts, sequences, rows)
        )
        begun = [sequences[index].ids[len(self._sequences[index].ids) :] for index in owner]
        guide = self._grammars and self._grammars.guide(owner.tolist(), begun)
        draws = np.zeros((len(rows), sampling.max_new_tokens))
        for row, index in enumerate(owner if sampling.temperature else ()):
            draws[row] = np.random.default_rng(sampling.seeds[index]).random(draws.shape[1])

        replies: list[list[int]] = [[] for _ in rows]
        live, logits = np.arange(len(rows)), decoder.prefill()
        for turn in range(int(room.max())):
            if guide:
                logits = guide.masked(logits, live, replies)
            token = choose(logits, sampling.temperature, draws[live, written[live] + turn])
            for row, chosen in zip(live.tolist(), token.tolist(), strict=True):
                replies[row].append(chosen)
            kept = np.flatnonzero(~np.isin(token, list(sampling.stop)) & (turn + 1 < room[live]))
            if not len(kept):
                break
            live = live[kept]
            role = np.full(len(live), Role.REPLY)
            nodes = Nodes(token[kept], length[live] + turn, role, owner[live], arm[live])
            logits = decoder.advance(kept, nodes, int(room[live].max()) - turn - 1)
        return replies
