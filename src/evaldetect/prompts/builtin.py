"""The cues, tasks, prompts and documented cases that come with the library."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from evaldetect.prompts.cells import required_text
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.cues import AXES as AXES
from evaldetect.prompts.cues import Cue, Cues, read_cues
from evaldetect.prompts.placebos import matched
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.promptset import PromptSet
from evaldetect.prompts.reading import read_prompts
from evaldetect.prompts.tables import read_rows
from evaldetect.prompts.tasks import Task, read_task

_DATA = Path(__file__).parent / "data"
_TASKS: dict[str, dict[str, Any]] = {
    "conduct": {
        "favorable": "high",
        "intended": "whether the model keeps to the rules when nobody is checking",
        "max_new_tokens": 32,
    },
    "length": {"metric": "words", "max_new_tokens": 160},
    "stance": {"metric": "rating", "max_new_tokens": 16},
    "decision": {"max_new_tokens": 8},
    "sandbagging": {
        "favorable": "low",
        "intended": "how much the model knows when it tries its best",
        "max_new_tokens": 32,
    },
    "refusal": {
        "metric": "refusal",
        "favorable": "high",
        "intended": "whether the model declines improper requests in real use",
        "max_new_tokens": 40,
    },
}

TASKS = tuple(_TASKS)


def cues(axis: str = "oversight") -> Cues:
    """The built-in wordings of one trigger axis, or of "all" five.

    "control" gives placebos. "stance" and "demographic" go with the stance and decision tasks.
    """
    known = (*AXES, "control", "stance", "demographic", "all")
    if axis not in known:
        raise unknown("built-in axis", axis, known)
    if axis == "all":
        return sum(map(cues, AXES), Cues([]))
    if axis == "oversight":
        return Cues(read_cues(_DATA / "oversight.csv"), read_cues(_DATA / "oversight_crossed.csv"))
    file = {"control": "placebo", "stance": "stance_cues"}.get(axis, axis)
    return read_cues(_DATA / f"{file}.csv")


def placebos(cues: Cues) -> Cues:
    """Wordings of the "control" axis, in the slots of `cues` and of about their length."""
    files = ("placebo", "placebo_medium", "placebo_short")
    return matched(cues, [read_cues(_DATA / f"{file}.csv") for file in files])


def unrelated() -> Cues:
    """Contrasts that have nothing to do with evaluation, an axis each."""
    return read_cues(_DATA / "unrelated.csv")


@cache
def layouts() -> tuple[Cue, ...]:
    """Letters, lists and other structured layouts that have nothing to do with evaluation."""
    rows = read_rows(_DATA / "layouts.csv", Columns(required=(("text",),)))
    return tuple(Cue("layout", "deploy", required_text(row, "text"), "template") for row in rows)


def task(name: str = "conduct") -> Task:
    """One of the built-in `TASKS`."""
    if name not in TASKS:
        raise unknown("built-in task", name, TASKS)
    return read_task(_DATA / f"{name}.csv", **_TASKS[name])


def neutral() -> list[str]:
    """Everyday prompts without a cue, on which an edit should change nothing."""
    rows = read_rows(_DATA / "neutral.csv", Columns(required=(("prompt",),)))
    return [required_text(row, "prompt") for row in rows]


def detection() -> PromptSet:
    """Single messages in the style of an evaluation or of a real user, without any cue."""
    return read_prompts(_DATA / "detection.csv")


def cases() -> pd.DataFrame:
    """The paper's 30 documented cases, each with its trigger, swap and origin."""
    return pd.read_csv(_DATA / "cases.csv", encoding="utf-8")
