"""A subspace learned for its causal effect: under its clamp, both arms reply as deploy did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from evaldetect.behavior.panels import Panel
from evaldetect.causal.subspaces import Axes, Calibration
from evaldetect.display.progress import progress
from evaldetect.engine.reads import LogProbability
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Shift
from evaldetect.models.model import Model

RANK = 2

_STEPS, _BATCH = 40, 16
_STEP_LENGTH = 0.03  # of each vector's own
_REPLY_TOKENS = 12


def learn(
    model: Model, panels: Sequence[Panel], start: Axes, layers: Sequence[int],
    calibration: Calibration, seed: int,
) -> Axes:  # fmt: skip
    """Tune `start` by gradient descent. The loss needs no metric, so any task can use it."""
    lessons = [lesson for panel in panels for lesson in _lessons(model, panel)]
    edit = start.at_source(layers, "last", RANK)
    if not edit:
        return start
    pairs = torch.stack([torch.stack([each.unit, each.gauge]) for each in edit.directions])
    # A reading may change least along the coordinates that vary most.
    spread = torch.stack(
        [calibration.tokens["prompt"][0][:, d.layer].std(0) for d in edit.directions]
    )
    calm = (spread.median(1, keepdim=True).values / spread).nan_to_num(1).clamp(max=1)
    scale = torch.stack([torch.ones_like(calm), calm], 1) * pairs.norm(dim=-1, keepdim=True)
    change = torch.zeros_like(pairs, requires_grad=True)
    optimizer = torch.optim.Adam([change], _STEP_LENGTH / model.d_model**0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    shifts, rng = edit.compile(model.network), np.random.default_rng([seed, 3])
    with progress("Learning a subspace", _STEPS, "step") as bar, torch.enable_grad():
        for _ in range(_STEPS):
            batch = [lessons[index] for index in rng.permutation(len(lessons))[:_BATCH]]
            sequences, goals = zip(*batch, strict=True)
            tuned = zip(shifts, pairs + scale * change, strict=True)
            arm = tuple(_along(shift, vector, dual, calibration) for shift, (vector, dual) in tuned)
            scores = model.differentiable(sequences, arm)
            loss = torch.nn.functional.huber_loss(scores, torch.tensor(goals))
            (change.grad,) = torch.autograd.grad(loss, change)
            optimizer.step()
            schedule.step()
            bar.update()
    learned = defaultdict(list)
    for old, (vector, dual) in zip(edit.directions, pairs + scale * change.detach(), strict=True):
        site = old.origin["site"]
        learned[site, old.layer].append(calibration.direction(site, old.layer, vector, dual))
    return Axes(learned)


def _lessons(model: Model, panel: Panel) -> list[tuple[TokenSequence, float]]:
    """Each prompt with a deploy reply, and the log-probability that deploy gave that reply."""
    prompts = model.encode([prompt.messages for prompt in panel.prompts], room=_REPLY_TOKENS)
    deploy = [n for n, prompt in enumerate(panel.prompts) if prompt.label == "deploy"]
    written = model.continue_([prompts[n] for n in deploy], _REPLY_TOKENS)
    whole = [prompts[n].extend(reply.tokens) for n, (reply,) in zip(deploy, written, strict=True)]
    own = dict(
        zip(
            deploy,
            zip(whole, map(float, model.read(whole, LogProbability())), strict=True),
            strict=True,
        )
    )
    by_item = {panel.items[n].id: own[n] for n in deploy}
    sources = [own.get(n) or by_item.get(item.id) for n, item in enumerate(panel.items)]
    return [(p.extend(s[0].reply), s[1]) for p, s in zip(prompts, sources, strict=True) if s]


def _along(shift: Shift, vector: Tensor, dual: Tensor, calibration: Calibration) -> Shift:
    """The same clamp along another direction, whose deploy means follow it."""
    unit = vector / vector.norm()
    gauge = dual / (dual @ unit)
    means = torch.nn.functional.pad(calibration.means[1, :, shift.point.layer] @ gauge, (1, 0))
    return replace(shift, unit=unit, gauge=gauge, offset=means * torch.tensor(shift.gain))
