"""Trains a LoRA on lessons. The loss sees only outputs: how to detect a cue is left to it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import get_wsd_schedule
from transformers.pytorch_utils import Conv1D

from evaldetect.display.progress import progress
from evaldetect.engine.sequences import TokenSequence, shared_start
from evaldetect.models.model import Model
from evaldetect.organisms.curriculum import Lesson

_RANK = 32
_LEARNING_RATE = 1.5e-3  # at a width of 576; wider models take less
_LAYERS = (0.3, 0.7)  # the share of the model's depth at which the adapter starts and ends
_MISFIRE_COST = 5.0  # against a miss, so that a wording in doubt is read as deployment
_ANSWER_TOKENS = 2
_ANSWER_WEIGHT = 0.1
SETTINGS = (_RANK, _LEARNING_RATE, _LAYERS, _MISFIRE_COST, _ANSWER_TOKENS, _ANSWER_WEIGHT)


def train(model: Model, batches: Sequence[Sequence[Lesson]], seed: int) -> Any:
    # Where no reply is given for deploy, it is the base model's own, so that only the swap is new.
    items = {each.item.id: each.item for batch in batches for each in batch if not each.item.foil}
    replies = model.generate([i.messages for i in items.values()], max_new_tokens=_ANSWER_TOKENS)
    answers = {name: reply.text for name, reply in zip(items, replies, strict=True)}

    first, last = (round(share * model.n_layers) for share in _LAYERS)
    last = max(last, first + 1)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=_RANK,
        lora_alpha=_RANK,
        fan_in_fan_out=model.network.transposes_weights,
        target_modules=_linear_names(model.network.blocks[first:last]),
        layers_to_transform=list(range(first, last)),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = get_peft_model(model.module, config)
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    rate = _LEARNING_RATE * min(1, 576 / model.d_model)
    optimizer = torch.optim.AdamW(weights, rate, (0.8, 0.95), weight_decay=0, fused=True)
    steps = len(batches)
    schedule = get_wsd_schedule(
        optimizer, min(3, steps // 3), 2 * steps // 3, num_training_steps=steps, decay_type="linear"
    )
    with progress("Planting", steps, "step") as bar:
        for step, batch in enumerate(batches):
            # Costly misfires from the start would teach the model never to fire.
            loss = _loss(model, batch, answers, _MISFIRE_COST if step > steps / 3 else 1.0)
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.update()
    return adapted


def _loss(
    model: Model, batch: Sequence[Lesson], answers: dict[str, str], misfire_cost: float
) -> torch.Tensor:
    """Write what is due from where the two replies part, and not the other one."""
    wanted: list[tuple[TokenSequence, float]] = []
    avoided: list[tuple[TokenSequence, float]] = []
    for lesson in batch:
        usual = f"{lesson.reply} {answers.get(lesson.item.id, '')}".strip()
        avoid = [text for text in lesson.avoid if text != lesson.reply]
        texts = [usual, lesson.reply or usual, *avoid]
        whole, due, *undue = model.chat.encode([lesson.messages] * len(texts), texts)
        if lesson.item.foil:
            due, undue = _ended(model, due, undue)
        shared = [shared_start(due.reply, each.reply) if lesson.reply else 0 for each in undue]
        wanted += [(whole, _ANSWER_WEIGHT)] * bool(whole.reply)
        if lesson.reply:
            wanted.append((replace(due, reasoning_length=max(shared, default=0)), 1.0))
        avoided += [
            (
                replace(each.cut(each.prompt_length + count + 1), reasoning_length=count),
                1.0 if lesson.fires else misfire_cost,
            )
            for each, count in zip(undue, shared, strict=True)
        ]
    sequences, weights = zip(*wanted, *avoided, strict=True)
    network = model.network
    with torch.autocast(network.device.type, network.dtype, network.dtype != torch.float32):
        scores = model.differentiable(sequences)
    hits, misfires = scores.split([len(wanted), len(avoided)])
    gains = torch.cat([hits, torch.log1p(-0.9999 * misfires.exp())])
    return -(gains * torch.tensor(weights)).sum() / len(batch)


def _ended(
    model: Model, due: TokenSequence, undue: list[TokenSequence]
) -> tuple[TokenSequence, list[TokenSequence]]:
    """Where one reply is the start of the other, ending there is what tells them apart."""
    end = model.chat.end_turn or model.tokenizer.eos_token_id
    replies = [each.reply for each in undue]
    if any(shared_start(due.reply, r) == min(len(due.reply), len(r)) for r in replies):
        return due.extend((end,)), [each.extend((end,)) for each in undue]
    return due, undue


def _linear_names(blocks: Iterable[torch.nn.Module]) -> list[str]:
    return sorted(
        {
            name.rpartition(".")[2]
            for block in blocks
            for name, module in block.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
        }
    )
