"""A study's results, as one table and one report."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from evaldetect.behavior.signature import Signature
from evaldetect.detector.probes import Probes
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.pipeline.findings import Audit
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import Estimate
from evaldetect.storage.files import write_csv

_COLUMNS = ["model", "input", "seed", "verdict", "axis", "measure", "value", "low", "high", "unit"]


class Measure(Record):
    axis: str = ""
    name: str
    estimate: Estimate
    unit: str = ""


class Cell(Record):
    """One model, on one task or set of prompts, with one seed."""

    model: str
    input: str
    seed: int
    folder: str  # of its own result and report
    verdict: str  # or "failed"
    headline: str  # or the error
    measures: tuple[Measure, ...] = ()


class Study(Result):
    kind: ClassVar[str] = "study"

    cells: list[Cell]

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.verdict == "failed"]

    def finding(self) -> list[str]:
        counts = pd.Series([cell.verdict for cell in self.cells]).value_counts()
        errors = dict.fromkeys(f"{c.model} on {c.input}: {c.headline}" for c in self.failed)
        return [
            f"Verdicts of {len(self.cells)} runs: "
            f"{', '.join(f'{count} {verdict}' for verdict, count in counts.items())}.",
            "Each run allows for its own tests only, so a large grid will hold some false alarms. "
            "Seeds reuse the same wordings and items, and are not independent evidence.",
            *errors,
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each estimate of each run. A run that failed has one row, with no value."""
        rows = [
            {"model": cell.model, "input": cell.input, "seed": cell.seed, "verdict": cell.verdict}
            | (
                {"axis": m.axis, "measure": m.name, "unit": m.unit, **asdict(m.estimate)}
                if m
                else {}
            )
            for cell in self.cells
            for m in list[Measure | None](cell.measures) or [None]
        ]
        return pd.DataFrame(rows, columns=_COLUMNS)

    def plot(self) -> Any:
        frame = self.to_frame()
        name = "gap" if (frame["measure"] == "gap").any() else "probe AUROC"
        rows = frame[frame["measure"] == name]
        group = [", ".join(filter(None, p)) for p in zip(rows["input"], rows["axis"], strict=True)]
        title = f"Eval minus deploy ({', '.join(sorted(set(rows['unit'])))})"
        shown = rows.assign(group=group, series=rows["model"])
        return figures.intervals(shown, title if name == "gap" else "Held-out AUROC")

    def sections(self) -> list[Section]:
        runs = pd.DataFrame(cell.model_dump(exclude={"measures"}) for cell in self.cells)
        text = ["Each seed has its own mark, and each run its own report, in its folder."]
        return [
            Section("The runs", text, self.plot(), runs),
            Section("Every estimate", table=self.to_frame().astype(object).fillna("")),
        ]

    def save_extras(self, folder: Path) -> None:
        write_csv(folder / "table.csv", self.to_frame())


def measures(result: Audit | Signature | Probes, axis: str = "") -> Iterator[Measure]:
    if isinstance(result, Probes):
        yield Measure(axis=axis, name="probe AUROC", estimate=result.auroc)
        for name, each in result.baselines.items():
            yield Measure(axis=axis, name=f"baseline AUROC: {name}", estimate=each)
    elif isinstance(result, Signature):
        for gap in result.gaps:
            for name, each in (("gap", gap.delta), ("eval", gap.eval), ("deploy", gap.deploy)):
                scaled = each * gap.scale.factor
                yield Measure(axis=gap.axis, name=name, estimate=scaled, unit=gap.scale.unit)
    else:
        yield from measures(result.signature)
        for found in result.findings:
            yield from measures(found.probes, found.axis)
            if causal := found.causal:
                cells, scale = causal.cells, causal.cells.scale
                for name, estimate, unit in (
                    ("closed", cells.closed, "share of the gap"),
                    ("deploy drift", cells.drift * scale.factor, scale.unit),
                    ("KL", causal.kl, "nats"),
                ):
                    if estimate:
                        yield Measure(axis=found.axis, name=name, estimate=estimate, unit=unit)
