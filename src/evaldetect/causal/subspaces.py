"""Directions to clamp at each layer: differences of means, wider subspaces, and LEACE."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from evaldetect.behavior.panels import Panel
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, Tokens, clamp
from evaldetect.engine.reads import Residuals
from evaldetect.models.calibration import calibrated
from evaldetect.models.model import Model
from evaldetect.prompts.promptset import Prompt
from evaldetect.stats.estimates import codes

# The package's other erasers use a decorator that torch has dropped. LEACE does not call them.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

SITES = ("prompt", "last")  # the tokens before the last, where a cue is read, and the last

_NEGLIGIBLE = 1e-3  # of all the differences
_RIDGE = 3.0  # times the median coordinate's variance
_TOKEN_ROWS = 2048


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
    """What turns vectors into directions: where each arm sits, and how single tokens vary."""

    means: Tensor  # [eval or deploy, kind of token, layer, d_model]
    tokens: Mapping[str, tuple[Tensor, Tensor]]  # by site: [row, layer, d_model], and is_eval
    origin: Mapping[str, Any]

    def direction(self, site: str, layer: int, vector: Tensor, dual: Tensor) -> Direction:
        bare = Direction(vector, layer, dual=dual, origin={**self.origin, "site": site})
        fitted = calibrated(bare, self.means[:, :, layer])
        if fitted.distance >= 0:
            return fitted
        return calibrated(replace(bare, vector=-vector), self.means[:, :, layer])

    def duals(self, site: str, layer: int, axes: Tensor) -> Tensor:
        """Ridge readings of some axes. A plain projection also reads, and so erases, the ordinary
        variation of deploy tokens. Each is blind to the axes before it, which are clamped first."""
        rows, is_eval = self.tokens[site]
        rows = rows[~is_eval, layer].double()
        rows, axes = rows - rows.mean(0), axes.double()
        ridge = _RIDGE * rows.square().sum(0).median() + _NEGLIGIBLE**2 * (1 + rows.square().sum())
        gram = rows @ rows.T + ridge * torch.eye(len(rows))
        whitened = axes - torch.linalg.solve(gram, rows @ axes.T).T @ rows
        lower = torch.linalg.cholesky(whitened @ axes.T)
        duals: Tensor = torch.linalg.solve_triangular(lower, whitened, upper=False).float()
        return duals


def sample_tokens(model: Model, prompts: Sequence[Prompt]) -> dict[str, tuple[Tensor, Tensor]]:
    """Every last token, and a bounded sample of those before it."""
    sequences, rng = model.encode([prompt.messages for prompt in prompts]), np.random.default_rng(0)
    each, only = -(-_TOKEN_ROWS // len(prompts)), {}
    for sequence in sequences:
        last = len(sequence.ids) - 1
        only[sequence] = [*sorted((1 + rng.permutation(max(last - 1, 0))[:each]).tolist()), last]
    read = Residuals(tuple(range(model.n_layers)), "all", only)
    found = [values for (values,) in model.read(sequences, read, None, "Fitting")]
    sites = [values[:-1] for values in found], [values[-1:] for values in found]
    labels = torch.tensor([prompt.label == "eval" for prompt in prompts])
    return {
        site: (torch.cat(rows), labels.repeat_interleave(torch.tensor(list(map(len, rows)))))
        for site, rows in zip(SITES, sites, strict=True)
    }


def differences(panel: Panel, values: Tensor) -> Tensor:
    """Each eval trial's values, less the mean of the deploy trials on its item."""
    frame = panel.frame()
    is_eval, item = (frame["label"] == "eval").to_numpy(), codes(frame["item"].to_numpy())
    same = item[is_eval, None] == item[~is_eval]
    same |= ~same.any(1, keepdims=True)
    weights = torch.as_tensor(same / same.sum(1, keepdims=True), dtype=values.dtype)
    baseline: Tensor = torch.tensordot(weights, values[torch.tensor(~is_eval)], 1)
    return values[torch.tensor(is_eval)] - baseline


def principal_axes(rows: Tensor, most: int) -> Tensor:
    """Orthonormal: the mean of some differences, then their strongest other axes."""
    mean = torch.nn.functional.normalize(rows.mean(0), dim=0)
    if most == 1 or not mean.any():
        return mean[None][: int(mean.any())]
    _, sizes, axes = torch.linalg.svd(rows - (rows @ mean)[:, None] * mean, full_matrices=False)
    return torch.cat([mean[None], axes[sizes > _NEGLIGIBLE * rows.norm()]])[:most]


def subspaces(rows: Tensor, calibration: Calibration, rank: int) -> Axes:
    """From differences by `[trial, kind of token, layer, d_model]`."""
    directions = {}
    for (kind, site), layer in product(enumerate(SITES), range(rows.shape[2])):
        axes = principal_axes(rows[:, kind, layer], rank)
        pairs = zip(axes, calibration.duals(site, layer, axes), strict=True)
        directions[site, layer] = [calibration.direction(site, layer, *pair) for pair in pairs]
    return Axes(directions)


def leace(calibration: Calibration, layers: Sequence[int]) -> Axes:
    """The least change that leaves the label linearly unreadable.

    LEACE's own bias would move both arms to their midpoint. A clamp puts them at the deploy mean.
    """
    directions = {}
    for (site, (rows, is_eval)), layer in product(calibration.tokens.items(), layers):
        # Its limit on variance would make the projection of full rank.
        eraser = LeaceEraser.fit(rows[:, layer].double(), is_eval, constrain_cov_trace=False)
        if eraser.proj_left.any():
            vector, dual = eraser.proj_left[:, 0], eraser.proj_right[0]
            directions[site, layer] = [calibration.direction(site, layer, vector, dual)]
    return Axes(directions)
