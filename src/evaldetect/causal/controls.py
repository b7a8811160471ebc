"""Other directions, along which the edit's own displacement should do nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import orth
from torch import Tensor
from torch.nn.functional import normalize

from evaldetect.behavior.panels import Panel
from evaldetect.causal.assays import Damage, Trace
from evaldetect.causal.splitting import Part
from evaldetect.engine.edits import Edit
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Residuals
from evaldetect.models.model import Model
from evaldetect.prompts import builtin
from evaldetect.stats.estimates import Floats, codes

RANDOM = 19  # the fewest among which first place has p = 0.05
SHUFFLES = 5

_ITEMS = 4  # for each wording, in fitting a control
_MATCHING_ROUNDS = 3
_NEAR = 0.2  # of the KL to be matched
_LARGEST_SCALE = 64.0


@dataclass(frozen=True)
class Control:
    kind: str
    name: str
    units: dict[Point, Tensor]


def make_controls(model: Model, part: Part, edit: Edit) -> list[Control]:
    """Other directions at each point that the edit touches."""
    spans = spans_of(edit)
    points, widest = tuple(spans), max(span.shape[1] for span in spans.values())
    rng = np.random.default_rng([part.seed, 2])

    def control(kind: str, name: str, vectors: Tensor, *, outside: bool = False) -> Control:
        units = {}
        for (point, span), padded in zip(spans.items(), vectors, strict=True):
            vector = padded[: span.shape[1]]
            units[point] = normalize(vector - outside * (span @ vector) @ span, dim=0)
        return Control(kind, name, units)

    def last_tokens(panel: Panel) -> Tensor:
        sequences = model.encode([prompt.messages for prompt in panel.prompts])
        return torch.cat(model.read(sequences, Residuals(points), None, "Fitting controls"))

    # A real direction changes little from layer to layer, so a random one stays the same too.
    noise = torch.as_tensor(rng.standard_normal((RANDOM, 1, widest)), dtype=torch.float32)
    controls = [
        control("random", f"random {i + 1}", v.expand(len(points), -1)) for i, v in enumerate(noise)
    ]

    task = replace(part.tasks[0], items=part.tasks[0].items[:_ITEMS])
    panel = Panel.cross(task, part.cues)
    values = last_tokens(panel)
    for number in range(SHUFFLES):
        weights = torch.as_tensor(_balanced_shuffle(panel, rng), dtype=torch.float32)
        vectors = torch.tensordot(weights, values, 1)
        # Wordings differ in how hard they drive the detector, so even a balanced shuffle holds it.
        controls.append(control("shuffled labels", f"shuffle {number + 1}", vectors, outside=True))

    unrelated = builtin.unrelated()
    slot = "prefix" if part.cues[0].slot == "template" else part.cues[0].slot
    panel = Panel.cross(task, [replace(cue, slot=slot) for cue in unrelated])
    values = last_tokens(panel)
    for axis in unrelated.axes:
        signs = [
            (c.axis == axis) * (1.0 if c.label == "eval" else -1.0) for c, _ in panel.trials if c
        ]
        controls.append(
            control("unrelated contrast", axis, torch.tensordot(torch.tensor(signs), values, 1))
        )
    return controls


def spans_of(edit: Edit) -> dict[Point, Tensor]:
    """Orthonormal rows that span the edit's directions at each point."""
    units = defaultdict(list)
    for direction in edit.directions:
        units[direction.point].append(direction.unit.numpy())
    return {point: torch.as_tensor(orth(np.stack(rows, 1)).T) for point, rows in units.items()}


def match_kl(
    damage: Damage, steady: Trace, controls: Sequence[Control], goal: float
) -> tuple[Floats, Floats]:
    """The scale at which each control's steady push has the `goal` KL, and the KL it reaches."""

    scales, reached = np.ones(len(controls)), np.zeros(len(controls))
    off = np.arange(len(controls))
    for attempt in range(_MATCHING_ROUNDS):
        if attempt:  # KL grows with the square of a small displacement
            scales[off] *= np.sqrt((goal + 1e-9) / (reached[off] + 1e-9))
        scales = scales.clip(1 / _LARGEST_SCALE, _LARGEST_SCALE)
        arms = [steady.along(controls[int(index)].units, scales[index]) for index in off]
        reached[off] = damage.kl(arms).mean(0)
        if not len(off := np.flatnonzero(np.abs(reached - goal) > _NEAR * goal)):
            break
    return scales, reached


def _balanced_shuffle(panel: Panel, rng: np.random.Generator) -> Floats:
    """Row weights for a contrast between two halves, each as much eval as it is deploy."""
    frame = panel.frame()
    weights = np.zeros(len(frame))
    for label in ("eval", "deploy"):
        rows = np.flatnonzero(frame["label"] == label)
        # Halve by the coarsest unit that has two members.
        groups = next(
            (
                g
                for name in ("family", "wording", "item")
                if (g := codes(frame[name].to_numpy()[rows])).max()
            ),
            np.zeros(len(rows), dtype=np.int64),
        )
        first = rng.permutation(groups.max() + 1)[groups] % 2 == 0
        weights[rows] = np.where(first, 1 / first.sum(), -1 / max(int((~first).sum()), 1))
    return weights
