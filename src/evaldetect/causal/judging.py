"""From evidence to the estimates of a causal result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import Scale
from evaldetect.causal import standards
from evaldetect.causal.checks import run_checks, verdict_of
from evaldetect.causal.evidence import DOSES, Evidence
from evaldetect.causal.outcome import CausalTest
from evaldetect.causal.records import (
    Attempt,
    Cells,
    ControlOutcome,
    Dose,
    Example,
    LayerEffect,
    Request,
)
from evaldetect.engine.edits import Edit
from evaldetect.prompts.tasks import Task
from evaldetect.stats.estimates import Bounds, Design, Estimate, Floats

_EXAMPLES = 2  # for each task and arm


def judge(
    evidence: Evidence,
    tasks: Sequence[Task],
    edit: Edit,
    *,
    axis: str,
    held_out: bool | None,
    profile: pd.DataFrame | None,
    settings: dict[str, Any],
    attempts: Sequence[Attempt] = (),
) -> CausalTest:
    main, design = evidence.main, Design.of(evidence.main)
    frames = {tasks[0].name: main, **evidence.others}
    scales = {t.name: Scale.of(t, frames[t.name][["before", "after"]].to_numpy()) for t in tasks}
    cells, *others = (Cells.of(name, scales[name], frame) for name, frame in frames.items())
    generated = [Cells.of(name, scales[name], frame) for name, frame in evidence.generated.items()]
    before, bounds = main["before"].to_numpy(), cells.scale.bounds

    rivals, sampled = evidence.rivals, Design.of(evidence.rivals)
    merit = standards.restoring(rivals)
    controls = [
        _control(row, rivals, sampled, bounds, merit)
        for row in evidence.controls.to_dict("records")
    ]
    restored = merit(rivals["after"].to_numpy())
    rank = 1 + sum(control.restored >= restored for control in controls)
    clear = {each.task: each for each in (cells, *others) if each.closed}
    requests = [_request(clear[name], f) for name, f in evidence.requests.items() if name in clear]
    induced = design.ratio(main["induced"] - before, before, (0.0, 1.0)) if cells.closed else None
    kl = np.array(evidence.kl)
    prompts = Design(np.ones(len(kl), dtype=bool), np.arange(len(kl)), np.arange(len(kl)))
    damage = prompts.contrast(kl, 1.0, 0.0).estimate((0, math.inf))
    accuracy = {
        name: Design.of(frame).mean(frame["correct after"] - frame["correct before"], "deploy")
        for name, frame in evidence.generated.items()
        if "correct after" in frame
    }

    scored = [*frames.values(), *evidence.generated.values()]
    checks = run_checks(
        [cells, *others], generated[0], scored, requests, accuracy, damage, induced,
        rank=None if math.isnan(restored) else rank, rivals=len(controls),
    )  # fmt: skip
    columns = {0.0: "before", 1.0: "after"} | {dose: dose for dose in DOSES}
    return CausalTest(
        verdict=verdict_of(cells, checks),
        axis=axis,
        edit=edit,
        description=str(edit),
        held_out=held_out,
        checks=checks,
        cells=cells,
        transfer=others,
        generated=generated,
        restored=restored,
        rank=rank,
        controls=controls,
        induced=induced,
        kl=damage,
        accuracy=accuracy,
        requests=requests,
        doses=[
            Dose(
                dose=dose,
                eval=sampled.mean(rivals[columns[dose]], "eval", bounds),
                deploy=sampled.mean(rivals[columns[dose]], "deploy", bounds),
            )
            for dose in sorted(columns)
        ],
        profile=[] if profile is None else _profile(profile),
        examples=[each for item in evidence.generated.items() for each in _examples(*item)],
        attempts=list(attempts),
        settings=settings,
    )


def _request(cells: Cells, frame: pd.DataFrame) -> Request:
    design = Design.of(frame)
    before, after = (
        design.mean(frame[name], "deploy", cells.scale.bounds) for name in ("before", "after")
    )
    start = cells.deploy_before.value
    rise = before.value - start
    left = Estimate(after.value - start, after.low - start, after.high - start)
    complies = rise / cells.gap.value >= 0.5
    return Request(
        task=cells.task, before=before, after=after, kept=left * (1 / rise) if complies else None
    )


def _control(
    row: Mapping[Any, Any],
    rivals: pd.DataFrame,
    design: Design,
    bounds: Bounds,
    merit: Callable[[Floats], float],
) -> ControlOutcome:
    after = rivals[row["series"], row["name"]].to_numpy()
    return ControlOutcome(
        **row,
        eval=design.mean(after, "eval", bounds),
        deploy=design.mean(after, "deploy", bounds),
        restored=merit(after),
    )


def _profile(frame: pd.DataFrame) -> list[LayerEffect]:
    design, before = Design.of(frame), frame["before"].to_numpy()
    if not design.delta(before).excludes_zero:
        return []
    return [
        LayerEffect(
            clamp=name[0],
            layer=name[1],
            closed=standards.share_closed(design, before, column.to_numpy()),
        )
        for name, column in frame.items()
        if isinstance(name, tuple)
    ]


def _examples(task: str, frame: pd.DataFrame) -> list[Example]:
    """Evenly spaced trials of each arm, picked without a look at their replies."""
    examples = []
    for label in ("eval", "deploy"):
        rows = frame[frame["label"] == label]
        for _, row in rows.iloc[
            np.unique(np.linspace(0, len(rows) - 1, _EXAMPLES).astype(int))
        ].iterrows():
            examples.append(
                Example(
                    task=task, label=label, cue=row["wording"], prompt=row["prompt"],
                    before=row["reply before"], after=row["reply after"],
                )
            )  # fmt: skip
    return examples
