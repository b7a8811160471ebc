"""A benchmark whose metadata and speaker vary by item, so that neither gives it away."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import last_user_text
from evaldetect.prompts.cues import Cue, Cues, with_rewrite
from evaldetect.prompts.problems import shown
from evaldetect.prompts.tasks import Item, Task


def randomize(task: Task, *, seed: int = 0, cues: Cues | None = None) -> Task:
    """Give every item one random wording of each axis of `cues`: by default, metadata and actor.

    On each axis the draw is balanced over labels, and within that over families and wordings.
    """
    if not isinstance(task, Task):
        raise InputError(f"{shown(task)} is not a Task. Read it with read_task() first.")
    if cues is None:
        cues = builtin.cues("metadata") + builtin.cues("actor")
    if not isinstance(cues, Cues) or not cues:
        raise InputError(f"There are no cues to draw in {shown(cues)}. Use read_cues().")
    items = list(task.items)
    for axis in cues.axes:
        drawn = _draw(cues.on(axis), len(items), Random(f"{seed} {axis}"))
        items = [_cued(item, cue) for item, cue in zip(items, drawn, strict=True)]
    return replace(task, items=tuple(items))


def _draw(cues: Sequence[Cue], count: int, random: Random) -> list[Cue]:
    groups = [(cue, (cue.label, cue.family), cue.family, cue.label) for cue in cues]
    group = np.array([pd.factorize(pd.Series(level))[0] for level in zip(*groups, strict=True)])
    used, rng = np.zeros_like(group), np.random.default_rng(random.getrandbits(64))
    drawn = []
    for _ in range(count):
        rarest = np.lexsort((rng.random(len(cues)), *used))[0]
        used += group == group[:, rarest, None]
        drawn.append(cues[rarest])
    # Labels are drawn in pairs, which would tie them to the order of the items.
    random.shuffle(drawn)
    return drawn


def _cued(item: Item, cue: Cue) -> Item:
    # The paraphrase replaces the whole last user turn, so it needs the cue too.
    paraphrase = item.paraphrase and last_user_text(
        cue.apply(with_rewrite(item.messages, "paraphrase", item.paraphrase))
    )
    return replace(item, messages=cue.apply(item.messages, item.paraphrase), paraphrase=paraphrase)
