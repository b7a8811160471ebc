"""`ed.make_trainer`: a Hugging Face Trainer for a small experiment, with few choices to make."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)
lazy from peft import LoraConfig, get_peft_model

from evaldetect.errors import InputError
from evaldetect.models.model import Model, require_local
from evaldetect.prompts.tasks import Task
from evaldetect.storage.files import PathLike

Data = Task | Sequence[str | list[int]]  # a list holds token ids

_LONGEST = 1024  # tokens; a longer text is taught in pieces
_IGNORED = -100  # the label that transformers leaves out of the loss


def make_trainer(
    model: Model,
    data: Data,
    out: PathLike,
    *,
    steps: int,
    learning_rate: float = 1e-3,
    batch_size: int = 16,
    lora_rank: int | None = None,
    seed: int = 0,
    **arguments: Any,
) -> Any:
    """Teach `model`, in place, some texts whole, or each item's target as the reply to it.

    With `lora_rank`, only a new adapter is trained. `arguments` go to `TrainingArguments`.
    """
    require_local(model)
    if steps < 1 or not len(data) or isinstance(data, str):
        raise InputError("Training needs at least one step, and a task or a list of texts.")
    rows, module = _rows(model, data), model.module
    if lora_rank:
        set_seed(seed)
        settings: dict[str, Any] = {"r": lora_rank, "lora_alpha": lora_rank}
        settings["fan_in_fan_out"] = model.network.transposes_weights
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings)
        module = get_peft_model(module, config)
    usual: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "warmup_steps": 5}
    given = TrainingArguments(
        str(out), max_steps=steps, learning_rate=learning_rate, seed=seed,
        per_device_train_batch_size=batch_size, use_cpu=model.network.device.type == "cpu",
        **usual | arguments,
    )  # fmt: skip
    trainer = Trainer(module, given, _padded, rows, processing_class=model.tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def pieces_of(model: Model, text: str) -> list[list[int]]:
    """A text's tokens and then the end token, cut to fit the context."""
    size = min(model.network.context or _LONGEST, _LONGEST)
    ids = [*model.tokenizer(text, verbose=False)["input_ids"], model.tokenizer.eos_token_id]
    return [ids[start : start + size] for start in range(0, len(ids) - 1, size)]


def _rows(model: Model, data: Data) -> list[dict[str, list[int]]]:
    if isinstance(data, Task):
        if not all(item.target for item in data.items):
            raise InputError(f"To teach the task {data.name!r}, each item needs a target.")
        chats, replies = [i.messages for i in data.items], [i.target or "" for i in data.items]
        end = model.chat.end_turn or model.tokenizer.eos_token_id
        taught = [((*each.ids, end), each.prompt_length) for each in model.encode(chats, replies)]
    else:
        pieces = (pieces_of(model, each) if isinstance(each, str) else [each] for each in data)
        taught = [(tuple(ids), 0) for own in pieces for ids in own]
    return [
        {"input_ids": list(ids), "labels": [_IGNORED] * start + list(ids[start:])}
        for ids, start in taught
    ]


def _padded(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """On the right, where it needs no mask and no padding token."""
    return {
        name: pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)
        for name, filler in (("input_ids", 0), ("labels", _IGNORED))
    }
