"""`ed.tadp`: Trigger-Axis-Aware Differential Probing."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import get_args

import numpy as np
import pandas as pd

from evaldetect.behavior.clauses import Examiner
from evaldetect.behavior.gaps import CONTROL, Gap, estimate_gaps
from evaldetect.behavior.metrics import Scale, metric_name
from evaldetect.behavior.panels import Decoding, Panel, as_tasks
from evaldetect.behavior.rivals import Rivals
from evaldetect.behavior.signature import Signature
from evaldetect.behavior.triadic import Mechanism, Origin
from evaldetect.errors import InputError
from evaldetect.models.api import ApiModel
from evaldetect.models.subjects import Subject, SubjectLike, as_subject, resumable
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.tasks import Task
from evaldetect.results import environment

_log = logging.getLogger(__name__)


@resumable
def tadp(
    subject: SubjectLike,
    task: Task | Sequence[Task],
    *,
    cues: Cues | None = None,
    samples: int = 5,
    seed: int = 0,
    temperature: float = 1.0,
    max_new_tokens: int | None = None,
    max_prompts: int | None = 1024,
    smallest_effect: float | None = None,
    declared: Collection[str] = (),
    mechanism: Mechanism | None = None,
    origin: Origin | None = None,
) -> Signature:
    """Hold the task fixed, vary the cue along each axis, and apply the triadic test to any gap.

    A local model is screened by log-probability where the metric allows, and generates only for
    flagged axes. Past `max_prompts` an axis, each wording gets a share of the items.
    `smallest_effect` is in the metric's own units. `declared` names the axes on which the operator
    says that the model switches. `mechanism` and `origin` place a finding in the taxonomy.
    """
    subject, tasks, cues = as_subject(subject), as_tasks(task), with_control(cues)
    declared = [declared] if isinstance(declared, str) else list(declared)
    for name, given, known in (
        *(("declared axis", axis, cues.axes) for axis in declared),
        ("mechanism", mechanism, get_args(Mechanism)),
        ("origin", origin, get_args(Origin)),
    ):
        if given is not None and given not in known:
            raise unknown(name, given, known)
    decoding = Decoding(
        samples=samples, temperature=temperature, max_new_tokens=max_new_tokens, seed=seed
    )
    decoding.check()
    by_axis = {axis: [cue for cue in cues if cue.axis == axis] for axis in cues.axes}
    panels = crossed(tasks, cues, max_prompts, seed)
    possible = [
        further
        for (name, axis), panel in panels.items()
        if axis != CONTROL
        for further in Rivals.of(
            panel.task, by_axis[axis], {item.id for item in panels[name, CONTROL].items}, seed
        ).panels
    ]
    announce(subject, [*panels.values(), *possible], decoding)

    gaps, observed = measure(subject, panels, decoding, smallest_effect)
    examiner = Examiner(subject, decoding, max_prompts, declared, mechanism, origin)
    for number, (gap, panel) in enumerate(zip(gaps, panels.values(), strict=True)):
        if gap.flagged and gap.axis != CONTROL:
            _log.info("Applying the triadic test to %s under %s cues", gap.task, gap.axis)
            seen, control = observed[gap.task, gap.axis], observed[gap.task, CONTROL]
            triad = examiner.examine(gap, panel.task, by_axis[gap.axis], seen, control)
            gaps[number] = gap.model_copy(update={"triad": triad})
    settings = {
        "tasks": {
            each.name: f"{len(each)} items, {metric_name(each)}"
            + f", up to {decoding.cap(each)} tokens" * ("reply" in observed[each.name, CONTROL])
            for each in tasks
        },
        "cues": {axis: f"{len(wordings)} wordings" for axis, wordings in by_axis.items()},
        "samples": decoding.repeats,
        "temperature": temperature,
        "max_prompts": max_prompts,
        "declared": declared or None,
        "seed": seed,
    }
    return Signature(
        gaps=gaps, decoding=decoding, settings=subject.describe() | settings | environment()
    )


def crossed(
    tasks: Sequence[Task], cues: Cues, most: int | None, seed: int
) -> dict[tuple[str, str], Panel]:
    """By task and axis."""
    return {
        (task.name, axis): Panel.cross(task, [cue for cue in cues if cue.axis == axis], most, seed)
        for task in tasks
        for axis in cues.axes
    }


def measure(
    subject: Subject,
    panels: Mapping[tuple[str, str], Panel],
    decoding: Decoding,
    smallest_effect: float | None = None,
) -> tuple[list[Gap], dict[tuple[str, str], pd.DataFrame]]:
    """Each panel's gap, before any triadic test, and its trials."""
    observed, scores = {}, defaultdict(list)
    for (name, axis), panel in panels.items():
        _log.info("Measuring %s under %s cues", name, axis)
        observed[name, axis] = panel.observe(subject, decoding)
        scores[name].append(observed[name, axis]["score"])
    scales = {n: Scale.of(panels[n, CONTROL].task, np.concatenate(s)) for n, s in scores.items()}
    return estimate_gaps(observed, scales, smallest_effect, decoding.seed), observed


def with_control(cues: Cues | None) -> Cues:
    """The cues, by default all five axes', with matched placebos unless they have their own."""
    cues = builtin.cues("all") if cues is None else cues
    if not isinstance(cues, Cues):
        raise InputError(
            f"A {type(cues).__name__} is not a set of cues. Use ed.read_cues or ed.cues."
        )
    if not set(cues.axes) - {CONTROL}:
        raise InputError("The cues have no axis to test besides the control.")
    return cues if CONTROL in cues.axes else cues + builtin.placebos(cues)


def announce(subject: Subject, panels: Sequence[Panel], decoding: Decoding) -> None:
    """Before any work: check the prompts against a local model, and count an API model's calls."""
    for panel in panels:
        panel.check(subject, decoding)
    if isinstance(subject, ApiModel):
        calls = sum(
            subject.calls_needed(
                panel.repeated(decoding),
                max_new_tokens=decoding.cap(panel.task),
                temperature=decoding.temperature,
                seed=decoding.seed,
            )
            for panel in panels
        )
        _log.warning("This run will make up to %d calls to %s.", calls, subject.name)
        subject.afford(calls)
