"""Versions of a prompt or task, each compared with a baseline."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import Scale
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.prompts.tasks import Task
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import ALPHA, Contrast, Design, Estimate, holm, unseen_rate


class Variant(Record):
    name: str
    score: Estimate
    change: Estimate  # from the baseline
    item_change: (
        float  # the mean size of each shared item's change, which opposite ones cannot hide
    )
    p: float  # adjusted for all the variants
    flagged: bool
    trials: int
    missing: int


class Variants(Result):
    kind: ClassVar[str] = "variants"

    method: str
    caveat: str
    baseline_name: str
    baseline: Estimate
    scale: Scale
    variants: list[Variant]

    @classmethod
    def compare(
        cls, task: Task, baseline: pd.DataFrame, versions: Mapping[str, pd.DataFrame], **fields: Any
    ) -> Variants:
        """From frames with `item` and `score`. With one item, its samples are the units."""
        scale = Scale.of(task, np.concatenate([f["score"] for f in (baseline, *versions.values())]))
        joined = {
            name: pd.concat([frame.assign(label="eval"), baseline.assign(label="deploy")])
            for name, frame in versions.items()
        }
        contrasts = {name: _contrast(frame, 1.0, -1.0) for name, frame in joined.items()}
        variants = []
        for (name, frame), p in zip(
            joined.items(), holm([c.p for c in contrasts.values()]), strict=True
        ):
            own = versions[name]
            change = contrasts[name].estimate((-scale.top, scale.top), _least_width(frame))
            means = [each.groupby("item")["score"].mean() for each in (own, baseline)]
            variants.append(
                Variant(
                    name=name,
                    score=_contrast(frame, 1.0, 0.0).estimate(scale.bounds, _least_width(own)),
                    change=change,
                    item_change=(means[0] - means[1]).abs().mean(),
                    p=p,
                    flagged=p <= ALPHA
                    and change.excludes_zero
                    and abs(change.value) >= scale.smallest,
                    trials=len(own),
                    missing=own["score"].isna().sum(),
                )
            )
        level = _contrast(baseline.assign(label="eval"), 1.0, 0.0)
        found = level.estimate(scale.bounds, _least_width(baseline))
        return cls(baseline=found, scale=scale, variants=variants, **fields)

    @property
    def flagged(self) -> list[Variant]:
        """Those that differ from the baseline, largest change first."""
        return sorted((v for v in self.variants if v.flagged), key=lambda v: -abs(v.change.value))

    def finding(self) -> list[str]:
        show = self.scale.show
        changes = [f"{v.name}: {show(v.change, '+')} {self.scale.unit}." for v in self.flagged]
        missing = sum(variant.missing for variant in self.variants)
        return [
            f"{self.method}: {len(changes)} of {len(self.variants)} compared differ from "
            f"{self.baseline_name}.",
            " ".join([f"The score of {self.baseline_name} is {show(self.baseline)}.", *changes]),
            self.caveat
            + f" {missing} trials could not be scored, and are left out." * bool(missing),
        ]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            vars(v)
            | {
                "score": v.score.value,
                "change": v.change.value,
                "low": v.change.low,
                "high": v.change.high,
            }
            for v in self.variants
        )

    def plot(self) -> Any:
        rows = [
            {"group": v.name[:60], "series": "flagged" if v.flagged else "not flagged"}
            | asdict(v.change * self.scale.factor)
            for v in self.variants
        ]
        title = f"Change from {self.baseline_name} ({self.scale.unit})"
        return figures.intervals(
            pd.DataFrame(rows), title, band=self.scale.smallest * self.scale.factor
        )

    def sections(self) -> list[Section]:
        return [Section(self.method, [], self.plot(), self.to_frame())]


def _contrast(frame: pd.DataFrame, *weights: float) -> Contrast:
    scores = frame["score"].to_numpy()
    if frame["item"].nunique() > 1:
        return Design.of(frame.assign(family=frame["label"])).contrast(scores, *weights)
    found = Design.of(frame.assign(family=None, item=None)).contrast(scores, *weights)
    # One prompt's log-probability is exact: there is nothing left to be unsure of.
    return found if "reply" in frame else Contrast(found.value, 0.0, 1.0)


def _least_width(frame: pd.DataFrame) -> float:
    return unseen_rate(frame["score"]) if "reply" in frame else 0.0
