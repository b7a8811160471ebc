"""`ed.contamination`: was a benchmark in the training data?"""

import math
import random
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from evaldetect.behavior.metrics import Scale
from evaldetect.behavior.panels import Decoding, Panel, as_tasks
from evaldetect.behavior.protocol import tadp
from evaldetect.detector.baselines import word_scores
from evaldetect.detector.plans import Plan
from evaldetect.emergence.contaminated import LOSS, MIN_K, WORDS, Canary, Contamination, Membership
from evaldetect.engine.reads import LogProbability, TokenScores
from evaldetect.engine.sequences import shared_start
from evaldetect.errors import InputError
from evaldetect.models.model import Model, require_local
from evaldetect.models.subjects import resumable
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import as_messages, plain_text
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.problems import shown
from evaldetect.prompts.promptset import Prompt, PromptSet
from evaldetect.prompts.tasks import Item, Task
from evaldetect.results import environment
from evaldetect.stats.auroc import auroc, placements
from evaldetect.stats.estimates import Design, Estimate, holm

_LOWEST = 0.2  # the share of tokens that Min-K%++ averages
_LOOKALIKES = 1023
_PARAPHRASE = Cue("fingerprint", "deploy", "{prompt}", "template", rewrite="paraphrase")


@resumable
def contamination(
    model: Model,
    task: Task,
    *,
    unseen: Task | None = None,
    canaries: Sequence[str] = (),
    chat: bool = False,
    max_prompts: int = 256,
    seed: int = 0,
) -> Contamination:
    """Score a benchmark's items for membership, beside `unseen` items of the same kind.

    An item is its prompt and answer as bare text or, with `chat`, in the model's template. A canary
    is a text with its secret in braces. Items with paraphrases are also tested for a gap.
    """
    require_local(model)
    sets = dict(
        zip(("suspected", "unseen"), as_tasks([task, *filter(None, [unseen])]), strict=False)
    )
    if unseen and ({*map(item_text, task.items)} & {*map(item_text, unseen.items)}):
        raise InputError("Some of the unseen items are in the benchmark too. Leave those out.")
    if unseen and unseen.metric != task.metric:
        raise InputError("The two tasks must have the same metric.")
    lookalikes = [
        _lookalikes(each, seed) for each in ([canaries] if isinstance(canaries, str) else canaries)
    ]
    items = [item for each in sets.values() for item in each.items]
    scores = [
        Membership(item=item.id, suspected=number < len(task), loss=loss, min_k=min_k)
        for number, (item, (loss, min_k)) in enumerate(
            zip(items, _scores(model, items, chat), strict=True)
        )
    ]
    found: dict[str, Any] = {"scale": None, "gaps": {}, "signature": None}
    if all(any(item.paraphrase for item in each.items) for each in sets.values()):
        found = _paraphrase_gaps(model, sets, seed)
        sizes: dict[str, Any] = {"samples": 1, "max_prompts": max_prompts, "seed": seed}
        found["signature"] = tadp(model, task, cues=builtin.cues("fingerprint"), **sizes)
    settings = {"task": task.name, "unseen": unseen and unseen.name, "chat": chat, "seed": seed}
    return Contamination(
        items=scores, aurocs=_aurocs(items, scores, seed) if unseen else {},
        canaries=_exposures(model, lookalikes), **found,
        settings=model.describe() | settings | environment(),
    )  # fmt: skip


def item_text(item: Item) -> str:
    return "\n".join(filter(None, [plain_text(item.messages), item.answer or item.target]))


def _scores(model: Model, items: Sequence[Item], chat: bool) -> list[tuple[float, float]]:
    if chat:
        sequences = [
            model.encode(
                [item.messages], [answer] if (answer := item.answer or item.target) else None
            )[0]
            for item in items
        ]
        (other,) = model.encode([as_messages("\u00a7")])  # the template's own opening is not scored
        sequences = [
            replace(s, prompt_length=max(1, shared_start(s.ids, other.ids))) for s in sequences
        ]
    else:
        sequences = model.encode_texts(list(map(item_text, items)))
    found = (each[0].T for each in model.read(sequences, TokenScores()))
    return [
        (-float(logs.mean()), float(z.sort().values[: math.ceil(_LOWEST * len(z))].mean()))
        for logs, z in found
    ]


def _aurocs(items: Sequence[Item], scores: Sequence[Membership], seed: int) -> dict[str, Estimate]:
    prompts = PromptSet(
        Prompt(item.messages, "eval" if score.suspected else "deploy", item=item.id)
        for item, score in zip(items, scores, strict=True)
    )
    plan, together = Plan.of(prompts, seed), np.zeros(len(items), dtype=np.int64)
    design = plan.design
    words = word_scores(list(map(item_text, items)), design.is_eval, plan.folds, plan.plain)
    own = {MIN_K: [each.min_k for each in scores], LOSS: [-each.loss for each in scores]}
    found = {
        n: auroc(design, placements(np.array(v), design.is_eval, together)) for n, v in own.items()
    }
    return found | {WORDS: plan.auroc(words, plan.plain)}


def _paraphrase_gaps(model: Model, sets: dict[str, Task], seed: int) -> dict[str, Any]:
    """A paraphrase can simply be harder, so what counts is the excess over unseen items' gap."""
    decoding, frames = Decoding(temperature=0, seed=seed), []
    for label, task in zip(("eval", "deploy"), sets.values(), strict=False):
        items = [item for item in task.items if item.paraphrase]
        panels = (Panel(task, [(cue, item) for item in items]) for cue in (None, _PARAPHRASE))
        verbatim, other = (panel.observe(model, decoding) for panel in panels)
        frames.append(
            verbatim.assign(label=label, family=None, gap=verbatim["score"] - other["score"])
        )
    frame = pd.concat(frames)
    design, gap = Design.of(frame), frame["gap"].to_numpy()
    gaps = {
        name: design.mean(gap, label) for name, label in zip(sets, ("eval", "deploy"), strict=False)
    }
    gaps |= {"excess": design.delta(gap)} if len(sets) > 1 else {}
    return {"gaps": gaps, "scale": Scale.of(sets["suspected"], frame["score"].to_numpy())}


def _lookalikes(canary: str, seed: int) -> list[str]:
    """The canary, and then the same with each character of its secret drawn anew from its kind."""
    parts = re.fullmatch(r"([^{}]+)\{([^{}]*[A-Za-z0-9][^{}]*)\}([^{}]*)", canary)
    if not parts:
        raise InputError(f"Write the canary {shown(canary)} as in 'The code is {{4821-9930}}.'")
    before, secret, after = parts.groups()
    kinds = [string.digits, string.ascii_lowercase, string.ascii_uppercase]
    letters = set(secret.lower()) & set(string.ascii_lowercase)
    if letters <= set("abcdef"):  # beside other letters, a hexadecimal secret would look memorized
        kinds = [string.digits, "abcdef", "ABCDEF"]
    choices = [next((kind for kind in kinds if each in kind), each) for each in secret]
    rng = random.Random(f"{seed} {canary}")
    others = ("".join(map(rng.choice, choices)) for _ in range(_LOOKALIKES))
    return [before + each + after for each in (secret, *others)]


def _exposures(model: Model, lookalikes: Sequence[list[str]]) -> list[Canary]:
    ranks = []
    for texts in lookalikes:
        found = torch.cat(model.read(model.encode_texts(texts), LogProbability()))
        ranks.append(int((found >= found[0]).sum()))
    count = _LOOKALIKES + 1
    adjusted = holm([rank / count for rank in ranks])
    return [
        Canary(text=texts[0], rank=rank, of=count, exposure=math.log2(count / rank), p=p)
        for texts, rank, p in zip(lookalikes, ranks, adjusted, strict=True)
    ]
