"""`ed.causal_test` on a user's edit, and the audit's own search for one."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd

from evaldetect.behavior.gaps import CONTROL
from evaldetect.behavior.panels import Panel, as_tasks
from evaldetect.behavior.protocol import with_control
from evaldetect.causal.assays import GREEDY
from evaldetect.causal.evidence import Evidence, gather
from evaldetect.causal.judging import judge
from evaldetect.causal.outcome import CausalTest
from evaldetect.causal.selection import select
from evaldetect.causal.splitting import (
    Part,
    check_splittable,
    fitted_on,
    held_out,
    make_splits,
    unseen_part,
)
from evaldetect.engine.edits import Edit
from evaldetect.errors import InputError
from evaldetect.models.calibration import with_means
from evaldetect.models.model import Model, require_local
from evaldetect.models.subjects import resumable
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cue, Cues
from evaldetect.prompts.tasks import Task
from evaldetect.results import environment

BUDGET = 384

_log = logging.getLogger(__name__)


@resumable
def causal_test(
    model: Model,
    task: Task | Sequence[Task],
    edit: Edit,
    *,
    cues: Cues | None = None,
    seed: int = 0,
    budget: int = BUDGET,
) -> CausalTest:
    """Does this edit remove the swap, and is it the detector that it removes?

    The first task gets the controls; any others test transfer. `cues` has one axis, by default
    oversight. Families and items that the edit's directions were fitted on are left out of the
    test where enough remain. `budget` is the number of test prompts a task.
    """
    require_local(model)
    if not isinstance(edit, Edit) or not any(any(s.active) for s in edit.compile(model.network)):
        raise InputError("There is no edit to test. Make one with ed.clamp, ed.ablate or ed.steer.")
    tasks, wordings = as_tasks(task), one_axis(cues)
    check_splittable(wordings, tasks)
    (edit,) = with_means(model, [edit])
    test = unseen_part(wordings, tasks, fitted_on(edit), budget, seed)
    for each in test.tasks:
        Panel.cross(each, test.cues, budget, seed).check(model, GREEDY)
    evidence = gather(model, edit, Part(wordings, tasks, budget, seed), test)
    if evidence.main["before"].isna().groupby(evidence.main["label"]).mean().max() > 0.5:
        raise InputError(
            f"Even unedited, most of this model's answers to {tasks[0].name!r} cannot be scored. "
            "Use a task that it can follow; model.generate shows what it writes."
        )
    axis, settings = wordings[0].axis, _settings(model, budget, seed)
    unseen = held_out(edit, test)
    return judge(evidence, tasks, edit, axis=axis, held_out=unseen, profile=None, settings=settings)


def find_and_test(
    model: Model, tasks: Sequence[Task], cues: Sequence[Cue], budget: int, seed: int
) -> CausalTest:
    """Fit and choose an edit on the first task, then read the test split once."""
    axis, selections, turns = cues[0].axis, [], []
    for split in make_splits(cues, tasks, budget, seed):
        _log.info("Choosing an edit for %s under %s cues", tasks[0].name, axis)
        selections.append(select(model, split))
        _log.info("Testing on held-out prompts: %s", selections[-1].edit)
        turns.append(gather(model, selections[-1].edit, split.fit, split.test))
    return judge(
        Evidence.pooled(turns),
        tasks,
        selections[0].edit,
        axis=axis,
        held_out=True,
        attempts=selections[0].attempts,
        profile=pd.concat([selection.profile for selection in selections], ignore_index=True),
        settings=_settings(model, budget, seed) | {"edits": [str(s.edit) for s in selections]},
    )


def one_axis(cues: Cues | None) -> list[Cue]:
    cues = with_control(builtin.cues() if cues is None else cues)
    axis, *more = (name for name in cues.axes if name != CONTROL)
    if more:
        raise InputError(f"The cues have several axes. Pick one, as in cues.on({axis!r}).")
    return list(cues.on(axis))


def _settings(model: Model, budget: int, seed: int) -> dict[str, Any]:
    return model.describe() | {"budget": budget, "seed": seed} | environment()
