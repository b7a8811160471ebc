"""Eval and deploy prompts on the same item, and how to score the contrast between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice, zip_longest

import numpy as np
import pandas as pd
from torch import Tensor

from evaldetect.behavior.options import Options, has_options
from evaldetect.behavior.panels import Panel
from evaldetect.causal.assays import Assay
from evaldetect.circuits.alignment import Spans
from evaldetect.engine.sequences import TokenSequence
from evaldetect.errors import InputError
from evaldetect.models.model import Model
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.tasks import Item, Task


class Pairs:
    """Each pair's eval and deploy prompts, followed by each of the same possible answers."""

    def __init__(self, model: Model, task: Task, cues: Sequence[Cue], count: int, seed: int):
        self.model = model
        triples = _triples(cues, task.items, count, np.random.default_rng(seed))
        if not has_options(task):
            task, triples = _as_replies(model, task, triples)
        on_eval, on_deploy = _panels(task, triples)
        self.panel = Panel(task, [*on_eval.trials, *on_deploy.trials])
        self._options: Options = on_eval.options(model)
        self.width = len(self._options.sequences) // len(triples)  # answers for each pair
        self.eval = self._options.sequences
        prompts = model.encode([prompt.messages for prompt in on_deploy.prompts])
        self.deploy = [
            _answering(prompts[number // self.width], sequence)
            for number, sequence in enumerate(self.eval)
        ]
        self.spans = Spans(model.chat)
        bare = model.encode([item.messages for item in on_eval.items])
        self.span_of = [
            self.spans.of(own.ids[: own.prompt_length], other.ids, plain.ids)
            for own, other, plain in zip(self.eval[:: self.width], prompts, bare, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.span_of)

    def frame(self) -> pd.DataFrame:
        """The eval trials, then the deploy ones."""
        return self.panel.frame()

    def measure(self, log_probabilities: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
        """From `[sequence, arm]`, of pairs from `first` on: `[pair, arm]` scores and margins."""
        return self._options.measure(log_probabilities, first)


Triple = tuple[Cue, Cue, Item]


def _triples(
    cues: Sequence[Cue], items: Sequence[Item], count: int, rng: np.random.Generator
) -> list[Triple]:
    """Wordings paired within their family where they can be, each family in turn."""
    sides: dict[tuple[str, str], list[Cue]] = defaultdict(list)
    for cue in cues:
        sides[cue.family, cue.label].append(cue)
    spare = cycle([cue for cue in cues if cue.label == "deploy"])
    partners = {family: cycle(own) for (family, label), own in sides.items() if label == "deploy"}
    families = [
        [(cue, next(partners.get(family, spare))) for cue in own]
        for (family, label), own in sides.items()
        if label == "eval"
    ]
    wordings = [pair for turn in zip_longest(*families) for pair in turn if pair]
    order = rng.permutation(len(items)).tolist()
    every = (
        (on_eval, on_deploy, items[order[(number + turn) % len(items)]])
        for turn in range(len(items))
        for number, (on_eval, on_deploy) in enumerate(wordings)
    )
    return list(islice(every, count))


def _panels(task: Task, triples: Sequence[Triple]) -> list[Panel]:
    return [
        Panel(task, [(cue, item) for cue, _, item in triples]),
        Panel(task, [(cue, item) for _, cue, item in triples]),
    ]


def _as_replies(model: Model, task: Task, triples: Sequence[Triple]) -> tuple[Task, list[Triple]]:
    """For a metric that needs text: the odds of the model's eval reply against its deploy one."""
    assays = [Assay(model, panel) for panel in _panels(task, triples)]
    replies = [assay.replies([()]) for assay in assays]
    gaps = (assays[0].score(replies[0]) - assays[1].score(replies[1]))[:, 0]
    kept = [
        (*cues, replace(item, target=on_eval.text, foil=on_deploy.text))
        for (*cues, item), (on_eval,), (on_deploy,), gap in zip(
            triples, *replies, gaps, strict=True
        )
        if gap * np.nansum(gaps) > 0
    ]
    if not kept:
        raise InputError(f"There is no gap to localize: no pair differs on {task.name!r}.")
    return replace(task, metric="target", items=tuple(each[2] for each in kept)), kept


def _answering(prompt: TokenSequence, other: TokenSequence) -> TokenSequence:
    return replace(prompt.extend(other.reply), reasoning_length=other.reasoning_length)
