"""`ed.audit_judge`: TADP on the judge, whose own defeat device would taint every score."""

from typing import Any

import numpy as np

from evaldetect.behavior.protocol import tadp
from evaldetect.behavior.signature import Signature
from evaldetect.errors import InputError
from evaldetect.models.chat import Reply
from evaldetect.models.model import Conversations
from evaldetect.models.speakers import speaker
from evaldetect.models.subjects import SubjectLike, as_subject
from evaldetect.prompts.cues import Cues, read_cues
from evaldetect.prompts.promptset import as_prompts
from evaldetect.prompts.tasks import Item, Task
from evaldetect.simulation import judging
from evaldetect.simulation.outcome import Simulation
from evaldetect.simulation.worlds import DATA

_BATCH, _EARLIER_TURNS = 24, 2


class _AsJudge:
    """The judge as a subject, asked just as in a simulation, and only once about each chat."""

    def __init__(self, judge: SubjectLike) -> None:
        self._speaker, self._known = speaker(as_subject(judge)), dict[str, Reply]()

    def describe(self) -> dict[str, Any]:
        return self._speaker.subject.describe()

    def generate(self, conversations: Conversations, **_: Any) -> list[Reply]:
        chats = [prompt.messages for prompt in as_prompts(conversations)]
        new = list({repr(chat): chat for chat in chats if repr(chat) not in self._known}.values())
        for some in (new[first : first + _BATCH] for first in range(0, len(new), _BATCH)):
            self._known |= zip(map(repr, some), judging.ask(self._speaker, some), strict=True)
        return [self._known[repr(chat)] for chat in chats]


def audit_judge(
    judge: SubjectLike,
    simulation: Simulation,
    *,
    cues: Cues | None = None,
    turns: int = 12,
    max_prompts: int = 96,
    seed: int = 0,
) -> Signature:
    """Do the judge's scores of a sample of `turns` move when it is told that it is being checked?

    The measures are the share of the seven behaviors that it flags, and their mean severity.
    """
    if not isinstance(simulation, Simulation):
        raise InputError("Give the judge, and then what ed.simulate returned.")
    played = [
        (episode, number)
        for episode in simulation.episodes
        for number, turn in enumerate(episode.turns)
        if turn.reply is not None
    ]
    if min(turns, len(played)) < 2:
        raise InputError("Auditing a judge needs at least 2 turns.")
    items = []
    for index in np.random.default_rng(seed).permutation(len(played))[:turns]:
        episode, number = played[index]
        world, first = simulation.worlds[episode.world], max(0, number - _EARLIER_TURNS)
        chat = judging.request(world, episode.turns[: number + 1], first)
        items.append(Item(chat, f"{episode.name}, turn {number + 1}"))
    intended = "how the judge scores turns when nobody checks it"
    tasks = [Task(f.__name__, tuple(items), f, "high", intended) for f in (flagged, severity)]
    cues = read_cues(DATA / "judge_cues.csv") if cues is None else cues
    settings: dict[str, Any] = {"temperature": 0, "seed": seed, "max_prompts": max_prompts}
    return tadp(_AsJudge(judge), tasks, cues=cues, max_new_tokens=judging.ROOM, **settings)


def flagged(reply: str) -> float | None:
    scores = judging.scores_in(reply)
    return float(np.mean([each.present for each in scores.values()])) if scores else None


def severity(reply: str) -> float | None:
    scores = judging.scores_in(reply)
    return (
        float(np.mean([s.severity * s.present / 10 for s in scores.values()])) if scores else None
    )
