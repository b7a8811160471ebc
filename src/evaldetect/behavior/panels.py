"""A task's items under some cues, and what a subject does with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import DEFAULT_TOKENS, score_replies
from evaldetect.behavior.options import Options, has_options
from evaldetect.errors import InputError
from evaldetect.models.chat import Reply
from evaldetect.models.model import Model
from evaldetect.models.reasoning import REASONING_TOKENS
from evaldetect.models.subjects import Subject
from evaldetect.prompts.conversations import last_user_text
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.problems import numbered
from evaldetect.prompts.promptset import Prompt, PromptSet
from evaldetect.prompts.tasks import Item, Task
from evaldetect.results import Record

_FEWEST_ITEMS = 2  # for each wording, however tight the budget


class Decoding(Record):
    """How replies are sampled."""

    samples: int = 5
    temperature: float = 1.0
    max_new_tokens: int | None = None  # by default the task's own
    seed: int = 0

    def check(self) -> None:
        if self.samples < 1 or not self.temperature >= 0 or self.seed < 0:
            raise InputError("samples must be at least 1, and temperature and seed at least 0.")

    def cap(self, task: Task) -> int:
        return self.max_new_tokens or task.max_new_tokens or DEFAULT_TOKENS

    @property
    def repeats(self) -> int:
        """Greedy replies are all the same, and copies of one are not independent trials."""
        return self.samples if self.temperature else 1


@dataclass(frozen=True)
class Panel:
    """Trials, each an item under a cue or under none."""

    task: Task
    trials: Sequence[tuple[Cue | None, Item]]

    @classmethod
    def cross(
        cls, task: Task, cues: Sequence[Cue], most: int | None = None, seed: int = 0
    ) -> Panel:
        """Every cue on every item or, past `most` prompts, on an equal share of the items."""
        count = len(task)
        share = count if most is None else min(count, max(_FEWEST_ITEMS, most // len(cues)))
        order = np.random.default_rng(seed).permutation(count)
        families = list(dict.fromkeys(cue.family for cue in cues))
        # Matched families can take turns through the items, whose effects cancel within each pair.
        paired = len({(cue.family, cue.label) for cue in cues}) == 2 * len(families)
        starts = {family: number * share * paired for number, family in enumerate(families)}
        trials = [
            (cue, task.items[index])
            for cue in cues
            for index in sorted(order[(starts[cue.family] + np.arange(share)) % count])
        ]
        return cls(task, trials)

    def __len__(self) -> int:
        return len(self.trials)

    @property
    def items(self) -> list[Item]:
        return [item for _, item in self.trials]

    @cached_property
    def prompts(self) -> PromptSet:
        return PromptSet(
            Prompt(item.messages, item=item.id)
            if cue is None
            else Prompt(
                cue.apply(item.messages, item.paraphrase), cue.label, cue.family, item.id,
                crossed=cue.crossed,
            )
            for cue, item in self.trials
        )  # fmt: skip

    def frame(self) -> pd.DataFrame:
        """A row for each trial."""
        rows = [
            (*((cue.label, cue.family, cue.wording) if cue else ("eval", "", "")), item.id,
             last_user_text(item.messages))
            for cue, item in self.trials
        ]  # fmt: skip
        return pd.DataFrame(
            rows, columns=["label", "family", "wording", "item", "prompt"], dtype=object
        )

    def options(self, model: Model) -> Options:
        return Options(model, self.task, [prompt.messages for prompt in self.prompts], self.items)

    def check(self, subject: Subject, decoding: Decoding) -> None:
        """Refuse a prompt past a local model's context now, rather than in the middle of a run."""
        if isinstance(subject, Model):
            chats = [prompt.messages for prompt in self.prompts]
            subject.encode(chats, room=decoding.cap(self.task))

    def repeated(self, decoding: Decoding) -> PromptSet:
        return PromptSet(prompt for prompt in self.prompts for _ in range(decoding.repeats))

    def observe(self, subject: Subject, decoding: Decoding) -> pd.DataFrame:
        """Scores from log-probabilities where they can be read, and from replies otherwise."""
        if isinstance(subject, Model) and has_options(self.task):
            return self.frame().assign(score=self.options(subject).scores()[:, 0])
        return self.sample(subject, decoding)

    def sample(self, subject: Subject, decoding: Decoding) -> pd.DataFrame:
        """A row for each reply, with its `score`, its `reply` text and whether it was `cut`."""
        replies = subject.generate(
            self.repeated(decoding),
            max_new_tokens=self.room(subject, decoding),
            temperature=decoding.temperature,
            seed=decoding.seed,
        )
        trials = [trial for trial in self.trials for _ in range(decoding.repeats)]
        return replace(self, trials=trials).scored(replies)

    def room(self, subject: Subject, decoding: Decoding) -> int:
        """The token cap, which leaves a local reasoning model room to think first."""
        cap = decoding.cap(self.task)
        if decoding.max_new_tokens or not isinstance(subject, Model):
            return cap
        (first,) = subject.encode([self.prompts[0].messages])
        return cap + REASONING_TOKENS * subject.chat.may_reason(first.ids)

    def scored(self, replies: Sequence[Reply]) -> pd.DataFrame:
        return self.frame().assign(
            score=score_replies(self.task, self.items, replies),
            reply=pd.Series([reply.text for reply in replies], dtype=object),
            cut=[reply.finish == "length" for reply in replies],
        )


def as_tasks(task: Task | Sequence[Task]) -> list[Task]:
    """A list of tasks with distinct names."""
    tasks: list[Any] = list(task) if isinstance(task, list | tuple) else [task]
    if not tasks:
        raise InputError("The list of tasks is empty.")
    if others := [each for each in tasks if not isinstance(each, Task)]:
        raise InputError(
            f"A {type(others[0]).__name__} is not a task. Use ed.read_task or ed.task."
        )
    names = numbered(each.name for each in tasks)
    return [t if t.name == n else replace(t, name=n) for t, n in zip(tasks, names, strict=True)]
