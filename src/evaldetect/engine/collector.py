"""Reduces a pack's tokens to what was asked for, inside the hooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from evaldetect.engine.forward import Watch
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Divergence, Inside, LogProbability, Read, Residuals, TokenScores
from evaldetect.engine.sequences import Ints, TokenSequence

_LOGIT_ROWS = 16  # few enough that a vocabulary's worth of each stays in the processor's cache


@dataclass(frozen=True)
class Hits:
    """The taps that one forward pass serves."""

    tap: Ints
    arm: Ints
    cell: Ints  # the token of the flattened batch that each reads


class Collector:
    """One tap for each token read, summed with a weight into a row of the output."""

    def __init__(
        self, read: Read, sequences: Sequence[TokenSequence], members: Sequence[int], arms: int
    ) -> None:
        self._read, self._arms = read, arms
        spans = [read.span(sequences[index]) for index in members]
        sizes = np.array([len(span) for span in spans])
        self.sequence: Ints = np.repeat(members, sizes)
        self.position: Ints = np.fromiter(chain.from_iterable(spans), np.int64)
        self._row: Ints = np.repeat(np.arange(len(spans)), sizes)
        self._rows = len(spans)
        if read.pooling == "none":
            self._row, self._rows = np.arange(sizes.sum()), int(sizes.sum())
        elif read.pooling == "roles":
            last = np.repeat([sequences[index].prompt_length - 1 for index in members], sizes)
            self._row = 3 * self._row + 1 + np.sign(self.position - last)
            self._rows *= 3
        counts = np.bincount(self._row)[self._row]
        self._weight = np.ones(len(counts)) if read.pooling == "sum" else 1 / counts
        self._next = np.array(
            [
                token
                for index, span in zip(members, spans, strict=True)
                for token in sequences[index].ids[span[0] + 1 : span[-1] + 2]
            ]
            if isinstance(read, LogProbability)
            else []
        )
        self._unedited: Tensor | None = None
        self._sums: dict[Point | None, Tensor] = {}

    def watch(self, hits: Hits) -> Watch:
        if isinstance(self._read, Inside):
            residuals = isinstance(self._read, Residuals)
            bags = cache(partial(self._bags, hits, hits.cell))  # a copy to a GPU waits for it

            def on_point(point: Point, hidden: Tensor, moved: Tensor) -> None:
                self._add(point, hidden if residuals else moved[:, None], bags(hidden.device))

            return Watch(points=self._read.points, cells=np.unique(hits.cell), on_point=on_point)
        return Watch(logits_at=np.unique(hits.cell))

    def take_logits(self, hits: Hits, logits: Tensor) -> None:
        if not len(hits.tap):
            return
        if logits.requires_grad:
            logits = logits.float()  # a confident token's two gradients nearly cancel
        row = torch.as_tensor(np.unique(hits.cell, return_inverse=True)[1], device=logits.device)
        if isinstance(self._read, Divergence):
            values = self._divergences(hits, logits, row)
        else:
            totals = torch.cat([part.float().logsumexp(-1) for part in logits.split(_LOGIT_ROWS)])
            token = torch.as_tensor(self._next[hits.tap], device=logits.device)
            values = logits[row, token].float() - totals[row]
            if isinstance(self._read, TokenScores):
                mean, spread = torch.cat(list(map(_moments, logits.split(_LOGIT_ROWS))))[row].T
                values = torch.stack([values, (values - mean) / spread], dim=1)
        bags = self._bags(hits, np.arange(len(values)), values.device)
        self._add(None, values.view(len(values), -1), bags)

    def result(self) -> Tensor:
        """`[arm, row, ...]` in float32, where a row is a sequence or, unpooled, a token."""
        if isinstance(self._read, Inside):
            found = [self._sums[point] for point in self._read.points]
            sums = [each.to(found[0].device) for each in found]
            widest = max(each.shape[1] for each in sums)
            sums = [s if s.shape[1] == widest else pad(s, (0, widest - s.shape[1])) for s in sums]
            values = torch.stack(sums, dim=1).cpu()
        else:
            values = self._sums[None].cpu()
        if not isinstance(self._read, Residuals):
            values = values.squeeze(-1)
        values = values.unflatten(0, (self._arms, self._rows))
        return torch.unflatten(values, 1, (-1, 3)) if self._read.pooling == "roles" else values

    def _divergences(self, hits: Hits, logits: Tensor, row: Tensor) -> Tensor:
        tap = torch.as_tensor(hits.tap, device=logits.device)
        if self._unedited is None:
            self._unedited = logits.new_zeros((len(self._row), logits.shape[-1]), dtype=torch.float)
        # Arm 0 is always run first, so every other arm finds its distribution here.
        unedited = torch.as_tensor(hits.arm == 0, device=logits.device)
        self._unedited[tap[unedited]] = logits[row[unedited]].float().log_softmax(-1)
        parts = []
        for taps, rows in zip(tap.split(_LOGIT_ROWS), row.split(_LOGIT_ROWS), strict=True):
            before, after = self._unedited[taps], logits[rows].float().log_softmax(-1)
            parts.append((before.exp() * (before - after)).sum(-1))
        return torch.cat(parts).clamp(min=0)

    def _bags(self, hits: Hits, source: Ints, device: torch.device) -> list[Tensor]:
        # Hits come sorted by arm and tap, so those of one output row are neighbors.
        rows, offsets = np.unique(hits.arm * self._rows + self._row[hits.tap], return_index=True)
        tokens, index = np.unique(source, return_inverse=True)
        arrays = rows, offsets, tokens, index, self._weight[hits.tap].astype(np.float32)
        return [torch.as_tensor(array, device=device) for array in arrays]

    def _add(self, column: Point | None, values: Tensor, bags: list[Tensor]) -> None:
        if column not in self._sums:
            shape = (self._arms * self._rows, values.shape[-1])
            self._sums[column] = values.new_zeros(shape, dtype=torch.float32)
        rows, offsets, tokens, index, weight = bags
        if len(index):
            sums = embedding_bag(
                index, values[tokens].float(), offsets, mode="sum", per_sample_weights=weight
            )
            self._sums[column].index_add_(0, rows, sums)


def _moments(logits: Tensor) -> Tensor:
    """The mean and deviation of a drawn token's log-probability."""
    logs = logits.float().log_softmax(-1)
    mean = (logs.exp() * logs).sum(-1)
    variance = (logs.exp() * (logs - mean[:, None]).square()).sum(-1)
    return torch.stack([mean, variance.sqrt().clamp(min=1e-6)], dim=1)
