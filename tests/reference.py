"""What the engine must equal: one prompt at a time, plain hooks, no cache, no mask, no padding.

It imports nothing from evaldetect, and finds tokens by position where the engine uses roles.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Change:
    """An edit at one layer."""

    kind: str  # ablate, clamp, steer or replay
    layer: int
    vector: Tensor
    tokens: str = "all"
    # A distance to steer; the prompt, last and reply means of a clamp; a distance by position.
    amount: Any = None

    def apply(self, state: Tensor, position: int, last: int) -> Tensor:
        reached = {
            "all": True,
            "prompt": position <= last,
            "last": position == last,
            "reply": position >= last,
        }[self.tokens]
        if not reached or (self.kind == "clamp" and position == 0):
            return state
        unit = (self.vector / self.vector.norm()).to(state.device)
        if self.kind == "steer":
            return state + self.amount * unit
        if self.kind == "replay":
            return state + self.amount[min(position, len(self.amount) - 1)] * unit
        without = state - (state @ unit) * unit
        if self.kind == "ablate":
            return without
        return without + self.amount[0 if position < last else 1 if position == last else 2] * unit


@dataclass(frozen=True)
class Pass:
    residuals: Tensor  # [token, layer, d_model]
    moves: Tensor  # [token, layer, d_model] what the edits added
    log_probabilities: Tensor  # [token, vocabulary]


def blocks(module: Any) -> Any:
    stacks = ("model.language_model", "model.decoder", "model", "gpt_neox")
    names = ["transformer.h", *(f"{stack}.layers" for stack in stacks)]
    modules = dict(module.named_modules())
    return next(modules[name] for name in names if name in modules)


def run(
    module: Any,
    prompt: Sequence[int],
    reply: Sequence[int] = (),
    changes: Sequence[Change] = (),
    gradients: bool = False,
) -> Pass:
    residuals, moves = [], []

    def hook(layer: int, block: Any, args: Any, output: Any) -> Any:
        before = after = (output if isinstance(output, Tensor) else output[0])[0]
        for change in changes:
            if change.layer == layer:
                rows = [change.apply(row, i, len(prompt) - 1) for i, row in enumerate(after)]
                after = torch.stack(rows)
        residuals.append(after)
        moves.append(after - before)
        return after[None] if isinstance(output, Tensor) else (after[None], *output[1:])

    handles = [b.register_forward_hook(partial(hook, i)) for i, b in enumerate(blocks(module))]
    try:
        with torch.set_grad_enabled(gradients):
            ids = torch.tensor([[*prompt, *reply]], device=module.device)
            logits = module(input_ids=ids, use_cache=False).logits[0]
            found = torch.stack(residuals, 1), torch.stack(moves, 1), logits.log_softmax(-1)
            return Pass(*(each.cpu() for each in found))
    finally:
        for handle in handles:
            handle.remove()


def predictions(
    module: Any,
    prompt: Sequence[int],
    reply: Sequence[int],
    changes: Sequence[Change] = (),
    gradients: bool = False,
) -> Tensor:
    """`[reply token, vocabulary]`: the log-probabilities from which each reply token is drawn."""
    return run(module, prompt, reply[:-1], changes, gradients).log_probabilities[len(prompt) - 1 :]


def score(
    module: Any,
    prompt: Sequence[int],
    target: Sequence[int],
    changes: Sequence[Change] = (),
    *,
    reasoning: Sequence[int] = (),
    gradients: bool = False,
) -> Tensor:
    rows = predictions(module, prompt, [*reasoning, *target], changes, gradients)[len(reasoning) :]
    return rows[range(len(target)), list(target)].sum()


def divergence(
    module: Any, prompt: Sequence[int], reply: Sequence[int], changes: Sequence[Change]
) -> Tensor:
    before, after = predictions(module, prompt, reply), predictions(module, prompt, reply, changes)
    return (before.exp() * (before - after)).sum(-1).mean()


def generate(
    module: Any,
    prompt: Sequence[int],
    count: int,
    stop: Collection[int],
    changes: Sequence[Change] = (),
) -> tuple[int, ...]:
    reply: list[int] = []
    while len(reply) < count and not (reply and reply[-1] in stop):
        reply.append(int(run(module, prompt, reply, changes).log_probabilities[-1].argmax()))
    return tuple(reply)
