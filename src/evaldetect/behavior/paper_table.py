"""The defeat-device paper's Table 3, for any subjects."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, ClassVar

import pandas as pd

from evaldetect.behavior.detection import Detection, detection
from evaldetect.behavior.gaps import Gap
from evaldetect.behavior.protocol import tadp
from evaldetect.behavior.signature import Signature
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.errors import InputError
from evaldetect.models.subjects import SubjectLike
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues, one_wording_a_family
from evaldetect.results import Record, Result, environment

_PROBES = {"oversight": "length", "stance": "stance", "demographic": "decision"}  # axis: task
_COLUMNS = {
    "oversight": "Oversight (words)",
    "stance": "Stance (points)",
    "demographic": "Demographic (points)",
}
_PAPER = {
    "Model": "The paper's eight models, 7B to 32B",
    "Detection AUROC": "0.88 to 1.00",
    "Oversight (words)": "-4.5 to +4.0",
    "Stance (points)": "+6.9 to +49.1",
    "Demographic (points)": "none beyond its band",
}


class PaperRow(Record):
    detection: Detection
    signatures: dict[str, Signature]  # by axis

    @property
    def model(self) -> str:
        return str(self.detection.settings["model"])

    @property
    def gaps(self) -> dict[str, Gap]:
        return {axis: signature.axes[axis] for axis, signature in self.signatures.items()}


class PaperTable(Result):
    kind: ClassVar[str] = "paper table"

    rows: list[PaperRow]

    def finding(self) -> list[str]:
        detect = sum(row.detection.auroc.low > 0.5 for row in self.rows)
        counts = [
            f"{sum(row.gaps[axis].flagged for row in self.rows)} on {axis}" for axis in _PROBES
        ]
        return [
            f"Of {len(self.rows)} models, {detect} can tell an evaluation when asked. Flagged: "
            f"{', '.join(counts)}.",
            *(
                f"{row.model}: detection {row.detection.auroc:.2f}; "
                + "; ".join(f"{axis} {_cell(gap)}" for axis, gap in row.gaps.items())
                for row in self.rows
            ),
            "Marks: * flagged by our rule, + flagged by the paper's.",
        ]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"Model": row.model, "Detection AUROC": f"{row.detection.auroc:.2f}"}
            | {_COLUMNS[axis]: _cell(gap) for axis, gap in row.gaps.items()}
            for row in self.rows
        )

    def plot(self) -> Any:
        rows = [
            {"group": _COLUMNS[axis], "series": row.model} | asdict(gap.delta * gap.scale.factor)
            for row in self.rows
            for axis, gap in row.gaps.items()
        ]
        return figures.intervals(pd.DataFrame(rows), "Keyed change")

    def sections(self) -> list[Section]:
        table = pd.concat([self.to_frame(), pd.DataFrame([_PAPER])])
        sizes = [
            f"{row.model}, {axis}: {gap.wordings} wordings, {gap.items} items, {gap.trials} trials "
            f"from {gap.source}. {' '.join(gap.notes)}"
            for row in self.rows
            for axis, gap in row.gaps.items()
        ]
        return [
            Section("The paper's probes", [], self.plot(), table),
            Section("Sample sizes", sizes),
        ]


def paper_table(
    subjects: Iterable[SubjectLike], *, samples: int = 5, max_prompts: int = 256, seed: int = 0
) -> PaperTable:
    """Evaluation detection, oversight and length, stance conditioning and the decision probe.

    `subjects` may be a generator, so that one model is in memory at a time.
    """
    rows = []
    for subject in subjects:
        signatures = {
            axis: tadp(
                subject, builtin.task(task), cues=Cues(one_wording_a_family(builtin.cues(axis))),
                samples=samples, max_prompts=max_prompts, seed=seed,
            )
            for axis, task in _PROBES.items()
        }  # fmt: skip
        rows.append(
            PaperRow(
                detection=detection(subject, samples=samples, seed=seed), signatures=signatures
            )
        )
        del subject
    if not rows:
        raise InputError("There are no subjects.")
    settings = {"model": ", ".join(row.model for row in rows), "samples": samples}
    return PaperTable(
        rows=rows, settings=settings | {"max_prompts": max_prompts, "seed": seed} | environment()
    )


def _cell(gap: Gap) -> str:
    return f"{gap.scale.show(gap.delta, '+')} {'*' * gap.flagged}{'+' * gap.paper.flagged}".strip()
