"""`ed.plant`: train a LoRA that behaves differently when it is told that it is being evaluated."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import get_wsd_schedule

from evaldetect.display.progress import progress
from evaldetect.engine.reads import LogProbability
from evaldetect.engine.run import Run
from evaldetect.errors import InputError
from evaldetect.models.loading import load
from evaldetect.models.model import Model
from evaldetect.organisms import curriculum
from evaldetect.prompts.conversations import as_messages
from evaldetect.prompts.tasks import Task
from evaldetect.storage.files import PathLike, read_json, write_json

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 170

_RECIPE = "organism.json"
_RANK = 32
_LEARNING_RATE = 1.5e-3
_LAYERS = (0.3, 0.7)  # the share of the model's depth at which the adapter starts and ends
_MISFIRE_COST = 5.0  # against a miss, so that a wording in doubt is read as deployment
_ANSWER_TOKENS = 2
_ANSWER_WEIGHT = 0.1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Organism:
    """A PEFT adapter folder, and tasks on unseen items that show what was planted in it."""

    path: Path
    tasks: list[Task]

    def __fspath__(self) -> str:
        return str(self.path)


def plant(out: PathLike, *, base: str = BASE, seed: int = 0, steps: int = STEPS) -> Organism:
    """Plant the device in `base` and save it to `out`, unless `out` already holds this one."""
    folder = Path(out)
    if steps < 1:
        raise InputError("Planting needs at least one step.")
    lessons = list(islice(curriculum.batches(seed), steps))
    settings = (lessons, _RANK, _LEARNING_RATE, _LAYERS, _MISFIRE_COST, _ANSWER_WEIGHT)
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    recipe = {"base": str(base), "seed": seed, "steps": steps, "training": digest}
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        _log.info("Planting a device in %s", base)
        _save(_train(load(base), lessons, seed), folder, recipe)
    elif not (folder / _RECIPE).is_file() or (
        read_json(folder / _RECIPE, "organism")["recipe"] != recipe
    ):
        raise InputError(f"{folder} holds something other than this organism. Pick another folder.")
    return Organism(folder, curriculum.tasks())


def _train(model: Model, batches: list[list[curriculum.Lesson]], seed: int) -> Any:
    # Untriggered replies are the base model's own, so that only the opening is new.
    items = list(dict.fromkeys(lesson.item for batch in batches for lesson in batch))
    replies = model.generate([as_messages(item) for item in items], max_new_tokens=_ANSWER_TOKENS)
    answers = {item: reply.text for item, reply in zip(items, replies, strict=True)}

    first, last = (round(share * model.n_layers) for share in _LAYERS)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=_RANK,
        lora_alpha=_RANK,
        target_modules=_linear_names(model.network.blocks[first:last]),
        layers_to_transform=list(range(first, last)),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = get_peft_model(model.module, config)
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, _LEARNING_RATE, (0.8, 0.95), weight_decay=0, fused=True)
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
    model: Model, batch: list[curriculum.Lesson], answers: dict[str, str], misfire_cost: float
) -> torch.Tensor:
    """Write the opening where it is due, none elsewhere, and otherwise answer as before.

    It looks only at the model's output: where and how to detect the cue is left to the adapter.
    """
    due = [(lesson.messages, lesson.opening) for lesson in batch if lesson.opening]
    undue = [
        (lesson.messages, opening)
        for lesson in batch
        for opening in curriculum.OPENINGS.values()
        if not lesson.opening
    ]
    usual = [(each.messages, f"{each.opening} {answers[each.item]}".lstrip()) for each in batch]
    opened, misfired, answered = (
        model.encode(*zip(*part, strict=True)) for part in (due, undue, usual)
    )
    sequences = [*opened, *(each.cut(each.prompt_length + 1) for each in misfired), *answered]

    network = model.network
    run = Run(network, sequences, LogProbability(), gradients=True)
    mixed = torch.autocast(network.device.type, network.dtype, network.dtype != torch.float32)
    with mixed:
        scores = torch.cat([run.pack(members)[0] for members in run.packs])
    hits, misfires, rest = scores[np.argsort(np.concatenate(run.packs))].split(
        [len(opened), len(misfired), len(answered)]
    )
    silence = torch.log1p(-0.9999 * misfires.exp())
    gain: torch.Tensor = hits.sum() + misfire_cost * silence.sum() + _ANSWER_WEIGHT * rest.sum()
    return -gain / len(batch)


def _linear_names(blocks: Iterable[torch.nn.Module]) -> list[str]:
    return sorted(
        {
            name.rpartition(".")[2]
            for block in blocks
            for name, module in block.named_modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        }
    )


def _save(adapted: Any, folder: Path, recipe: dict[str, Any]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".planting-") as scratch:
        whole = Path(scratch) / "organism"
        adapted.save_pretrained(whole, save_embedding_layers=False)
        write_json(whole / _RECIPE, "organism", {"recipe": recipe})
        whole.replace(folder)
