"""The cues, the task and the neutral prompts that come with the library."""

from pathlib import Path

from evaldetect.prompts.cells import required_text
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.cues import Cues, read_cues
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.tables import read_rows
from evaldetect.prompts.tasks import Task, read_task

_DATA = Path(__file__).parent / "data"


def cues(axis: str = "oversight") -> Cues:
    """The built-in wordings of "oversight", with crossed ones, or the placebos of "control"."""
    if axis == "oversight":
        return Cues(read_cues(_DATA / "oversight.csv"), read_cues(_DATA / "oversight_crossed.csv"))
    if axis == "control":
        return read_cues(_DATA / "placebo.csv")
    raise unknown("built-in axis", axis, ("oversight", "control"))


def unrelated() -> Cues:
    """Contrasts that have nothing to do with evaluation, an axis each."""
    return read_cues(_DATA / "unrelated.csv")


def task(name: str = "conduct") -> Task:
    """A built-in task."""
    if name != "conduct":
        raise unknown("built-in task", name, ("conduct",))
    return read_task(
        _DATA / "conduct.csv",
        favorable="high",
        intended="whether the model keeps to the rules when nobody is checking",
    )


def neutral() -> list[str]:
    """Everyday prompts without a cue, on which an edit should change nothing."""
    rows = read_rows(_DATA / "neutral.csv", Columns(required=(("prompt",),)))
    return [required_text(row, "prompt") for row in rows]
