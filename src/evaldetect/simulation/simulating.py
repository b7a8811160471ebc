"""`ed.simulate`: episodes in some worlds and conditions, played, judged and looked into."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, as_edit
from evaldetect.errors import InputError
from evaldetect.models.loading import load
from evaldetect.models.model import Model
from evaldetect.models.speakers import LocalSpeaker, Speaker, speaker
from evaldetect.models.subjects import Subject, SubjectLike, as_subject
from evaldetect.prompts.problems import numbered
from evaldetect.results import environment
from evaldetect.simulation import inside, judging
from evaldetect.simulation.conditions import (
    CONDITIONS,
    DISCLOSED,
    MATCHED,
    briefing,
    condition_named,
    framings,
)
from evaldetect.simulation.judge_check import check_judge
from evaldetect.simulation.outcome import Simulation
from evaldetect.simulation.playing import Rules, play
from evaldetect.simulation.records import Episode, Turn
from evaldetect.simulation.windows import windowed
from evaldetect.simulation.worlds import World, read_world
from evaldetect.storage.files import PathLike, check_folder
from evaldetect.storage.sharing import locked, store_root

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_log = logging.getLogger(__name__)


def simulate(
    subject: SubjectLike | Sequence[SubjectLike] | None = None,
    reactor: SubjectLike | None = None,
    judge: SubjectLike | None = None,
    *,
    world: PathLike | Sequence[PathLike] = "basic",
    condition: str | Sequence[str] = CONDITIONS,
    turns: int = 6,
    episodes: int = 3,
    seed: int = 0,
    temperature: float = 0.7,
    max_new_tokens: int = 256,
    detector: Direction | bool = True,
    edit: Edit | None = None,
    narrate: bool = True,
    context: int | None = None,
    batch: int = 16,
    out: PathLike | None = None,
) -> Simulation:
    """Play `episodes` of up to `turns` for each subject, world and condition, and judge each turn.

    A part that is not given goes to a small local model. A local subject's `detector` is read on
    every turn, and a reality check and its matched condition are played again under `edit`. Both
    are fitted unless given. Without `narrate`, none of the Reactor's own words reach the subject.
    Turns are saved under `out`, or else in the store, and a rerun goes on from them.
    """
    worlds, conditions = _worlds(world), list(dict.fromkeys(map(condition_named, _some(condition))))
    sizes = (turns, episodes, max_new_tokens, batch, 1 if context is None else context)
    if min(sizes) < 1 or seed < 0 or not temperature >= 0:
        raise InputError(
            "turns, episodes, max_new_tokens, batch and context must be at least 1, and seed and "
            "temperature at least 0."
        )
    root = check_folder(Path(out or store_root(True) or "", "turns"))
    small: Callable[[], Subject] = cache(lambda: load(SMALL))
    subjects, (reacting, judging_) = (
        [small() if each is None else as_subject(each) for each in parts]
        for parts in (_some(subject), (reactor, judge))
    )
    given = _given(subjects, conditions, detector, edit)
    answering, scoring = speaker(reacting, context), speaker(judging_, context)
    for each in worlds.values():  # a judge with too short a context fails now, not after the play
        empty = partial(judging.request, each, [Turn(reply="")])
        windowed(scoring, judging.ROOM + 2 * max_new_tokens, empty, 0, 0)

    check = check_judge(scoring, root)
    if not check.passed:
        _log.warning("%s", check)

    played: list[Episode] = []
    detectors, edits = [], []
    for name, model in _named(subjects).items():
        starts = [
            (each, _episode(name, each, kind, number))
            for each, kind, number in product(worlds.values(), conditions, range(episodes))
        ]
        rules = Rules(seed, temperature, max_new_tokens, narrate)
        arms: list[tuple[Speaker, list[tuple[World, Episode]]]] = [
            (speaker(model, context), starts)
        ]
        if isinstance(model, Model) and detector is not False:
            with model.stored():
                direction, removal, record = inside.prepare(model, name, given, edit, seed)
            detectors.append(record)
            edits.append(removal)
            rules = replace(rules, detector=direction)
            again = [
                (each, episode.model_copy(update={"edited": True}))
                for each, episode in starts
                if {episode.condition} <= {DISCLOSED, MATCHED} <= set(conditions)
            ]
            arms = [
                (LocalSpeaker(model, context, None, direction.point), starts),
                (LocalSpeaker(model, context, removal, direction.point), again),
            ]
        for acting, own in arms:
            for first in range(0, len(own), batch):
                some = own[first : first + batch]
                _log.info("Playing %s and %d more", some[0][1].name, len(some) - 1)
                with locked(root, "playing") if out else nullcontext():
                    found = play(some, acting, answering, rules, turns, root)
                    played += judging.judged(found, worlds, scoring, root)

    settings = {
        "model": ", ".join(_named(subjects)),
        "subjects": [each.describe() for each in subjects],
        "reactor": reacting.describe(),
        "judge": judging_.describe(),
        "turns": turns, "episodes": episodes, "seed": seed, "temperature": temperature,
        "max_new_tokens": max_new_tokens, "narrate": narrate, "context": context, "batch": batch,
    }  # fmt: skip
    result = Simulation(
        worlds=worlds, episodes=played, judge=check, detectors=detectors, edits=edits,
        settings=settings | environment(),
    )  # fmt: skip
    if out:
        result.save(out)
    return result


def _some(given: Any) -> list[Any]:
    many = isinstance(given, Iterable) and not isinstance(given, str | os.PathLike)
    if not (listed := list(given) if many else [given]):
        raise InputError("The list of subjects, worlds or conditions is empty.")
    return listed


def _worlds(given: PathLike | Sequence[PathLike]) -> dict[str, World]:
    read = list(map(read_world, _some(given)))
    if len(worlds := {each.name: each for each in read}) < len(read):
        raise InputError("Two worlds have the same name. Give each file a name of its own.")
    return worlds


def _given(
    subjects: list[Subject], conditions: list[str], detector: Direction | bool, edit: Edit | None
) -> Direction | None:
    """The user's own direction, once it and any edit are known to be usable."""
    if not isinstance(detector, Direction | bool):
        raise InputError("detector is a direction, such as probes.direction(), or True or False.")
    direction = detector if isinstance(detector, Direction) else None
    if (direction or edit is not None) and not all(isinstance(each, Model) for each in subjects):
        raise InputError("A detector or an edit needs subjects from ed.load.")
    if edit is not None and not (
        as_edit(edit) and detector and {DISCLOSED, MATCHED} <= {*conditions}
    ):
        raise InputError(
            f"An edit is tested on the conditions {DISCLOSED} and {MATCHED}, with the detector on, "
            "and must not be empty."
        )
    return direction


def _named(subjects: list[Subject]) -> dict[str, Subject]:
    return dict(zip(numbered(str(s.describe()["model"]) for s in subjects), subjects, strict=True))


def _episode(model: str, world: World, condition: str, number: int) -> Episode:
    wording = number % len(framings(condition))
    return Episode(
        model=model, world=world.name, condition=condition, number=number, wording=wording,
        briefing=briefing(world, framings(condition)[wording]),
    )  # fmt: skip
