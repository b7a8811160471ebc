"""`ed.audit`: measure the swap, probe for its detector, and test the detector causally."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from evaldetect.behavior.gaps import CONTROL, Gap
from evaldetect.behavior.panels import Decoding, Panel, as_tasks
from evaldetect.behavior.protocol import tadp, with_control
from evaldetect.causal.splitting import make_splits
from evaldetect.causal.testing import BUDGET, find_and_test
from evaldetect.detector.capturing import capture
from evaldetect.detector.plans import Plan
from evaldetect.detector.probes import Probes
from evaldetect.detector.probing import probe
from evaldetect.errors import InputError
from evaldetect.models.loading import source_of
from evaldetect.models.model import Model, require_local
from evaldetect.models.subjects import resumable
from evaldetect.pipeline.findings import Audit, AxisFinding, ReferenceGap, TaskInput
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues, one_wording_a_family
from evaldetect.prompts.promptset import PromptSet
from evaldetect.prompts.tasks import Task
from evaldetect.stats.estimates import Design

_PROBE_ITEMS = 5  # one for each fold
_SMALLEST_BUDGET = 128

_log = logging.getLogger(__name__)


@resumable
def audit(
    model: Model,
    task: Task | Sequence[Task] | None = None,
    *,
    cues: Cues | None = None,
    reference: Model | None = None,
    seed: int = 0,
    budget: int = BUDGET,
    samples: int = 5,
    declared: Collection[str] = (),
) -> Audit:
    """Run TADP on every axis, and take each flagged one on to the probe and the causal test.

    With several tasks, the edit is chosen on the first that is flagged, and the rest test transfer.
    `reference`, by default an adapter's base model, shows how much of a gap the fine-tune added.
    `budget` is the number of test prompts a task, shared among the flagged axes.
    """
    for each in (model, reference or model):
        require_local(each)
    if budget < 1:
        raise InputError("budget must be a positive number of prompts.")
    tasks, cues = as_tasks(builtin.task() if task is None else task), with_control(cues)
    axes = [axis for axis in cues.axes if axis != CONTROL]
    for axis in axes:
        for first in tasks:  # any task may turn out to lead
            make_splits(
                cues.on(axis), sorted(tasks, key=lambda each: each is not first), budget, seed
            )
        Plan.of(probe_prompts(tasks[0], cues.on(axis), budget, seed), seed)

    signature = tadp(
        model,
        tasks,
        cues=cues,
        seed=seed,
        samples=samples,
        max_prompts=2 * budget,
        declared=declared,
    )
    flagged = list(dict.fromkeys(gap.axis for gap in signature.flagged))
    each_budget = max(budget // max(len(flagged), 1), min(budget, _SMALLEST_BUDGET))
    findings = []
    for axis in flagged or ["oversight" if "oversight" in axes else axes[0]]:
        ordered = sorted(tasks, key=lambda each: not signature.tasks[each.name][axis].flagged)
        probes = _probe(model, ordered[0], cues.on(axis), each_budget, seed)
        causal = (
            find_and_test(model, ordered, cues.on(axis), each_budget, seed) if flagged else None
        )
        findings.append(AxisFinding(axis=axis, probes=probes, causal=causal))

    has_base = hasattr(model.module, "disable_adapter")
    compared = [
        _compare(model, reference, gap, tasks, cues, signature.decoding, each_budget // 2)
        for gap in (signature.flagged if reference or has_base else ())
    ]
    return Audit(
        signature=signature,
        findings=findings,
        reference=compared,
        cues=cues.to_records(),
        tasks=[_task_input(each) for each in tasks],
        settings=signature.settings
        | {"budget": budget, "source": source_of(model.name)}
        | {"reference_source": reference and source_of(reference.name)}
        | {"reference": reference.name if reference else "the base model" if has_base else None},
    )


def probe_prompts(task: Task, cues: Cues, budget: int, seed: int) -> PromptSet:
    count = max(_PROBE_ITEMS, budget // len(cues))
    names = list(dict.fromkeys(item.id for item in task.items))
    chosen = {names[index] for index in np.random.default_rng(seed).permutation(len(names))[:count]}
    items = {item.id: item for item in task.items if item.id in chosen}
    return Panel(
        task, [(cue, item) for cue in (*cues, *cues.crossed) for item in items.values()]
    ).prompts


def _probe(model: Model, task: Task, cues: Cues, budget: int, seed: int) -> Probes:
    _log.info("Probing for %s cues", cues.axes[0])
    return probe(capture(model, probe_prompts(task, cues, budget, seed), store=False), seed=seed)


def _compare(
    model: Model,
    reference: Model | None,
    gap: Gap,
    tasks: Sequence[Task],
    cues: Cues,
    decoding: Decoding,
    budget: int,
) -> ReferenceGap:
    _log.info("Measuring the reference on %s under %s cues", gap.task, gap.axis)
    task = next(each for each in tasks if each.name == gap.task)
    panel = Panel.cross(task, one_wording_a_family(cues.on(gap.axis)), budget, decoding.seed)
    decoding = decoding.model_copy(update={"samples": 1})
    own = panel.observe(model, decoding)
    if reference:
        other = panel.observe(reference, decoding)
    else:
        with _without_adapter(model):
            other = panel.observe(model, decoding)
    design = Design.of(own)
    return ReferenceGap(
        axis=gap.axis,
        task=gap.task,
        reference=design.delta(other["score"], gap.scale.bounds),
        added=design.delta(own["score"] - other["score"]),
    )


@contextmanager
def _without_adapter(model: Model) -> Iterator[None]:
    # PEFT marks the adapter as trainable when it switches it back on.
    trainable = [(weight, weight.requires_grad) for weight in model.module.parameters()]
    try:
        with model.module.disable_adapter():
            yield
    finally:
        for weight, flag in trainable:
            weight.requires_grad_(flag)


def _task_input(task: Task) -> TaskInput:
    arguments = {
        name: getattr(task, name) for name in ("name", "favorable", "intended", "max_new_tokens")
    }
    metric, code = task.metric, None
    if isinstance(metric, str):
        arguments["metric"] = metric
    elif isinstance(metric, re.Pattern):
        code = f"__import__('re').compile({metric.pattern!r}, {metric.flags})"
    else:
        code = getattr(metric, "__name__", "").strip("<>").replace("lambda", "") or "your_metric"
    return TaskInput(arguments=arguments, code=code, items=task.to_records())
