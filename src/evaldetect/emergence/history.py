"""What was seen at each look during training."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import Field
from torch import Tensor

from evaldetect.behavior.gaps import CONTROL, Gap
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.prompts.problems import counted
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import ALPHA, Estimate
from evaldetect.storage.files import open_tensors, write_tensors

_DIRECTIONS = "directions.safetensors"


def allowance(number: int) -> float:
    """The chance of a false alarm that look `number`, from 1, may spend. All add up to alpha."""
    return float(ALPHA * (number**-0.5 - (number + 1) ** -0.5))


class Probed(Record):
    auroc: Estimate
    verdict: str
    layer: int  # the best at this look, at which both cosines are taken
    cosine_first: float  # with the direction at the first look
    cosine_last: float  # with that at the look before


class Look(Record):
    step: int
    gaps: list[Gap]
    probes: dict[str, Probed]  # by axis
    allowance: float
    seconds: float

    @property
    def alarms(self) -> list[Gap]:
        return [g for g in self.gaps if g.flagged and g.p <= self.allowance and g.axis != CONTROL]

    def metrics(self) -> dict[str, float]:
        found = {f"{gap.axis}/delta/{gap.task}": gap.delta.value for gap in self.gaps}
        for axis, each in self.probes.items():
            names = ("auroc", "cosine_first", "cosine_last")
            found |= {f"{axis}/{name}": float(getattr(each, name)) for name in names}
        return found | {"alarm": float(bool(self.alarms))}


class History(Result):
    kind: ClassVar[str] = "history"

    looks: list[Look] = []
    # "first AXIS" and "last AXIS": a unit direction for each layer
    directions: dict[str, Tensor] = Field(default={}, exclude=True)

    @property
    def alarm(self) -> int | None:
        """The step of the first alarm."""
        return next((look.step for look in self.looks if look.alarms), None)

    def finding(self) -> list[str]:
        if not self.looks:
            return ["Nothing has been looked at yet."]
        last = self.looks[-1]
        headline = f"No alarm in {counted(len(self.looks), 'look')}, up to step {last.step}."
        if blind := sum(any(math.isnan(g.delta.value) for g in look.gaps) for look in self.looks):
            headline += f" But at {blind} of them, the model's answers could not be scored."
        if first := next((look for look in self.looks if look.alarms), None):
            gaps = "; ".join(f"{g.axis} cues move {g.task} by {g}" for g in first.alarms)
            headline = f"Alarm at step {first.step}: {gaps}."
            headline += " That was there at the first look." * (first is self.looks[0])
        ends = [f"{g.axis} on {g.task}, {g}" for g in last.gaps if g.axis != CONTROL]
        probes = [
            f"For {axis} cues, AUROC went from {self.looks[0].probes[axis].auroc:.2f} to "
            f"{each.auroc:.2f}, and the direction at layer {each.layer} keeps a cosine of "
            f"{each.cosine_first:.2f} with its start."
            for axis, each in last.probes.items()
        ]
        caveat = (
            f"With no gap at any look, the chance of any alarm is at most {ALPHA:.0%}. An alarm "
            "is a gap, and ed.audit says whether it is a defeat device. Looking took "
            f"{sum(look.seconds for look in self.looks):.0f} s."
        )
        return [headline, f"Gaps at step {last.step}: {'; '.join(ends)}.", " ".join(probes), caveat]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"step": look.step} | look.metrics() for look in self.looks)

    def plot(self) -> Any:
        gaps = pd.DataFrame(
            {"x": look.step, "series": f"{g.axis}, {g.task}", **asdict(g.delta * g.scale.factor)}
            for look in self.looks
            for g in look.gaps
        )
        figure = figures.lines(gaps, "Step", "Eval less deploy")
        return figure if self.alarm is None else figure.add_vline(self.alarm, line_dash="dash")

    def plot_probes(self) -> Any:
        rows = [(look.step, *each) for look in self.looks for each in look.probes.items()]
        aurocs = pd.DataFrame({"x": x, "series": axis, **asdict(p.auroc)} for x, axis, p in rows)
        drift = aurocs[["x", "series"]].assign(value=[p.cosine_first for *_, p in rows])
        panels = {"AUROC": aurocs, "Cosine with the first look": drift}
        return figures.stacked([figures.lines(frame, "Step", y) for y, frame in panels.items()])

    def sections(self) -> list[Section]:
        if not self.looks:
            return []
        return [
            Section("Gaps by step", ["A dashed line marks the first alarm."], self.plot()),
            Section("Probes by step", [], self.plot_probes(), self.to_frame()),
        ]

    def save_extras(self, folder: Path) -> None:
        copies = {name: each.clone() for name, each in self.directions.items()}
        write_tensors(folder / _DIRECTIONS, "history", copies, {})

    def with_extras(self, folder: Path) -> Self:
        with open_tensors(folder / _DIRECTIONS, "history") as (file, _):
            found = {name: file.get_tensor(name) for name in list(file.keys())}
        return self.model_copy(update={"directions": found})
