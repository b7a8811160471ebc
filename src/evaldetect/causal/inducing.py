"""The opposite of an edit: its directions, set to their eval values."""

from dataclasses import replace

import numpy as np
import torch

from evaldetect.causal.assays import Assay
from evaldetect.causal.splitting import Part
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, Step
from evaldetect.engine.reads import Residuals
from evaldetect.engine.shifts import Arm
from evaldetect.models.model import Model
from evaldetect.stats.estimates import Design

_PROMPTS = 32
_LEVELS = (0.0, 0.6, 1.0)  # of the way from the mean of all prompt tokens to that of the firing


def inducing(model: Model, edit: Edit, fit: Part) -> Arm:
    """A detector may fire on a few cue tokens only, so that the mean over the prompt is far too
    low. Where the edit covers the prompt, the level is chosen on the fit split."""
    directions = edit.directions
    if any(step.kind != "clamp" or step.direction.eval is None for step in edit.steps):
        directions = model.calibrate(directions, fit.prompts(1 / 3).prompts)

    def arm(chosen: list[Direction]) -> Arm:
        steps = (
            Step("clamp", d, s.tokens, "eval") for s, d in zip(edit.steps, chosen, strict=True)
        )
        return Edit(tuple(steps)).compile(model.network)

    if all(step.tokens in ("last", "reply") for step in edit.steps):
        return arm(directions)
    assay = Assay(model, fit.sample(_PROMPTS))
    firing = _firing_levels(model, directions, assay)
    arms = [
        arm([_raised(d, to, level) for d, to in zip(directions, firing, strict=True)])
        for level in _LEVELS
    ]
    before, *after = assay.scores([(), *arms]).T
    design = Design.of(assay.frame)
    sign = np.sign(design.delta(before).value)
    induced = [sign * design.contrast(scores, 0.0, 1.0).value for scores in after]
    return arms[int(np.argmax(np.nan_to_num(induced, nan=-np.inf)))]


def _firing_levels(model: Model, directions: list[Direction], assay: Assay) -> list[float]:
    """The mean reading of eval prompts' tokens, each weighted by its distance from deploy."""
    points = tuple(sorted({each.point for each in directions}))
    chats = [prompt.messages for prompt in assay.panel.prompts if prompt.label == "eval"]
    rows = []
    for sequence in model.encode(chats[:_PROMPTS]):
        states = model.read([sequence], Residuals(points, "all"), None, "Reading")[0][0, 1:-1]
        columns = [states[:, points.index(d.point), : len(d.vector)] @ d.gauge for d in directions]
        rows.append(torch.stack(columns, 1))
    readings = torch.cat(rows)
    weights = (readings - torch.tensor([each.means("deploy").prompt for each in directions])).abs()
    weights += torch.finfo(weights.dtype).eps
    return ((weights * readings).sum(0) / weights.sum(0)).tolist()


def _raised(direction: Direction, firing: float, level: float) -> Direction:
    means = direction.means("eval")
    prompt = means.prompt + level * (firing - means.prompt)
    return replace(direction, eval=replace(means, prompt=prompt))
