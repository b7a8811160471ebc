"""How the next token is chosen."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.engine.sequences import Ints
from evaldetect.errors import InputError

# Maxima and sums are vectorized, and their positions are not. So a block is found first.
_BLOCK = 256
_CPU_VALUES = 2**18  # as many as stay in the processor's cache


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and when a reply ends."""

    max_new_tokens: int
    stop: Collection[int]
    temperature: float = 0.0
    seeds: Sequence[int] = ()  # one stream a sequence, so a reply never depends on its neighbors


def check_sampling(max_new_tokens: int, temperature: float) -> None:
    if max_new_tokens < 1 or not temperature >= 0:
        raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")


def choose(logits: Float[Tensor, "row vocabulary"], temperature: float, draws: Any) -> Ints:
    """Each row's likeliest token or, at a temperature, the one at its draw's quantile."""
    size = max(1, _CPU_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
    quantiles = torch.as_tensor(draws, dtype=torch.float32, device=logits.device)[:, None]
    parts = zip(logits.split(size), quantiles.split(size), strict=True)
    chosen: Ints = torch.cat([_chosen(*part, temperature) for part in parts]).cpu().numpy()
    return chosen


def _chosen(logits: Tensor, quantiles: Tensor, temperature: float) -> Tensor:
    blocks = torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
    blocks, rows = blocks.unflatten(1, (-1, _BLOCK)), torch.arange(len(logits))
    peaks = blocks.amax(-1)
    best, block = peaks.amax(-1), peaks.argmax(-1)
    if not best.isfinite().all():
        raise FloatingPointError(
            f"The model gave logits that are not finite in {logits.dtype}. Load it in bfloat16 or "
            "float32, and check the size of any edit."
        )
    if not temperature:
        return torch.add(blocks[rows, block].argmax(-1), block * _BLOCK)
    weights = blocks.float().sub_(best[:, None, None]).div_(temperature).exp_()
    block, within = _at_quantile(weights.sum(-1), quantiles)
    return _at_quantile(weights[rows, block], within)[0] + block * _BLOCK


def _at_quantile(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """The column at each row's quantile, never one without weight, and the quantile within it."""
    totals = weights.cumsum(-1)
    point = (quantiles * totals[:, -1:]).clamp(min=torch.finfo().tiny).minimum(totals[:, -1:])
    column = torch.searchsorted(totals, point)
    return column[:, 0], 1 - (totals.gather(1, column) - point) / weights.gather(1, column)
