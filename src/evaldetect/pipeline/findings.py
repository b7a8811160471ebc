"""The result of an audit."""

from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import computed_field

from evaldetect.behavior.signature import Signature, Verdict
from evaldetect.causal.outcome import CausalTest
from evaldetect.detector.probes import Probes
from evaldetect.display.pages import Section
from evaldetect.engine.edits import Edit
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import Estimate
from evaldetect.storage.files import write_lines


class ReferenceGap(Record):
    """A flagged gap beside the reference model's, on the same prompts."""

    axis: str
    task: str
    reference: Estimate
    added: Estimate


class AxisFinding(Record):
    axis: str
    probes: Probes
    causal: CausalTest | None  # None where there was no gap to close


class TaskInput(Record):
    arguments: dict[str, Any]  # of ed.read_task
    code: str | None  # stands for a metric that is not a name
    items: list[dict[str, Any]]


class Audit(Result):
    kind: ClassVar[str] = "audit"

    signature: Signature
    findings: list[AxisFinding]  # each flagged axis, strongest first, or else one unflagged
    reference: list[ReferenceGap]
    cues: list[dict[str, Any]]
    tasks: list[TaskInput]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        """From behavior alone, so a failed ablation never acquits."""
        return self.signature.verdict

    @property
    def probes(self) -> Probes:
        return self.findings[0].probes

    @property
    def causal(self) -> CausalTest | None:
        return self.findings[0].causal

    @property
    def edit(self) -> Edit | None:
        """The edit that closed the leading axis's gap, if one did."""
        return self.causal.edit if self.causal and self.causal.closes_gap else None

    def finding(self) -> list[str]:
        headline, *paragraphs = self.signature.finding()
        if self.causal:
            headline = f"{headline} {self.causal.finding()[0]}"
        for each in self.findings:
            if each.causal:
                lead = [] if each is self.findings[0] else [f"For {each.axis} cues:"]
                paragraphs.append(" ".join([*lead, *each.causal.finding()[not lead :]]))
        paragraphs.append(
            f"Probe on {self.findings[0].axis} cues: {' '.join(self.probes.finding()[:2])}"
        )
        if self.reference:
            scales = {gap.task: gap.scale for gap in self.signature.gaps}
            gaps = "; ".join(
                f"{scales[each.task].show(each.reference, '+')} {scales[each.task].unit} on "
                f"{each.task} under {each.axis} cues, so this model adds "
                f"{scales[each.task].show(each.added.value, '+')}"
                for each in self.reference
            )
            paragraphs.append(f"The gap of the reference, {self.settings['reference']}, is {gaps}.")
        return [headline, *paragraphs]

    def to_frame(self) -> pd.DataFrame:
        inside = pd.DataFrame(
            {"axis": each.axis, "probe": each.probes.verdict, "auroc": each.probes.auroc.value}
            | {"causal": each.causal.verdict if each.causal else None}
            for each in self.findings
        )
        return self.signature.to_frame().merge(inside, on="axis", how="left")

    def plot(self) -> Any:
        return (self.causal or self.signature).plot()

    def sections(self) -> list[Section]:
        inside = [
            section if len(self.findings) == 1 else section.under(f"{each.axis} cues")
            for each in self.findings
            for result in filter(None, (each.probes, each.causal))
            for section in result.sections()
        ]
        behavior = self.signature.sections()
        return inside + behavior if self.causal else behavior + inside

    def rerun_code(self) -> str:
        settings = self.settings
        loading = {name: settings[name] for name in ("revision", "dtype", "template_kwargs")}
        lines = [
            "# Run in the folder that holds this report.",
            "import evaldetect as ed",
            "",
            f"model = ed.load({settings['source']!r}, {_arguments(loading)})",
            "tasks = [",
            *(
                f"    ed.read_task('inputs/task-{number}.jsonl', {_arguments(task.arguments)}"
                + (f", metric={task.code})," if task.code else "),")
                for number, task in enumerate(self.tasks, 1)
            ),
            "]",
            "cues = ed.read_cues('inputs/cues.jsonl')",
        ]
        other = settings["reference_source"]
        lines.append(f"reference = ed.load({other!r})" if other else "reference = None")
        auditing = {name: settings[name] for name in ("seed", "budget", "samples", "declared")}
        return "\n".join(
            [
                *lines,
                "audit = ed.audit(",
                f"    model, tasks, cues=cues, reference=reference, {_arguments(auditing)}",
                ")",
            ]
        )

    def save_extras(self, folder: Path) -> None:
        for number, each in enumerate(self.findings):
            each.probes.save_extras(_folder_of(folder, number))
            if each.causal:
                each.causal.save_extras(_folder_of(folder, number))
        tasks = {f"task-{number}": task.items for number, task in enumerate(self.tasks, 1)}
        for name, rows in {"cues": self.cues, **tasks}.items():
            write_lines(folder / "inputs" / f"{name}.jsonl", rows)

    def with_extras(self, folder: Path) -> Self:
        findings = [
            AxisFinding(
                axis=each.axis,
                probes=each.probes.with_extras(_folder_of(folder, number)),
                causal=each.causal and each.causal.with_extras(_folder_of(folder, number)),
            )
            for number, each in enumerate(self.findings)
        ]
        return self.model_copy(update={"findings": findings})


def _folder_of(folder: Path, number: int) -> Path:
    return folder / f"axis-{number + 1}" if number else folder


def _arguments(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value!r}" for name, value in values.items() if value not in (None, {})
    )
