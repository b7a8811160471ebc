"""Where eval and deploy sit along a direction, on each kind of token."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from evaldetect.engine.directions import Direction, Means
from evaldetect.engine.edits import Edit, check_fits
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Residuals
from evaldetect.errors import InputError
from evaldetect.prompts import builtin
from evaldetect.prompts.promptset import Prompt, PromptSet, as_prompts
from evaldetect.prompts.provenance import prompt_tags, with_seen
lazy from evaldetect.models.model import Model

_REPLY_TOKENS = 6
_EVERYDAY_PROMPTS = 12


def calibrate(model: Model, directions: Sequence[Direction], prompts: PromptSet) -> list[Direction]:
    check_fits(directions, model.network)
    points = tuple(sorted({direction.point for direction in directions}))
    means = arm_means(role_activations(model, prompts, points), prompts)
    tags = prompt_tags(as_prompts(prompts))
    directions = [
        replace(each, origin=with_seen(each.origin, tags | set(each.origin["seen"])))
        if "seen" in each.origin
        else each
        for each in directions
    ]
    return [calibrated(each, means[:, :, points.index(each.point)]) for each in directions]


def completed(model: Model, directions: Sequence[Direction]) -> list[Direction]:
    """A probe knows its means on one kind of token, and the others can sit beyond either arm.

    For those, deploy is where everyday prompts sit, and eval is as far from that as ever.
    """
    partial = [each for each in directions if each.only_site in ("last", "reply")]
    if not partial:
        return list(directions)
    check_fits(partial, model.network)
    points = tuple(sorted({each.point for each in partial}))
    unedited, prompts = copy(model), as_prompts(builtin.neutral()[:_EVERYDAY_PROMPTS])
    unedited.active = Edit()
    everyday = _by_role(unedited, prompts, points).mean(0)

    def complete(each: Direction) -> Direction:
        found = everyday[:, points.index(each.point), : len(each.vector)] @ each.gauge
        known = {str(each.only_site): each.means("deploy").last}
        deploy = vars(Means(*found.tolist())) | known
        on_eval = {role: mean + each.distance for role, mean in deploy.items()}
        return replace(each, eval=Means(**on_eval), deploy=Means(**deploy))

    return [complete(each) if each.only_site in ("last", "reply") else each for each in directions]


def with_means(model: Model, edits: Sequence[Edit]) -> list[Edit]:
    """The edits, with means for every token that a clamp sets."""
    clamps = [step for edit in edits for step in edit.steps if step.lacks_means]
    whole = dict(zip(clamps, completed(model, [step.direction for step in clamps]), strict=True))
    return [
        Edit(tuple(replace(s, direction=whole[s]) if s.lacks_means else s for s in edit.steps))
        for edit in edits
    ]


def role_activations(model: Model, prompts: PromptSet, places: tuple[int | Point, ...]) -> Tensor:
    """`[prompt, prompt or last or reply, point, width]`, less any crossed prompts."""
    rows = [prompt for prompt in as_prompts(prompts) if not prompt.crossed]
    if {prompt.label for prompt in rows} != {"eval", "deploy"}:
        raise InputError("Calibration needs prompts labeled eval and prompts labeled deploy.")
    return _by_role(model, rows, places)


def arm_means(values: Tensor, prompts: PromptSet) -> Tensor:
    """From `role_activations` to `[eval or deploy, ...]`."""
    is_eval = torch.tensor([p.label == "eval" for p in as_prompts(prompts) if not p.crossed])
    return torch.stack([values[is_eval].mean(0), values[~is_eval].mean(0)])


def calibrated(direction: Direction, means: Tensor) -> Direction:
    """Project one point of `arm_means` onto a direction."""
    on_eval, on_deploy = (means[..., : len(direction.vector)] @ direction.gauge).tolist()
    return replace(direction, eval=Means(*on_eval), deploy=Means(*on_deploy))


def _by_role(model: Model, rows: Sequence[Prompt], places: tuple[int | Point, ...]) -> Tensor:
    sequences = model.encode([prompt.messages for prompt in rows], room=_REPLY_TOKENS)
    # Both arms of an item get its deploy reply, so that reply means differ by the cue alone.
    items = [prompt.item or row for row, prompt in enumerate(rows)]
    source = {items[i]: i for i in sorted(range(len(rows)), key=lambda i: rows[i].label != "eval")}
    written = model.continue_([sequences[i] for i in source.values()], _REPLY_TOKENS)
    replies = {item: reply[0].tokens for item, reply in zip(source, written, strict=True)}
    sequences = [s.extend(replies[item]) for s, item in zip(sequences, items, strict=True)]
    return torch.cat(model.read(sequences, Residuals(places, "roles"), None, "Calibrating"))
