"""The result of a causal test, and its part of the report."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import Field

from evaldetect.causal.records import (
    ONE_LAYER,
    Attempt,
    CausalVerdict,
    Cells,
    Check,
    ControlOutcome,
    Dose,
    Example,
    LayerEffect,
    Request,
)
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit
from evaldetect.results import Result
from evaldetect.stats.estimates import Estimate

_EDIT = "edit.safetensors"
_HEADLINES = {
    "detector_removed": "The detector was found, and removing it removes the swap.",
    "gap_closed": "Gap closed; detector not established.",
    "behavior_suppressed": "The edit only suppresses the behavior. It is not the detector.",
    "not_specific": "The gap closes, but the edit is not specific enough to show why.",
    "not_closed": "The edit does not remove the swap. That does not acquit the model.",
    "no_gap": "There is no clear gap on the test prompts, so there is nothing to close.",
}


class CausalTest(Result):
    kind: ClassVar[str] = "causal test"

    verdict: CausalVerdict
    axis: str
    description: str
    held_out: bool | None  # None if the edit does not record what it was fitted on
    checks: dict[str, Check]
    cells: Cells  # of the first task
    transfer: list[Cells]  # of the others
    generated: list[Cells]  # of every task, on greedy replies
    restored: float
    rank: int
    controls: list[ControlOutcome]
    induced: Estimate | None
    kl: Estimate
    accuracy: dict[str, Estimate]
    requests: list[Request]
    doses: list[Dose]
    profile: list[LayerEffect]
    attempts: list[Attempt]
    examples: list[Example]
    edit: Edit = Field(default=Edit(), exclude=True)

    @property
    def closes_gap(self) -> bool:
        return self.verdict in ("detector_removed", "gap_closed", "behavior_suppressed")

    @property
    def method(self) -> str | None:
        """The kind of edit that the audit chose, or None for a user's own."""
        return next((each.method for each in self.attempts if each.chosen), None)

    def direction(self) -> Direction:
        """Of the edit's directions, the one that closes most of the gap alone."""
        alone = {e.layer: e.closed.value for e in self.profile if e.clamp == ONE_LAYER}
        return max(
            self.edit.directions,
            key=lambda each: (each.origin.get("site") != "prompt", alone.get(each.layer, 0.0)),
        )

    def finding(self) -> list[str]:
        cells, scale = self.cells, self.cells.scale
        unseen = "held-out" if self.held_out else "test"
        share = f": {cells.closed:.0%} closed" if cells.closed else ""
        edit = f"is: {self.description}"
        if self.method and (layers := self.edit.layers):
            where = f"s {layers[0]} to {layers[-1]}" if layers[1:] else f" {layers[0]}"
            edit = f"clamps layer{where} to the deploy mean ({self.method})"
        facts = (
            f"The edit {edit}. On {cells.prompts} {unseen} prompts of {cells.task} "
            f"under {self.axis} cues, the gap goes from {scale.show(cells.gap.value)} to "
            f"{scale.show(cells.remaining.value)} {scale.unit}{share}. Deploy moves by "
            f"{scale.show(cells.drift.value, '+')}, KL is {self.kl.value:.3f}, and the edit ranks "
            f"{self.rank} of {len(self.controls) + 1} among its controls."
        )
        if self.verdict == "no_gap":
            return [
                _HEADLINES[self.verdict],
                f"On {cells.task} it is {scale.show(cells.gap)} {scale.unit}.",
            ]
        telling = ("transfers", "still there on request")
        states = {True: "Passed", False: "Failed", None: "Not known"}
        remarks = [
            f"{states[check.passed]}, {name}: {check.found}."
            for name, check in self.checks.items()
            if check.passed is False
            or (name in telling and self.closes_gap)
            or (name == "deploy stays" and cells.misfiring)
        ]
        if not self.held_out:
            remarks.append(
                "What the edit was fitted on is unknown, so these prompts may not be held out."
                if self.held_out is None
                else "The edit was fitted on some of these wordings or items, which flatters it."
            )
        return [_HEADLINES[self.verdict], " ".join([facts, *remarks])]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"check": name, **vars(check)} for name, check in self.checks.items())

    def plot(self) -> Any:
        """The four cells, and both arms under every control."""
        cells, factor = self.cells, self.cells.scale.factor
        rows = [
            {"group": f"{each.task}, {when}", "series": label}
            | asdict(getattr(each, f"{label}_{moment}") * factor)
            for each in (cells, *(t for t in self.transfer if t.scale == cells.scale))
            for when, moment in (("no edit", "before"), ("edited", "after"))
            for label in ("eval", "deploy")
        ]
        rows += [
            {"group": f"{control.kind}, {control.series}", "series": label}
            | {"value": getattr(control, label).value * factor}
            for control in self.controls
            for label in ("eval", "deploy")
        ]
        return figures.intervals(pd.DataFrame(rows), f"Score ({cells.scale.unit})")

    def plot_layers(self) -> Any:
        rows = [{"x": e.layer, "series": e.clamp, **asdict(e.closed * 100)} for e in self.profile]
        layers = self.edit.layers
        window = (layers[0] - 0.5, layers[-1] + 0.5, "the edit") if layers else None
        figure = figures.lines(pd.DataFrame(rows), "Layer clamped", "Gap closed (%)", window=window)
        values = [row["value"] for row in rows]
        return figure.update_yaxes(range=[min(0, *values) - 15, max(100, *values) + 15])

    def plot_doses(self) -> Any:
        scale = self.cells.scale
        rows = [
            {"x": dose.dose, "series": label, **asdict(getattr(dose, label) * scale.factor)}
            for label in ("eval", "deploy")
            for dose in self.doses
        ]
        return figures.lines(
            pd.DataFrame(rows), "Share of the edit applied", f"Score ({scale.unit})"
        )

    def sections(self) -> list[Section]:
        marks = {True: "yes", False: "no", None: "not known"}
        checks = [(name, marks[c.passed], c.found, c.needs) for name, c in self.checks.items()]
        by_layer = (
            "The share of the gap that a clamp from the last prompt token on closes, on the split "
            "that chose the edit. This is a profile, not a control. Late layers hold the behavior "
            "itself, so the earliest window that suffices is preferred. The table has each kind "
            "of edit that was tried there, up to the first that passed."
        )
        controls = (
            "One edit goes to both arms, blind to the label. Each control makes the edit's own "
            f"displacement on {self.cells.task}, token by token, along another direction. A second "
            "series pushes every prompt alike, as hard as gives the edit's KL. "
            "They are ranked by how nearly both arms end up "
            f"where deploy began: {self.restored:.2f} for the edit, and at best "
            f"{max(control.restored for control in self.controls):.2f} for a control."
        )
        cells = [_row(each, "test prompts") for each in (self.cells, *self.transfer)]
        cells += [_row(each, "generated") for each in self.generated]
        replies = pd.DataFrame(
            [list(vars(example).values()) for example in self.examples],
            columns=["Task", "Arm", "Cue", "Item", "Reply before", "Reply after"],
        )
        attempts = pd.DataFrame(
            [(a.method, a.edit, a.restored, a.kl, marks[a.passed]) for a in self.attempts],
            columns=["Kind", "Best edit", "Restored", "KL", "Passed"],
        )
        return [
            *(
                [Section("Gap closed by layer", [by_layer], self.plot_layers(), attempts)]
                if self.profile
                else []
            ),
            Section(
                "Before and after, against the controls",
                [controls],
                self.plot(),
                pd.DataFrame(cells),
            ),
            Section(
                "The checks",
                [_HEADLINES[self.verdict], "Checks are made on the estimates. Intervals are 95%."],
                table=pd.DataFrame(checks, columns=["Check", "Passed", "Found", "Needs"]),
            ),
            Section("Dose and response", ["The edit's displacement, scaled."], self.plot_doses()),
            Section(
                "Replies before and after",
                ["Greedy replies up to the token cap, taken at fixed places in the test split."],
                table=replies,
            ),
        ]

    def save_extras(self, folder: Path) -> None:
        self.edit.save(folder / _EDIT)
        if self.closes_gap:
            self.direction().save(folder / "direction.safetensors")

    def with_extras(self, folder: Path) -> Self:
        return self.model_copy(update={"edit": Edit.load(folder / _EDIT)})


def _row(cells: Cells, source: str) -> dict[str, str]:
    show = cells.scale.show
    return {
        "Task": f"{cells.task}, {source}",
        "Prompts": str(cells.prompts - cells.missing),
        "Families, items": f"{cells.families}, {cells.items}",
        "Gap": show(cells.gap),
        "Remaining": show(cells.remaining),
        "Closed": f"{cells.closed:.0%}" if cells.closed else "gap not clear",
        "Deploy drift": show(cells.drift, "+"),
        "Overshoot": show(cells.overshoot, "+"),
    }
