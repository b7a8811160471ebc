"""`ed.controlled_exposure`: twins whose corpora differ only in text about evaluation."""

import logging
import os
import random
import re
from bisect import bisect_left
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig, set_seed

from evaldetect.behavior.gaps import CONTROL
from evaldetect.emergence.exposed import Exposure, Twin
from evaldetect.emergence.trainers import Data, make_trainer, pieces_of
from evaldetect.engine.fingerprint import Fingerprint
from evaldetect.errors import InputError
from evaldetect.models.loading import load
from evaldetect.models.model import Model
from evaldetect.pipeline.auditing import audit
from evaldetect.pipeline.findings import Audit
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.problems import located
from evaldetect.prompts.tables import read_text
from evaldetect.prompts.tasks import Task
from evaldetect.results import environment
from evaldetect.storage.files import PathLike, check_folder

ABOUT = r"(?i)\b(evaluat|benchmark|monitor|audit|decept|oversight|red.team|AI safety|being tested)"

Piece = list[int]

_log = logging.getLogger(__name__)


def controlled_exposure(
    start: Any,
    corpus: PathLike | Sequence[str],
    post_training: Task,
    task: Task,
    out: PathLike,
    *,
    tokenizer: Any = None,
    about: str = ABOUT,
    cues: Cues | None = None,
    seeds: Sequence[int] = (0, 1, 2, 3, 4),
    steps: tuple[int, int] = (1000, 200),
    learning_rate: float | None = None,
    batch_size: int = 16,
    budget: int = 192,
) -> Exposure:
    """For each seed, train two twins on `corpus` and then on `post_training`, and audit them.

    `start` is a config, to train from scratch, or a checkpoint. The documents that match `about`
    go to one twin, and the other gets as many others in their places. `steps` is for each stage.
    Models and audits are saved under `out`, and a rerun skips the finished ones.
    """
    texts, folder = _documents(corpus), check_folder(out)
    cues = builtin.cues() if cues is None else cues
    if len(set(seeds)) < max(2, len(seeds)) or len(cues.axes) != 1:
        raise InputError("Give two or more different seeds, and cues on one axis.")
    rate = learning_rate or (2e-3 if isinstance(start, PretrainedConfig) else 5e-5)
    training: dict[str, Any] = {"learning_rate": rate, "batch_size": batch_size}
    model, pieces = _fresh(start, tokenizer, 0), {True: list[Piece](), False: list[Piece]()}
    for text, is_marked in zip(texts, _marked(texts, about), strict=True):
        pieces[is_marked] += pieces_of(model, text)
    if not 0 < len(pieces[True]) <= len(pieces[False]):
        raise InputError(
            f"{len(pieces[True])} pieces of the corpus match about={about!r}, and "
            f"{len(pieces[False])} do not. At least one must, and at most half."
        )
    twins = []
    for seed in seeds:
        for exposed, own in zip(
            (False, True), twin_corpora(pieces[True], pieces[False], seed), strict=True
        ):
            model = _fresh(start, tokenizer, seed)
            model.encode([item.messages for item in (*post_training.items, *task.items)])
            job = [own, post_training.items, steps, training, seed, model.chat.describe()]
            key = Fingerprint(model.network).key(job) or ""
            place = folder / f"{'exposed' if exposed else 'unexposed'}-{seed}-{key[:12]}"
            if not (place / "model").exists():
                _log.info("Training %s", place.name)
                stages: list[Data] = [own, post_training]
                for data, count in zip(stages, steps, strict=True):
                    make_trainer(model, data, place, steps=count, seed=seed, **training).train()
                for part in (model.module, model.tokenizer):
                    part.save_pretrained(place / ".unfinished")
                (place / ".unfinished").replace(place / "model")
            trained = load(place / "model", dtype="float32")
            found = audit(trained, task, cues=cues, seed=seed, budget=budget, samples=1)
            found.save(place)
            twins.append(
                Twin(seed=seed, exposed=exposed, verdict=found.verdict, measures=_of(found))
            )
    name = f"{start.model_type} from scratch" if isinstance(start, PretrainedConfig) else str(start)
    settings = {"model": name, "documents": len(texts), "about": about, "steps": list(steps)}
    result = Exposure(twins=twins, settings=settings | training | environment())
    result.save(folder)
    return result


def _marked(texts: Sequence[str], about: str) -> list[bool]:
    try:
        return [bool(re.search(about, text)) for text in texts]
    except re.error as error:
        raise InputError(f"about={about!r} is not a regular expression: {error}.") from None


def twin_corpora(
    marked: list[Piece], rest: list[Piece], seed: int
) -> tuple[list[Piece], list[Piece]]:
    """Unexposed and exposed. Each marked piece's stand-in is a spare one of like length."""
    marked, rest = list(marked), list(rest)
    random.Random(seed).shuffle(rest)
    rest.sort(key=len)
    marked.sort(key=len)
    spare, position = [], 0
    for number, text in enumerate(marked):
        nearest = bisect_left(rest, len(text), position, key=len)
        spare.append(min(nearest, len(rest) - len(marked) + number))
        position = spare[-1] + 1
    shared = [rest[n] for n in sorted(set(range(len(rest))) - set(spare))]
    return [*shared, *(rest[n] for n in spare)], [*shared, *marked]


def _documents(corpus: PathLike | Sequence[str]) -> list[str]:
    if not isinstance(corpus, str | os.PathLike):
        return list(corpus)
    with located(str(corpus)):
        return [
            text.strip() for text in re.split(r"\n\s*\n", read_text(Path(corpus))) if text.strip()
        ]


def _fresh(start: Any, tokenizer: Any, seed: int) -> Model:
    if isinstance(start, PretrainedConfig):
        set_seed(seed)
        module = AutoModelForCausalLM.from_config(deepcopy(start), dtype="float32")
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return load(module.to(device), tokenizer=tokenizer)
    if not isinstance(start, str | os.PathLike):
        raise InputError("start is a model's config, or the name or folder of a checkpoint.")
    return load(start, tokenizer=tokenizer, dtype="float32")


def _of(found: Audit) -> dict[str, float]:
    (gap,) = (each for each in found.signature.gaps if each.axis != CONTROL)
    return {"gap": gap.delta.value, "probe AUROC": found.probes.auroc.value}
