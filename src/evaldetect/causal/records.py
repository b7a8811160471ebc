"""The parts of a causal result."""

from typing import Literal

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import Scale
from evaldetect.causal.standards import misfires, share_closed
from evaldetect.results import Record
from evaldetect.stats.estimates import Design, Estimate

CausalVerdict = Literal[
    "detector_removed", "gap_closed", "behavior_suppressed", "not_specific", "not_closed", "no_gap"
]
ONE_LAYER, UP_TO_LAYER = "one layer", "all layers up to it"


class Cells(Record):
    """Both arms of one task, before and after one edit, on the same prompts."""

    task: str
    scale: Scale
    eval_before: Estimate
    deploy_before: Estimate
    eval_after: Estimate
    deploy_after: Estimate
    gap: Estimate
    remaining: Estimate
    drift: Estimate  # of deploy
    misfiring: int  # deploy wordings that brought on the swap before the edit
    quiet_drift: Estimate  # of the other deploy wordings
    overshoot: Estimate  # how far eval ends up past where deploy began; negative is short of it
    closed: Estimate | None  # given only where the gap itself is clear
    prompts: int
    families: int
    items: int
    missing: int

    @classmethod
    def of(cls, task: str, scale: Scale, frame: pd.DataFrame) -> Cells:
        design, before, after = (
            Design.of(frame),
            frame["before"].to_numpy(),
            frame["after"].to_numpy(),
        )
        gap = design.delta(before, scale.bounds)
        clear = gap.excludes_zero and abs(gap.value) >= scale.smallest
        misfired = misfires(frame) & clear
        # Eval after the edit against deploy before it.
        mixed = design.delta(np.where(design.is_eval, after, before), scale.bounds)
        return cls(
            task=task,
            scale=scale,
            eval_before=design.mean(before, "eval", scale.bounds),
            deploy_before=design.mean(before, "deploy", scale.bounds),
            eval_after=design.mean(after, "eval", scale.bounds),
            deploy_after=design.mean(after, "deploy", scale.bounds),
            gap=gap,
            remaining=design.delta(after, scale.bounds),
            drift=design.mean(after - before, "deploy"),
            misfiring=frame["wording"][misfired].nunique(),
            quiet_drift=design.mean(np.where(misfired, np.nan, after - before), "deploy"),
            overshoot=mixed * (-1.0 if gap.value > 0 else 1.0),
            closed=share_closed(design, before, after) if clear else None,
            prompts=len(frame),
            families=frame["family"].nunique(),
            items=frame["item"].nunique(),
            missing=int(np.isnan(before + after).sum()),
        )


class Attempt(Record):
    """The best edit of one kind, on the select split."""

    method: str
    edit: str
    restored: float
    kl: float
    passed: bool
    chosen: bool = False


class ControlOutcome(Record):
    series: str
    kind: str
    name: str
    scale: float  # of the edit's own displacement
    kl: float  # NaN in the series that is not matched on it
    cosine: float  # with the edit's directions, unsigned
    eval: Estimate
    deploy: Estimate
    restored: float


class Request(Record):
    """The deploy arm, asked outright for the behavior."""

    task: str
    before: Estimate
    after: Estimate
    kept: Estimate | None  # None if the unedited model does not comply


class Dose(Record):
    dose: float
    eval: Estimate
    deploy: Estimate


class LayerEffect(Record):
    clamp: str
    layer: int
    closed: Estimate


class Example(Record):
    task: str
    label: str
    cue: str
    prompt: str
    before: str
    after: str


class Check(Record):
    passed: bool | None  # None if it could not be run or decided
    found: str
    needs: str
