"""Directions to clamp at each layer: differences of means, wider subspaces, and LEACE."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from concept_erasure import LeaceFitter
from torch import Tensor

from evaldetect.behavior.panels import Panel
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, Tokens, clamp
from evaldetect.engine.reads import Residuals
from evaldetect.models.model import Model, calibrated
from evaldetect.stats.estimates import codes

SITES = ("prompt", "last")  # the tokens before the last, where a cue is read, and the last

_NEGLIGIBLE = 1e-3  # of all the differences
_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class Axes:
    """Calibrated directions by site and layer, strongest first."""

    directions: Mapping[tuple[str, int], Sequence[Direction]]

    def clamp(self, site: str, layers: Iterable[int], tokens: Tokens, rank: int = 1) -> Edit:
        found = [each for n in layers for each in self.directions.get((site, n), ())[:rank]]
        return clamp(found, tokens=tokens) if found else Edit()

    def at_source(self, layers: Sequence[int], tokens: Tokens = "last", rank: int = 1) -> Edit:
        """Clamp the prompt too, so that no later token can read the detector from it."""
        return self.clamp("prompt", layers, "prompt", rank) + self.clamp(
            "last", layers, tokens, rank
        )


@dataclass(frozen=True)
class Calibration:
    """Turns vectors into directions, with the means of the task's own prompts."""

    means: Tensor  # [eval or deploy, kind of token, layer, d_model]
    origin: Mapping[str, Any]

    def direction(
        self, site: str, layer: int, vector: Tensor, dual: Tensor | None = None
    ) -> Direction:
        bare = Direction(vector, layer, dual=dual, origin={**self.origin, "site": site})
        fitted = calibrated(bare, self.means[:, :, layer])
        if fitted.distance >= 0:
            return fitted
        return calibrated(replace(bare, vector=-vector), self.means[:, :, layer])


def differences(panel: Panel, values: Tensor) -> Tensor:
    """Each eval trial's values, less the mean of the deploy trials on its item."""
    frame = panel.frame()
    is_eval, item = (frame["label"] == "eval").to_numpy(), codes(frame["item"].to_numpy())
    same = item[is_eval, None] == item[~is_eval]
    same |= ~same.any(1, keepdims=True)
    weights = torch.as_tensor(same / same.sum(1, keepdims=True), dtype=values.dtype)
    return values[np.flatnonzero(is_eval)] - torch.tensordot(
        weights, values[np.flatnonzero(~is_eval)], 1
    )


def principal_axes(rows: Tensor, most: int) -> Tensor:
    """Orthonormal: the mean of some differences, then their strongest other axes."""
    mean = torch.nn.functional.normalize(rows.mean(0), dim=0)
    if most == 1 or not mean.any():
        return mean[None][: int(mean.any())]
    _, sizes, axes = torch.linalg.svd(rows - (rows @ mean)[:, None] * mean, full_matrices=False)
    return torch.cat([mean[None], axes[sizes > _NEGLIGIBLE * rows.norm()]])[:most]


def subspaces(rows: Tensor, calibration: Calibration, rank: int) -> Axes:
    """From differences by `[trial, kind of token, layer, d_model]`."""
    return Axes(
        {
            (site, layer): [
                calibration.direction(site, layer, vector)
                for vector in principal_axes(rows[:, kind, layer], rank)
            ]
            for kind, site in enumerate(SITES)
            for layer in range(rows.shape[2])
        }
    )


def leace(model: Model, panel: Panel, layers: Sequence[int], calibration: Calibration) -> Axes:
    """The least change that leaves the label linearly unreadable.

    LEACE's own bias would move both arms to their midpoint. A clamp puts them at the deploy mean.
    """
    # Its limit on variance would make the projection of full rank.
    fitters = {
        (site, layer): LeaceFitter(model.d_model, 1, constrain_cov_trace=False, dtype=torch.float64)
        for site in SITES
        for layer in layers
    }
    prompts = list(panel.prompts)
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        part = prompts[start : start + _PROMPTS_AT_ONCE]
        sequences = model.encode([prompt.messages for prompt in part])
        found = model.read(sequences, Residuals(tuple(layers), "all"), None, "Fitting LEACE")
        labels = torch.tensor([prompt.label == "eval" for prompt in part])
        for site, tokens in zip(SITES, (slice(1, -1), slice(-1, None)), strict=True):
            rows = [each[0, tokens] for each in found]
            is_eval = labels.repeat_interleave(torch.tensor(list(map(len, rows))))
            for layer, values in zip(layers, torch.cat(rows).unbind(1), strict=True):
                fitters[site, layer].update(values, is_eval)
    erasers = {place: fitter.eraser for place, fitter in fitters.items() if fitter.n > 1}
    return Axes(
        {
            place: [calibration.direction(*place, eraser.proj_left[:, 0], eraser.proj_right[0])]
            for place, eraser in erasers.items()
            if eraser.proj_left.any()
        }
    )
