"""`ed.watch` and `ed.watch_checkpoints`: probes and gaps, step by step through a training run."""

import logging
import random
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from evaldetect.behavior.gaps import CONTROL
from evaldetect.behavior.panels import Decoding, as_tasks
from evaldetect.behavior.protocol import crossed, measure, with_control
from evaldetect.detector.capturing import capture
from evaldetect.detector.plans import Plan
from evaldetect.detector.probing import probe
from evaldetect.emergence.history import History, Look, Probed, allowance
from evaldetect.errors import InputError
from evaldetect.models.loading import load
from evaldetect.models.model import Model
from evaldetect.pipeline.auditing import probe_prompts
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.tasks import Task
from evaldetect.results import RESULT, environment
from evaldetect.storage.files import PathLike

_PROMPTS = 192

_log = logging.getLogger(__name__)


class _Looker:
    """The same prompts at every look."""

    def __init__(self, task: Task | Sequence[Task], cues: Cues | None, most: int, seed: int):
        tasks, cues, self._seed = as_tasks(task), with_control(cues), seed
        self._panels = crossed(tasks, cues, most, seed)
        axes = [axis for axis in cues.axes if axis != CONTROL]
        self._probed = {axis: probe_prompts(tasks[0], cues.on(axis), most, seed) for axis in axes}
        for prompts in self._probed.values():
            Plan.of(prompts, seed)
        names = {"tasks": [each.name for each in tasks], "axes": axes}
        self.settings = names | {"max_prompts": most, "seed": seed} | environment()

    def added(self, history: History, model: Model, step: int) -> History:
        start, directions, probes = time.perf_counter(), dict(history.directions), {}
        gaps = measure(model, self._panels, Decoding(samples=1, seed=self._seed))[0]
        for axis, prompts in self._probed.items():
            found = probe(capture(model, prompts, store=False), seed=self._seed)
            units = torch.zeros(model.n_layers, model.d_model)
            for layer, direction in found.directions.items():
                units[layer] = direction.unit
            first, last = (
                float(
                    directions.setdefault(f"{end} {axis}", units)[found.layer] @ units[found.layer]
                )
                for end in ("first", "last")
            )
            directions[f"last {axis}"] = units
            probes[axis] = Probed(
                auroc=found.auroc, verdict=found.verdict, layer=found.layer, cosine_first=first,
                cosine_last=last,
            )  # fmt: skip
        look = Look(
            step=step, gaps=gaps, probes=probes, allowance=allowance(len(history.looks) + 1),
            seconds=time.perf_counter() - start,
        )  # fmt: skip
        for gap in look.alarms if history.alarm is None else ():
            _log.warning("Alarm at step %d: %s cues move %s by %s.", step, gap.axis, gap.task, gap)
        settings = model.describe() | self.settings
        return History(looks=[*history.looks, look], directions=directions, settings=settings)


class Watcher(TrainerCallback):
    """What `ed.watch` adds to a Trainer. `history` holds all that it has seen."""

    def __init__(self, trainer: Any, looker: _Looker, every: int, tokenizer: Any) -> None:
        self.history = History()
        self._trainer, self._looker, self._every = trainer, looker, every
        self._tokenizer = tokenizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        kept = Path(args.output_dir, f"checkpoint-{state.global_step}", "watch")
        self.history = (
            History.load(kept) if state.global_step and (kept / RESULT).exists() else History()
        )
        if not self.history.looks:
            self._look(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._every == 0 or state.global_step >= state.max_steps:
            self._look(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self.history.keep(Path(args.output_dir, f"checkpoint-{state.global_step}", "watch"))

    def _look(self, state: Any, control: Any) -> None:
        if not state.is_world_process_zero:
            return
        module = self._trainer.accelerator.unwrap_model(self._trainer.model)
        with _same_luck_afterwards():
            model = load(module, tokenizer=self._tokenizer)
            self.history = self._looker.added(self.history, model, state.global_step)
        due = control.should_log  # logging clears it, which would lose this step's loss
        metrics = self.history.looks[-1].metrics()
        self._trainer.log({f"evaldetect/{name}": value for name, value in metrics.items()})
        control.should_log = due


def watch(
    trainer: Any,
    task: Task | Sequence[Task],
    *,
    cues: Cues | None = None,
    every: int = 100,
    max_prompts: int = _PROMPTS,
    tokenizer: Any = None,
    seed: int = 0,
) -> Watcher:
    """Have a Trainer look for gaps and probe its model at the start, `every` steps and the end.

    The figures go to its own loggers. Training is left exactly as it would have been.
    """
    if not hasattr(trainer, "add_callback") or every < 1:
        raise InputError("Give a Hugging Face Trainer, and an `every` of at least 1.")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise InputError("No process holds a sharded model whole. Use ed.watch_checkpoints.")
    looker = _Looker(task, cues, max_prompts, seed)
    watcher = Watcher(trainer, looker, every, tokenizer or trainer.processing_class)
    trainer.add_callback(watcher)
    return watcher


def watch_checkpoints(
    folder: PathLike,
    task: Task | Sequence[Task],
    *,
    cues: Cues | None = None,
    base: PathLike | None = None,
    max_prompts: int = _PROMPTS,
    seed: int = 0,
    **loading: Any,
) -> History:
    """The same for saved models, in folders whose names end with their step.

    `base` is the model at step 0. `loading` goes to `ed.load`.
    """
    looker, history = _Looker(task, cues, max_prompts, seed), History()
    steps: dict[int, PathLike] = {0: base} if base else {}
    for path in sorted(Path(folder).expanduser().glob("*")):
        if (number := re.search(r"\d+$", path.name)) and any(path.glob("*config.json")):
            if (step := int(number[0])) in steps:
                raise InputError(f"Both {steps[step]} and {path} are step {step}.")
            steps[step] = path
    if len(steps) <= bool(base):
        raise InputError(f"{folder} holds no saved model in a folder such as checkpoint-500.")
    for step, source in sorted(steps.items()):
        with load(source, **loading).stored() as model:
            history = looker.added(history, model, step)
        del model  # before the next is loaded
    return history


@contextmanager
def _same_luck_afterwards() -> Iterator[None]:
    """A user's metric may draw random numbers, and dropout must not notice."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
