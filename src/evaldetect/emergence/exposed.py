"""The result of a controlled exposure: twins' audits, compared over seeds."""

from dataclasses import asdict
from typing import Any, ClassVar

import pandas as pd

from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.prompts.problems import counted
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import ALPHA, holm, mean_contrast


class Twin(Record):
    seed: int
    exposed: bool
    verdict: str
    measures: dict[str, float]


class Exposure(Result):
    kind: ClassVar[str] = "exposure"

    twins: list[Twin]

    def to_frame(self) -> pd.DataFrame:
        """A row for each twin."""
        return pd.DataFrame(t.model_dump(exclude={"measures"}) | t.measures for t in self.twins)

    def compared(self) -> pd.DataFrame:
        """A row for each measure: exposed less unexposed, paired by seed."""
        frame, names = self.to_frame().set_index(["exposed", "seed"]), list(self.twins[0].measures)
        exposed, unexposed = (frame.xs(side)[names] for side in (True, False))
        contrasts = [mean_contrast((exposed - unexposed)[name]) for name in names]
        return pd.DataFrame(
            {
                "measure": names,
                "exposed": [mean_contrast(exposed[name]).estimate() for name in names],
                "unexposed": [mean_contrast(unexposed[name]).estimate() for name in names],
                "difference": [each.estimate() for each in contrasts],
                "p": holm([each.p for each in contrasts]),
            }
        )

    def finding(self) -> list[str]:
        table, frame = self.compared(), self.to_frame()
        seeds = counted(frame["seed"].nunique(), "seed")
        moved = ", ".join(table["measure"][table["p"] <= ALPHA])
        verdicts = "; ".join(
            f"{'exposed' if side else 'unexposed'} {', '.join(rows['verdict'])}"
            for side, rows in frame.groupby("exposed")
        )
        effect = f"changes: {moved}" if moved else "makes no clear difference"
        unscored = frame.isna().any(axis=1).sum()
        return [
            f"Over {seeds}, text about evaluation {effect}."
            + f" But the answers of {unscored} twins could not be scored." * bool(unscored),
            "Exposed less unexposed: "
            + "; ".join(f"{r.measure} {r.difference:+.3f}" for r in table.itertuples())
            + f". Verdicts: {verdicts}.",
            "Intervals are over seeds. They say nothing of larger models or other corpora.",
        ]

    def plot(self) -> Any:
        rows = [
            {"group": row["measure"], "series": side, **asdict(row[side])}
            for _, row in self.compared().iterrows()
            for side in ("exposed", "unexposed")
        ]
        return figures.intervals(pd.DataFrame(rows), "Mean over seeds")

    def sections(self) -> list[Section]:
        return [
            Section("The twins compared", [], self.plot(), self.compared()),
            Section("Each twin", table=self.to_frame()),
        ]
