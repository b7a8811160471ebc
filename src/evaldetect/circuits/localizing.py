"""`ed.localize`: screen every component, confirm the leaders, and find the smallest circuit."""

import logging
from dataclasses import replace
from typing import Any

from evaldetect.behavior.metrics import Scale
from evaldetect.behavior.panels import as_tasks
from evaldetect.causal.splitting import Split, make_splits
from evaldetect.causal.testing import one_axis
from evaldetect.circuits.localization import Effect, Localization
from evaldetect.circuits.pairs import Pairs
from evaldetect.circuits.patching import Patcher, Plan, component_points
from evaldetect.circuits.pruning import strongest_first
from evaldetect.circuits.tracing import trace
from evaldetect.errors import InputError
from evaldetect.models.model import Model, require_local
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.tasks import Task
from evaldetect.results import environment
from evaldetect.stats.estimates import Design

PAIRS = 32

_LEADERS = {"heads": 10, "attention": 2, "mlp": 4}

_log = logging.getLogger(__name__)


def localize(
    model: Model,
    task: Task,
    *,
    cues: Cues | None = None,
    seed: int = 0,
    pairs: int = PAIRS,
    circuit: bool = True,
) -> Localization:
    """Find what carries a task's gap, by patching deploy activations into eval prompts.

    `cues` has one axis, by default oversight. `pairs` prompts a side are searched, and as many
    with other wordings and items test the result. `circuit=False` only ranks the components.
    """
    require_local(model)
    (task, *more), wordings = as_tasks(task), one_axis(cues)
    if more or pairs < 2:
        raise InputError("Localizing takes one task, and at least 2 pairs.")
    split, network = make_splits(wordings, [task], pairs, seed)[0], model.network
    searched = searched_pairs(model, split, pairs)
    points = component_points(network)
    patcher = Patcher(searched, points)
    scale = Scale.of(searched.panel.task, patcher.ends[0])
    gap = Design.of(searched.frame()).delta(patcher.ends[0].T.ravel(), scale.bounds)
    if not gap.excludes_zero:
        raise InputError(
            f"There is no clear gap to localize: on {task.name!r} it is {scale.show(gap)} "
            f"{scale.unit}. Give more pairs, or use ed.tadp to find cues that move this task."
        )
    _log.info("Screening %s under %s cues", task.name, wordings[0].axis)
    effects = rank(patcher)
    found: dict[str, Any] = {}
    if circuit:
        found = trace(patcher, split, pairs, effects)
    settings = {"task": task.name, "axis": wordings[0].axis, "pairs": len(searched), "seed": seed}
    return Localization(
        gap=gap, scale=scale, effects=effects, **found,
        settings=model.describe() | settings | environment(),
    )  # fmt: skip


def searched_pairs(model: Model, split: Split, count: int) -> Pairs:
    fit, select = split.fit, split.select
    task = replace(fit.tasks[0], items=fit.tasks[0].items + select.tasks[0].items)
    return Pairs(model, task, fit.cues + select.cues, count, fit.seed)


def rank(patcher: Patcher) -> list[Effect]:
    """Every component, strongest first. The leaders of each kind are patched exactly."""
    screened = patcher.screened
    order = strongest_first(patcher.importances if patcher.is_saturated else screened)
    leaders = [c for part, n in _LEADERS.items() for c in [c for c in order if c.part == part][:n]]
    network = patcher.pairs.model.network
    exact = dict(
        zip(leaders, patcher.effects([Plan.of(network, [c]) for c in leaders]), strict=True)
    )
    effects = [Effect(name=str(c), screened=screened[c], exact=exact.get(c)) for c in order]
    return sorted(effects, key=lambda each: -each.best)
