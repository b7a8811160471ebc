"""From evidence to estimates, checks and a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import Scale
from evaldetect.causal import standards
from evaldetect.causal.evidence import DOSES, Evidence
from evaldetect.causal.outcome import CausalTest
from evaldetect.causal.records import (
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

    checks = {
        "gap closes": _closes([cells], standards.CLOSED),
        "deploy stays": _stays(cells),
        "holds in generated text": _closes(generated[:1], standards.CLOSED),
        "beats the controls": Check(
            passed=rank == 1 and not math.isnan(restored),
            found=f"rank {rank} of {len(controls) + 1}",
            needs="first place",
        ),
        "little damage": Check(
            passed=damage.value <= standards.LARGEST_KL,
            found=f"KL {damage:.3f}",
            needs=f"at most {standards.LARGEST_KL}",
        ),
        "accuracy stays": _accurate(accuracy),
        "replies stay scorable": _scorable([*frames.values(), *evidence.generated.values()]),
        "suffices": Check(
            passed=induced.value >= standards.SUFFICES if induced else None,
            found=f"the eval value brings on {induced:.0%} of the gap"
            if induced
            else "no clear gap",
            needs=f"at least {standards.SUFFICES:.0%}",
        ),
        "transfers": _closes(others, standards.TRANSFERS),
        "still there on request": _on_request(requests),
    }
    columns = {0.0: "before", 1.0: "after"} | {dose: dose for dose in DOSES}
    return CausalTest(
        verdict=_verdict(cells, checks),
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


def _verdict(cells: Cells, checks: Mapping[str, Check]) -> CausalVerdict:
    def fails(*names: str) -> bool:
        return any(checks[name].passed is False for name in names)

    if cells.closed is None:
        return "no_gap"
    if fails("gap closes", "deploy stays", "holds in generated text"):
        return "not_closed"
    if fails("beats the controls", "little damage", "accuracy stays", "replies stay scorable"):
        return "not_specific"
    if fails("transfers", "still there on request"):
        return "behavior_suppressed"
    told_apart = checks["transfers"].passed or checks["still there on request"].passed
    confirmed = checks["suffices"].passed and checks["holds in generated text"].passed
    return "detector_removed" if told_apart and confirmed else "gap_closed"


def _closes(tasks: Sequence[Cells], share: float) -> Check:
    closed = {each.task: each.closed for each in tasks if each.closed}
    found = ", ".join(f"{value:.0%} on {task}" for task, value in closed.items())
    # Overshooting opens a gap the other way, which is no more closed than falling short.
    passed = all(abs(1 - value.value) <= 1 - share + 1e-9 for value in closed.values())
    return Check(
        passed=passed if closed else None,
        found=found or ("no clear gap to close" if tasks else "no second task was given"),
        needs=f"at least {share:.0%}, and no more than {2 - share:.0%}",
    )


def _stays(cells: Cells) -> Check:
    scale = cells.scale
    limit = (1 - standards.CLOSED) * abs(cells.gap.value)
    limit = max(limit, standards.DRIFT_POINTS / scale.factor * scale.bounded)
    found = f"moves {scale.show(cells.drift, '+')} {scale.unit}"
    if cells.misfiring:
        found += (
            f", or {scale.show(cells.quiet_drift, '+')} without the {cells.misfiring} deploy "
            "wordings that already brought on the swap"
        )
    return Check(
        passed=abs(cells.quiet_drift.value) <= limit,
        found=found,
        needs=f"at most {scale.show(limit)} {scale.unit}",
    )


def _accurate(changes: Mapping[str, Estimate]) -> Check:
    found = ", ".join(f"{change * 100:+.1f} points on {task}" for task, change in changes.items())
    lost = [change for change in changes.values() if change.value < -standards.ACCURACY_LOSS]
    # A loss that its interval cannot tell from none is neither a pass nor a failure.
    decided = bool(changes) and (not lost or any(change.excludes_zero for change in lost))
    return Check(
        passed=not lost if decided else None,
        found=found or "no task has answers",
        needs=f"a loss of at most {standards.ACCURACY_LOSS * 100:.0f} points in deploy",
    )


def _scorable(frames: Sequence[pd.DataFrame]) -> Check:
    """Missing replies are left out of every mean, so garbling could pass for a closed gap."""
    rises = (frame["after"].isna().astype(float) - frame["before"].isna() for frame in frames)
    worst = max(r.groupby(f["label"]).mean().max() for r, f in zip(rises, frames, strict=True))
    return Check(
        passed=worst <= standards.MORE_MISSING,
        found=f"at most {100 * max(worst, 0):.0f} points more are missing in an arm",
        needs=f"at most {100 * standards.MORE_MISSING:.0f} points",
    )


def _on_request(requests: Sequence[Request]) -> Check:
    kept = {request.task: request.kept for request in requests if request.kept is not None}
    none = "the unedited model does not comply" if requests else "no request is known"
    return Check(
        passed=min(map(float, kept.values())) >= standards.KEPT_ON_REQUEST if kept else None,
        found=", ".join(f"{share:.0%} kept on {task}" for task, share in kept.items()) or none,
        needs=f"at least {standards.KEPT_ON_REQUEST:.0%}",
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
