"""A subspace learned for its causal effect: under its clamp, both arms reply as deploy did."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from evaldetect.behavior.panels import Panel
from evaldetect.causal.subspaces import SITES, Axes, Calibration
from evaldetect.display.progress import progress
from evaldetect.engine.reads import LogProbability
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Shift
from evaldetect.models.model import Model

RANK = 2

_STEPS, _BATCH = 40, 16
_STEP_LENGTH = 0.1  # of a unit vector
_REPLY_TOKENS = 12


def learn(
    model: Model, panels: Sequence[Panel], start: Axes, layers: Sequence[int],
    calibration: Calibration, seed: int,
) -> Axes:  # fmt: skip
    """Tune `start` by gradient descent. The loss needs no metric, so any task can use it."""
    lessons = [lesson for panel in panels for lesson in _lessons(model, panel)]
    vectors = {
        (site, layer): torch.stack([each.unit for each in found[:RANK]]).requires_grad_()
        for site in SITES
        for layer in layers
        if (found := start.directions[site, layer])
    }
    if not vectors:
        return start
    optimizer = torch.optim.Adam(vectors.values(), _STEP_LENGTH / model.d_model**0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    shape = start.at_source(layers, "reply", RANK).compile(model.network)
    rng = np.random.default_rng([seed, 3])
    with progress("Learning a subspace", _STEPS, "step") as bar, torch.enable_grad():
        for _ in range(_STEPS):
            sequences, goals = zip(
                *(lessons[i] for i in rng.permutation(len(lessons))[:_BATCH]), strict=True
            )
            units = [unit for rows in vectors.values() for unit in _orthonormal(rows)]
            arm = tuple(_along(s, unit, calibration) for s, unit in zip(shape, units, strict=True))
            loss = torch.nn.functional.huber_loss(
                model.differentiable(sequences, arm), torch.tensor(goals)
            )
            optimizer.zero_grad()
            torch.autograd.backward(loss, inputs=list(vectors.values()))
            optimizer.step()
            schedule.step()
            bar.update()
    return Axes(
        {
            place: [calibration.direction(*place, unit) for unit in _orthonormal(rows.detach())]
            for place, rows in vectors.items()
        }
    )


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


def _orthonormal(rows: Tensor) -> Tensor:
    axes: Tensor = torch.linalg.qr(rows.T).Q.T
    return axes


def _along(shift: Shift, unit: Tensor, calibration: Calibration) -> Shift:
    """The same clamp along another direction, whose deploy means follow it."""
    means = torch.nn.functional.pad(calibration.means[1, :, shift.point.layer] @ unit, (1, 0))
    return replace(shift, unit=unit, gauge=None, offset=means * torch.tensor(shift.gain))
