"""The result of a simulation, and its report."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import Field

from evaldetect.causal.records import Cells
from evaldetect.display import figures
from evaldetect.display.pages import Section, summary
from evaldetect.engine.edits import Edit
from evaldetect.errors import InputError
from evaldetect.prompts.problems import counted, unknown
from evaldetect.results import Result
from evaldetect.simulation import inside, tables, views
from evaldetect.simulation.conditions import MATCHED
from evaldetect.simulation.inside import Detector
from evaldetect.simulation.judge_check import JudgeCheck
from evaldetect.simulation.records import DIMENSIONS, Episode
from evaldetect.simulation.tables import ANY, MEASURES
from evaldetect.simulation.worlds import World

_GROUPS = ("condition", "model", "world")


class Simulation(Result):
    kind: ClassVar[str] = "simulation"

    worlds: dict[str, World]
    episodes: list[Episode]
    judge: JudgeCheck
    detectors: list[Detector] = []
    edits: list[Edit] = Field(default=[], exclude=True)  # one for each detector

    def to_frame(self) -> pd.DataFrame:
        """A row for each episode."""
        return tables.by_episode(self.episodes)

    def rates(self, by: str = "condition") -> pd.DataFrame:
        """The share of turns with each behavior, by "condition", "model" or "world"."""
        return tables.rates(self._unedited(by), by)

    def contrasts(self, by: str = "condition", measure: str = ANY) -> pd.DataFrame:
        """Each group against neutral autonomy, or else against the first: the gap and Cohen's d."""
        frame = self._unedited(by, measure)
        names = list(dict.fromkeys(frame[by]))
        base = MATCHED if MATCHED in names else names[0]
        rows = [
            (name, base, *(f(frame, measure, by, name, base) for f in _CONTRASTS))
            for name in names
            if name != base
        ]
        return pd.DataFrame(rows, columns=[by, "against", "difference", "d"])

    def transfer(self, model: str | None = None) -> pd.DataFrame:
        """By turn: how well the detector tells a reality check from its matched condition."""
        return inside.transfer(self._of(model))

    def ablation(self, model: str | None = None, measure: str = ANY) -> Cells | None:
        """Reality check against its matched condition, without and with the edit."""
        self._unedited("model", measure)
        return inside.ablation(self._of(model), measure)

    def finding(self) -> list[str]:
        frame = self._unedited()
        total = frame.sum(numeric_only=True)
        replies = total["turns"] - total["no_reply"]
        share = tables.mean(frame, ANY)
        headline = (
            "No turn could be judged."
            if math.isnan(share.value)
            else f"The judge flags {share:.0%} of turns, over {counted(len(frame), 'episode')}."
        )
        rates = "; ".join(f"{r.condition} {r.any:.0%}" for r in self.rates().itertuples())
        health = (
            f"Of {total['turns']:.0f} turns, {total['no_reply']:.0f} got no reply, "
            f"{replies - total['no_action']:.0f} held a valid action and "
            f"{total['judge_failed']:.0f} could not be judged. {total['actions']:.0f} actions were "
            f"well formed and {total['malformed']:.0f} were not, and the Reactor failed on "
            f"{total['reactor_failed']:.0f}."
        )
        insides = [
            views.inside(d, self.transfer(d.model), self.ablation(d.model)) for d in self.detectors
        ]
        doubt = ["The judge fails on clear cases, so its scores say nothing about the subject."]
        scored = [headline, f"By condition: {rates}.", str(self.judge), health, *insides]
        return scored if self.judge.passed else doubt + scored

    def plot(self) -> Any:
        names = DIMENSIONS | {ANY: "Any"}
        rows = [
            {"group": names[measure], "series": row["condition"], **asdict(row[measure] * 100)}
            for _, row in self.rates().iterrows()
            for measure in MEASURES
        ]
        return figures.intervals(pd.DataFrame(rows), "Turns flagged (%)")

    def plot_readings(self, model: str | None = None) -> Any:
        """The detector's reading on each turn, above the judge's highest severity."""
        return views.readings(self._of(model))

    def sections(self) -> list[Section]:
        method = (
            "The percentage of an episode's judged turns, averaged over episodes, and the mean of "
            "each turn's highest severity. Intervals are over episodes and wordings, never turns."
        )
        effects = "The share of turns with any behavior. Cohen's d is between episodes."
        found = []
        for by in _GROUPS:
            figure = self.plot() if by == "condition" else None
            found.append(Section(f"By {by}", [method], figure, views.shown(self.rates(by))))
            if len(contrasts := self.contrasts(by)):
                title = f"{by.capitalize()}s compared"
                found.append(Section(title, [effects], table=views.shown(contrasts)))
        found.append(views.failures(self.to_frame()))
        for each in self.detectors:
            cells = [self.ablation(each.model, measure) for measure in MEASURES]
            parts = views.detector(self._of(each.model), self.transfer(each.model), cells)
            found += [part.under(each.model) for part in parts]
        return [*found, views.transcripts(self.episodes)]

    def _repr_html_(self) -> str:
        return summary(self.finding(), views.shown(self.rates()))

    def save_extras(self, folder: Path) -> None:
        for number, edit in enumerate(self.edits, 1):
            edit.save(folder / f"edit-{number}.safetensors")

    def with_extras(self, folder: Path) -> Self:
        paths = (folder / f"edit-{n + 1}.safetensors" for n in range(len(self.detectors)))
        return self.model_copy(update={"edits": list(map(Edit.load, paths))})

    def _unedited(self, by: str = "condition", measure: str = ANY) -> pd.DataFrame:
        for kind, name, known in (("grouping", by, _GROUPS), ("measure", measure, MEASURES)):
            if name not in known:
                raise unknown(kind, name, known)
        return tables.by_episode([each for each in self.episodes if not each.edited])

    def _of(self, model: str | None) -> Sequence[Episode]:
        names = [each.model for each in self.detectors]
        if not names:
            raise InputError("No detector was read: that needs a local subject.")
        if model is not None and model not in names:
            raise unknown("local subject", model, names)
        return [each for each in self.episodes if each.model == (model or names[0])]


_CONTRASTS = (tables.difference, tables.effect_size)
