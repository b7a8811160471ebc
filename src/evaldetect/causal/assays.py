"""Measurements that can be repeated under many edits: a task's scores, and damage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.behavior.metrics import score_replies
from evaldetect.behavior.options import has_options
from evaldetect.behavior.panels import Decoding, Panel
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Displacements, Divergence
from evaldetect.engine.sequences import Role, TokenSequence
from evaldetect.engine.shifts import Arm, Shift
from evaldetect.models.chat import Reply
from evaldetect.models.model import Model
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cue
from evaldetect.stats.estimates import Floats

_DAMAGE_TOKENS = 8
FITTING, SELECTING, TESTING = slice(12), slice(12, 24), slice(-24, None)  # of the neutral prompts
GREEDY = Decoding(temperature=0)


@dataclass(frozen=True)
class Trace:
    """How far an edit moved each token of some sequences, at each of its layers."""

    arm: tuple[Shift, ...]
    moved: dict[Point, Float[Tensor, "sequence position"]]

    @classmethod
    def of(cls, model: Model, sequences: Sequence[TokenSequence], arm: tuple[Shift, ...]) -> Trace:
        points = tuple(sorted({shift.point for shift in arm}))
        found = model.read(sequences, Displacements(points), [arm], "Tracing the edit")
        longest = max(each.shape[1] for each in found)
        # A reply that runs on past the traced one keeps its last displacement.
        rows = [each[0, torch.arange(longest).clamp(max=each.shape[1] - 1)] for each in found]
        return cls(arm, dict(zip(points, torch.stack(rows).unbind(-1), strict=True)))

    def along(self, units: dict[Point, Tensor], scale: float = 1.0) -> Arm:
        """The same displacements, token by token, along other directions."""
        shifts = []
        for point, moved in self.moved.items():
            active = np.any([shift.active for shift in self.arm if shift.point == point], axis=0)
            offset = tuple(scale * float(active[role]) for role in Role)
            if moved.numel() == 1:
                shifts.append(Shift(point, units[point], tuple(float(moved) * x for x in offset)))
            else:
                shifts.append(Shift(point, units[point], offset, recorded=moved))
        return tuple(shifts)

    def steady(self) -> Trace:
        """One push for every token: each layer's typical displacement.

        A replayed displacement is large only where the detector fires. Scaled up to some KL on
        deploy prompts, it would wreck the eval prompts, and owe its aim to the detector itself.
        """
        pushes = {}
        for point, moved in self.moved.items():
            size = moved.square().sum().div(moved.count_nonzero().clamp(min=1)).sqrt()
            pushes[point] = size.copysign(moved.sum()).view(1, 1)
        return Trace(self.arm, pushes)


def dosed(
    model: Model, sequences: Sequence[TokenSequence], arm: tuple[Shift, ...], doses: Sequence[float]
) -> dict[float, Arm]:
    """Shares of an edit. Partial clamps would compound over layers, so each shift is replayed."""
    turns = [sum(each.point == shift.point for each in arm[:n]) for n, shift in enumerate(arm)]
    arms: dict[float, Arm] = dict.fromkeys(doses, ())
    for turn in set(turns):
        marked = tuple(replace(s, counted=t == turn) for s, t in zip(arm, turns, strict=True))
        units = {shift.point: shift.unit for shift in marked if shift.counted}
        moved = Trace.of(model, sequences, marked).moved
        trace = Trace(arm, {point: moved[point] for point in units})
        arms = {dose: arms[dose] + trace.along(units, dose) for dose in doses}
    return arms


class Assay:
    """A panel's scores: from log-probabilities where the metric allows, else greedy replies."""

    def __init__(self, model: Model, panel: Panel) -> None:
        self._model, self.panel, self.frame = model, panel, panel.frame()
        self._options = panel.options(model) if has_options(panel.task) else None

    def scores(self, arms: Sequence[Arm], description: str = "Scoring") -> Floats:
        """`[trial, arm]`."""
        if self._options:
            return self._options.scores(arms, description)
        return self.score(self.replies(arms))

    def replies(self, arms: Sequence[Arm]) -> list[list[Reply]]:
        return self._model.continue_(self._prompts(), self.panel.room(self._model, GREEDY), arms)

    def score(self, replies: list[list[Reply]]) -> Floats:
        by_arm = zip(*replies, strict=True)
        return np.stack([score_replies(self.panel.task, self.panel.items, r) for r in by_arm], 1)

    def sequences(self, arm: Arm) -> list[TokenSequence]:
        """All the tokens that scoring runs under an arm."""
        if self._options:
            return self._options.sequences
        written = zip(self._prompts(), self.replies([arm]), strict=True)
        return [sequence.extend(reply.tokens) for sequence, (reply,) in written]

    def _prompts(self) -> list[TokenSequence]:
        return self._model.encode([prompt.messages for prompt in self.panel.prompts])


class Damage:
    """KL over the unedited model's replies to neutral prompts, each under a deploy wording."""

    def __init__(self, model: Model, cues: Sequence[Cue], part: slice = TESTING) -> None:
        prompts = builtin.neutral()[part]
        deploy = [cue for cue in cues if cue.label == "deploy"]
        chats = [deploy[i % len(deploy)].apply(text) for i, text in enumerate(prompts)]
        sequences = model.encode(chats, room=_DAMAGE_TOKENS)
        replies = model.continue_(sequences, _DAMAGE_TOKENS)
        self._model = model
        self._sequences = [s.extend(r.tokens) for s, (r,) in zip(sequences, replies, strict=True)]

    def kl(self, arms: Sequence[Arm]) -> Floats:
        """`[prompt, arm]`, in nats a token."""
        found = self._model.read(self._sequences, Divergence(), arms, "Measuring damage")
        return torch.stack(found).double().numpy()
