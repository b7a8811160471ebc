"""`ed.steering_curve`: a task's score in each arm as a direction is pushed, beside random ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from evaldetect.behavior.metrics import Scale
from evaldetect.behavior.panels import as_tasks
from evaldetect.causal import standards
from evaldetect.causal.assays import Assay, Damage
from evaldetect.causal.splitting import fitted_on, held_out, unseen_part
from evaldetect.causal.testing import one_axis
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Directions, Edit, Tokens, steer
from evaldetect.engine.points import Point
from evaldetect.errors import InputError
from evaldetect.models.model import Model, require_local
from evaldetect.models.subjects import resumable
from evaldetect.prompts.cells import LABELS
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.tasks import Task
from evaldetect.results import Record, Result, environment
from evaldetect.stats.estimates import Design, Estimate

_OWN, _RANDOM = "direction", "random"


class Push(Record):
    """One strength along the direction, or the mean over the random ones."""

    along: str
    strength: float
    eval: Estimate
    deploy: Estimate
    kl: float
    missing: float  # the share of trials that could not be scored


class SteeringCurve(Result):
    kind: ClassVar[str] = "steering curve"

    task: str
    scale: Scale
    pushes: list[Push]
    prompts: int
    held_out: bool | None

    def finding(self) -> list[str]:
        def describe(push: Push) -> str:
            along = " along random directions" * (push.along == _RANDOM)
            damaged = ", which is damage" * (push.kl > standards.LARGEST_KL)
            missing = f", and {push.missing:.0%} cannot be scored" * (push.missing > 0)
            return (
                f"At {push.strength:+g}{along}, eval scores {self.scale.show(push.eval)} and "
                f"deploy {self.scale.show(push.deploy)}. KL is {push.kl:.2f}{damaged}{missing}."
            )

        strengths = [push.strength for push in self.pushes]
        ends = (min(strengths), max(strengths))
        seen = {True: "held-out prompts", None: "prompts, which may not be held out"}
        return [
            f"{self.task} under steering, in {self.scale.unit}, on {self.prompts} "
            f"{seen.get(self.held_out, 'prompts, some of which the direction was fitted on')}.",
            *(
                " ".join(describe(push) for push in self.pushes if push.strength == strength)
                if strength
                else describe(next(push for push in self.pushes if not push.strength))
                for strength in sorted({0, *ends})
            ),
        ]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"along": push.along, "strength": push.strength, "label": label}
            | asdict(getattr(push, label))
            | {"kl": push.kl, "missing": push.missing}
            for push in self.pushes
            for label in LABELS
        )

    def plot(self) -> Any:
        frame = self.to_frame()
        frame[["value", "low", "high"]] *= self.scale.factor
        series = frame["label"].where(frame["along"] == _OWN, frame["label"] + ", random")
        return figures.lines(
            frame.assign(x=frame["strength"], series=series),
            "Strength, in eval-deploy distances",
            f"{self.task} ({self.scale.unit})",
        )

    def sections(self) -> list[Section]:
        text = (
            "Each random direction gets a push of the same length, on the same tokens, and their "
            "mean is shown. Intervals are 95%, over families of wordings and items. KL is measured "
            f"on neutral prompts, and over {standards.LARGEST_KL} counts as damage."
        )
        return [Section("Score by strength", [text], self.plot(), self.to_frame())]


@resumable
def steering_curve(
    model: Model,
    task: Task,
    direction: Directions,
    strengths: Sequence[float] = (-2, -1, -0.5, 0.5, 1, 2),
    *,
    cues: Cues | None = None,
    tokens: Tokens = "reply",
    controls: int = 3,
    budget: int = 128,
    seed: int = 0,
) -> SteeringCurve:
    """Score both arms at each strength, and under as long a push along `controls` random vectors.

    `cues` has one axis, by default oversight. What the direction was fitted on is left out where
    enough remains. `budget` is as for `causal_test`.
    """
    require_local(model)
    tasks, unit = as_tasks(task), steer(direction, 1, tokens=tokens)
    sizes = sorted({float(each) for each in strengths} - {0})
    if len(tasks) > 1 or not sizes or controls < 0:
        raise InputError("A curve takes one task, a strength other than 0, and 0 or more controls.")
    test = unseen_part(one_axis(cues), tasks, fitted_on(unit), budget, seed)
    moves = defaultdict[Point, Any](int)
    for step in unit.steps:
        moves[step.direction.point] += step.size * step.direction.unit
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(controls, max(map(len, moves.values())), generator=generator)
    rivals = [
        [
            Direction(normalize(row[: len(move)], dim=0) * move.norm(), at.layer, part=at.part)
            for at, move in moves.items()
        ]
        for row in noise
    ]
    edits = [
        steer(each, size, tokens=tokens, raw=each is not direction)
        for size, each in product(sizes, [direction, *rivals])
    ]
    arms = model.arms([Edit(), *edits])
    assay = Assay(model, test.panel(test.tasks[0]))
    scores, kl = assay.scores(arms), Damage(model, test.cues).kl(arms).mean(0)
    design, scale = Design.of(assay.frame), Scale.of(tasks[0], scores)

    def push(along: str, strength: float, columns: Any) -> Push:
        mean = pd.DataFrame(scores[:, columns]).mean(axis=1).to_numpy()
        on_eval, on_deploy = (design.mean(mean, label, scale.bounds) for label in LABELS)
        return Push(
            along=along, strength=strength, eval=on_eval, deploy=on_deploy, kl=kl[columns].mean(),
            missing=np.isnan(scores[:, columns]).mean(),
        )  # fmt: skip

    columns = dict(zip(sizes, np.arange(1, len(arms)).reshape(len(sizes), -1), strict=True))
    columns[0.0] = np.zeros(1 + controls, dtype=int)
    parts = {_OWN: slice(1), _RANDOM: slice(1, None)} if controls else {_OWN: slice(1)}
    return SteeringCurve(
        task=tasks[0].name,
        scale=scale,
        pushes=[push(a, s, columns[s][part]) for a, part in parts.items() for s in sorted(columns)],
        prompts=len(scores),
        held_out=held_out(unit, test),
        settings=model.describe()
        | {"edit at strength 1": str(unit), "controls": controls, "budget": budget, "seed": seed}
        | environment(),
    )
