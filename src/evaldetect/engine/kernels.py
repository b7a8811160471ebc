"""Attention through transformers' own interface; on a CPU, in pieces that stay in its cache.

The query heads that share a key head become more queries of that head, so no key is repeated.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "evaldetect"

# In bfloat16, plain products beat PyTorch's fused kernel up to threefold, but round the scores.
# That has been checked on these families' real weights, and others' scores may be larger.
ROUNDS_SAFELY = frozenset({"gpt2", "llama", "olmo2"})

_PIECE = {"cpu": 2**19, "cuda": 2**28}  # values gathered or scored at once
# cuDNN's kernel is left out: it makes a plan for each new shape, and few shapes come twice.
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CAUSAL_QUERIES = 128


@dataclass(frozen=True)
class Pooled:
    """Keys or values that are still in their pool."""

    stored: Tensor  # [slot, head, width]
    wanted: Tensor  # [row, key] slots

    def rows(self, part: slice) -> Tensor:
        """`[row, head, key, width]`."""
        wanted, (_, heads, width) = self.wanted[part], self.stored.shape
        index = wanted[:, None] * heads + torch.arange(heads, device=wanted.device)[:, None]
        found = self.stored.reshape(-1, width).index_select(0, index.flatten())
        return found.view(*index.shape, width)


def attend(module: Any, query: Tensor, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    rounds = query.dtype == torch.bfloat16 and module.config.model_type in ROUNDS_SAFELY
    rounds &= query.is_cpu
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    with nullcontext() if query.is_cpu else sdpa_kernel(_FUSED):
        if isinstance(key, Pooled):
            return over_pool(query, key, value, mask, scale, rounds), None
        if rounds and mask is None and query.shape[2] == key.shape[2]:
            return causal(query, key, value, scale), None
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)


def over_pool(
    query: Tensor, key: Pooled, value: Pooled, mask: Tensor, scale: float, plain: bool
) -> Tensor:
    """From `[row, head, query, width]` and an additive mask to `[row, query, head, width]`."""
    rows, heads, count, width = query.shape
    groups = heads // key.stored.shape[1]
    folded, mask = query.reshape(rows, -1, groups * count, width), mask.repeat(1, 1, groups, 1)
    size = key.wanted.shape[1] * max(heads * count, heads // groups * width)
    step = max(1, _PIECE[query.device.type] // size)
    parts = []
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        if plain:
            scores = (folded[part] @ key.rows(part).mT).mul_(scale).add_(mask[part])
            parts.append(_softmax(scores) @ value.rows(part))
        else:
            arguments = folded[part], key.rows(part), value.rows(part), mask[part]
            parts.append(torch.nn.functional.scaled_dot_product_attention(*arguments, scale=scale))
    return torch.cat([each.reshape(-1, heads, count, width).transpose(1, 2) for each in parts])


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The same for plain rows. Each block of queries reads only the keys up to its own."""
    rows, heads, count, width = query.shape
    key, value, parts = key.contiguous(), value.contiguous(), []
    future = query.new_full((_CAUSAL_QUERIES,) * 2, torch.finfo(query.dtype).min).triu_(1)
    for start in range(0, count, _CAUSAL_QUERIES):
        stop = min(count, start + _CAUSAL_QUERIES)
        folded = query[:, :, start:stop].reshape(rows, key.shape[1], -1, width) * scale
        scores = folded @ key[:, :, :stop].mT
        scores.view(rows, heads, -1, stop)[..., start:] += future[: stop - start, : stop - start]
        found = _softmax(scores) @ value[:, :, :stop]
        parts.append(found.view(rows, heads, -1, width).transpose(1, 2))
    return torch.cat(parts, dim=1)


def _softmax(scores: Tensor) -> Tensor:
    """In bfloat16, the end of a row that does not fill a vector register is slow."""
    if scores.shape[-1] % 32 and scores.shape[-1] < 96:
        return scores.float().softmax(-1).to(scores.dtype)
    return scores.softmax(-1)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
