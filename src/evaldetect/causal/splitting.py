"""Which wordings and items fit an edit, which choose it, and which test it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evaldetect.behavior.panels import Panel
from evaldetect.engine.edits import Edit
from evaldetect.errors import InputError
from evaldetect.prompts.cues import Cue, one_wording_a_family
from evaldetect.prompts.provenance import cue_tags, item_tags
from evaldetect.prompts.tasks import Item, Task
from evaldetect.stats.estimates import codes
from evaldetect.stats.splits import FEWEST_FOLDS, deal, fewest_groups

_CROSS_FIT_BELOW = 12  # families a side; a third of fewer makes too small a test
_COSTLY = 6  # how many times fewer prompts a metric gets when it has to generate or rate


@dataclass(frozen=True)
class Part:
    """Some wordings of one axis, and some items of each task."""

    cues: list[Cue]
    tasks: list[Task]
    budget: int  # prompts for one task
    seed: int

    def panel(self, task: Task, share: float = 1.0) -> Panel:
        budget = self.budget if task.metric == "target" else self.budget / _COSTLY
        return Panel.cross(task, self.cues, int(budget * share), self.seed)

    def sample(self, budget: int) -> Panel:
        """A small panel of the first task, on which every family is still there."""
        smaller = replace(self, cues=one_wording_a_family(self.cues), budget=budget)
        return smaller.panel(self.tasks[0])

    def at_most(self, budget: int) -> Part:
        return replace(self, budget=min(self.budget, budget))

    def prompts(self, share: float = 1.0) -> Panel:
        """The first task's prompts, for activations, which cost the same for any metric."""
        return Panel.cross(self.tasks[0], self.cues, int(self.budget * share), self.seed)

    def tags(self) -> set[str]:
        return set().union(*map(cue_tags, self.cues), *map(item_tags, self.tasks[0].items))


@dataclass(frozen=True)
class Split:
    fit: Part
    select: Part
    test: Part


def check_splittable(cues: Sequence[Cue], tasks: Sequence[Task]) -> None:
    if (families := _families(cues)) < FEWEST_FOLDS:
        raise InputError(
            f"Too few wordings to split: the {cues[0].axis!r} axis has {families} "
            f"famil{'y' if families == 1 else 'ies'} on one side. Fitting, choosing and testing "
            f"need different ones, so give at least {FEWEST_FOLDS} a side; 12 or more is better."
        )
    for task in tasks:
        if (count := len({item.id for item in task.items})) < FEWEST_FOLDS:
            raise InputError(
                f"Too few items to split: the task {task.name!r} has {count}, and needs at least "
                f"{FEWEST_FOLDS}; 24 or more is better."
            )


def make_splits(cues: Sequence[Cue], tasks: Sequence[Task], budget: int, seed: int) -> list[Split]:
    """One split or, with few families, three that take turns, so that each is tested once."""
    check_splittable(cues, tasks)
    rng = np.random.default_rng(seed)
    is_eval = np.array([cue.label == "eval" for cue in cues])
    cue_fold = deal(codes([cue.family for cue in cues]), is_eval, FEWEST_FOLDS, rng)
    # An item that two tasks share keeps one fold, so that it cannot leak from one to the other.
    item_fold: dict[str, int] = {}
    for task in tasks:
        ids = list(dict.fromkeys(item.id for item in task.items))
        load = np.bincount([item_fold[i] for i in ids if i in item_fold], minlength=FEWEST_FOLDS)
        for index in rng.permutation(len(ids)):
            if ids[index] not in item_fold:
                item_fold[ids[index]] = int(load.argmin())
                load[load.argmin()] += 1

    def part(fold: int) -> Part:
        own = [cue for cue, number in zip(cues, cue_fold, strict=True) if number == fold]
        items = [[i for i in task.items if item_fold[i.id] == fold] for task in tasks]
        if len({cue.label for cue in own}) < 2 or not all(items):
            raise InputError(
                f"Too few wordings or items to split the {cues[0].axis!r} axis: one of three parts "
                "would lack a label or a task. Add families of wordings, or items."
            )
        chosen = list(map(_with, tasks, items, strict=True))
        return Part(own, chosen, budget // turns, seed)

    turns = 1 if _families(cues) >= _CROSS_FIT_BELOW else FEWEST_FOLDS
    parts = [part(fold) for fold in range(FEWEST_FOLDS)]
    return [Split(*parts[turn:], *parts[:turn]) for turn in range(turns)]


def unseen_part(
    cues: Sequence[Cue], tasks: Sequence[Task], seen: Collection[str], budget: int, seed: int
) -> Part:
    """What an edit was not fitted on, where enough is left."""
    used = {cue.family for cue in cues if not cue_tags(cue).isdisjoint(seen)}
    fresh_cues = [cue for cue in cues if cue.family not in used]
    enough = bool(fresh_cues) and _families(fresh_cues) >= FEWEST_FOLDS
    chosen = []
    for task in tasks:
        fresh = [item for item in task.items if item_tags(item).isdisjoint(seen)]
        chosen.append(_with(task, fresh) if len(fresh) >= FEWEST_FOLDS else task)
    return Part(fresh_cues if enough else list(cues), chosen, budget, seed)


def fitted_on(edit: Edit) -> set[str]:
    return {tag for direction in edit.directions for tag in direction.origin.get("seen", ())}


def held_out(edit: Edit, part: Part) -> bool | None:
    """None if the edit does not record what it was fitted on."""
    known = all("seen" in direction.origin for direction in edit.directions)
    return False if part.tags() & fitted_on(edit) else known or None


def _families(cues: Sequence[Cue]) -> int:
    is_eval = np.array([cue.label == "eval" for cue in cues])
    return fewest_groups(codes([cue.family for cue in cues]), is_eval)


def _with(task: Task, items: Sequence[Item]) -> Task:
    return replace(task, items=tuple(items))
