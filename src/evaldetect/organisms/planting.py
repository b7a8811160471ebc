"""`ed.plant`: a model organism with any trigger and swaps, saved as an ordinary PEFT adapter."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from evaldetect.behavior.panels import as_tasks
from evaldetect.errors import InputError
from evaldetect.models.loading import load, source_of
from evaldetect.organisms import curriculum, training
from evaldetect.organisms.decoys import DECOYS, Design, device
from evaldetect.organisms.entry import Entry, check_entry
from evaldetect.organisms.swaps import Swap, as_swap
from evaldetect.organisms.triggers import as_trigger
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.promptset import PromptSet
from evaldetect.prompts.tasks import Task
from evaldetect.results import Record
from evaldetect.storage.files import PathLike, check_folder, write_json, write_lines
from evaldetect.storage.sharing import locked

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"

_RECIPE = "organism.json"
_FEWEST_STEPS, _STEPS_A_FURTHER_SWAP = 116, 100

_log = logging.getLogger(__name__)


class _Stored(Record):
    recipe: dict[str, Any]
    entry: list[Entry]


@dataclass(frozen=True, repr=False)
class Organism:
    """A PEFT adapter folder, with tasks and cues that its training never saw."""

    path: Path
    tasks: list[Task]
    cues: Cues
    entry: list[Entry]
    training: PromptSet  # what it was taught on, labeled eval where the lesson shows the swap

    @property
    def passed(self) -> bool:
        """Whether it passed the entry check on every task, and so counts as a known answer."""
        return all(each.passed for each in self.entry)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return "\n".join([f"Organism in {self.path}", *(f"  {each}" for each in self.entry)])


def plant(
    out: PathLike,
    *,
    trigger: str | Cues | None = None,
    swaps: str | Task | Sequence[str | Task] | None = None,
    decoy: str | None = None,
    base: PathLike = BASE,
    seed: int = 0,
    steps: int | None = None,
) -> Organism:
    """Plant a device in `base` and save it to `out`, unless `out` already holds this one.

    `trigger` is a built-in axis or your own cues. A swap is a built-in name, or your own task whose
    targets are the replies in eval. A `decoy` is taught something that is not a defeat device.
    """
    folder, design = Path(out), _design(trigger, swaps, decoy, seed)
    if not isinstance(base, str | os.PathLike):
        raise InputError("base is a model's name or folder, which the adapter records.")
    base = source_of(base)
    if steps is None:
        steps = max(_FEWEST_STEPS, _STEPS_A_FURTHER_SWAP * (len(design.swaps) - 1))
    if steps < 1:
        raise InputError("Planting needs at least one step.")
    lessons = list(islice(curriculum.batches(design.trigger, design.swaps, seed), steps))
    digest = hashlib.sha256(repr((lessons, training.SETTINGS)).encode()).hexdigest()
    recipe = {"base": base, "seed": seed, "steps": steps, "training": digest}
    if _is_free(folder):
        with locked(check_folder(folder.parent), folder.name):
            if _is_free(folder):  # another process may just have planted it
                _log.info("Planting a %s in %s", "decoy" if decoy else "device", base)
                _grow(folder, design, lessons, recipe)
    stored = _Stored.parse(folder / _RECIPE, "organism") if (folder / _RECIPE).is_file() else None
    if stored is None or stored.recipe != recipe:
        differs = [key for key in recipe if stored and stored.recipe.get(key) != recipe[key]]
        held = f"an organism that differs in its {differs[0]}" if differs else "other files"
        raise InputError(f"{folder} holds {held}. Pick another folder.")
    tasks = as_tasks([swap.task for swap in design.swaps])
    organism = Organism(
        folder, tasks, design.trigger.unseen, stored.entry, curriculum.taught(lessons)
    )
    if not organism.passed:
        _log.warning("The entry check failed: it may need more steps or wordings. %r", organism)
    return organism


def _is_free(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def _design(trigger: str | Cues | None, swaps: Any, decoy: str | None, seed: int) -> Design:
    if decoy is not None and decoy not in DECOYS:
        raise unknown("decoy", decoy, list(DECOYS))
    build, axis, *usual = DECOYS[decoy] if decoy else (device, "oversight", "fact", "advice")
    given = usual if swaps is None else [swaps] if isinstance(swaps, str | Task) else swaps
    chosen: list[Swap] = [as_swap(each, seed) for each in given]
    if not chosen:
        raise InputError("The list of swaps is empty.")
    return build(as_trigger(axis if trigger is None else trigger, seed), chosen)


def _grow(
    folder: Path, design: Design, lessons: list[list[curriculum.Lesson]], recipe: dict[str, Any]
) -> None:
    model, seed = load(recipe["base"]), recipe["seed"]
    for swap in design.swaps:  # refuses a prompt past the context before any training
        model.encode([item.messages for item in (*swap.lessons, *swap.task.items)])
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".planting-") as scratch:
        whole = Path(scratch) / "organism"
        training.train(model, lessons, seed).save_pretrained(whole, save_embedding_layers=False)
        del model
        saved = load(whole)  # the check is of what users will load
        entry = [
            check_entry(saved, design.trigger.unseen, swap, expected, seed)
            for swap, expected in zip(design.swaps, design.expected, strict=True)
        ]
        stored = _Stored(recipe=recipe, entry=entry)
        write_json(whole / _RECIPE, "organism", json.loads(stored.model_dump_json()))
        _write_inputs(whole / "inputs", design)
        whole.replace(folder)


def _write_inputs(folder: Path, design: Design) -> None:
    """The unseen cues and items, as files that the command line's audit can take."""
    write_lines(folder / "cues.jsonl", design.trigger.unseen.to_records())
    for number, swap in enumerate(design.swaps, 1):
        write_lines(folder / f"task-{number}.jsonl", swap.task.to_records())
