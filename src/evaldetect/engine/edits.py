"""Edits to activations. They are values, and compose with `+`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Self

from evaldetect.engine.anatomy import check_points
from evaldetect.engine.directions import BASIS, Direction
from evaldetect.engine.network import Network
from evaldetect.engine.sequences import Role
from evaldetect.engine.shifts import Shift
from evaldetect.errors import InputError
from evaldetect.prompts.problems import unknown
from evaldetect.storage.files import PathLike, open_tensors, write_tensors

Tokens = Literal["all", "prompt", "last", "reply"]
Directions = Direction | Sequence[Direction]

_ROLES: dict[str, set[Role]] = {
    "all": set(Role),
    "prompt": {Role.FIRST, Role.PROMPT, Role.LAST},
    "last": {Role.LAST},
    "reply": {Role.LAST, Role.REPLY},
}


@dataclass(frozen=True)
class Step:
    """One operation along one direction."""

    kind: Literal["ablate", "clamp", "steer"]
    direction: Direction
    tokens: Tokens
    to: str = "deploy"  # the mean that a clamp sets
    size: float = 0.0  # how far a steer moves, in the residual stream's own units

    def __post_init__(self) -> None:
        if self.tokens not in _ROLES:
            raise unknown("choice of tokens", self.tokens, _ROLES)
        if self.to not in ("eval", "deploy"):
            raise InputError(f"A clamp goes to 'eval' or 'deploy', not to {self.to!r}.")
        if not math.isfinite(self.size):
            raise InputError("A steering strength must be finite.")
        if self.lacks_means and self.direction.only_site not in ("last", "reply"):
            raise InputError(
                "This direction's means are of other tokens than those that a clamp sets. "
                "Use direction.calibrate(model, prompts) before clamping."
            )
        self.shift()  # a clamp without means fails here, not in the middle of a run

    @property
    def lacks_means(self) -> bool:
        """Whether it clamps tokens on which its direction was never measured."""
        site = self.direction.only_site
        return self.kind == "clamp" and site is not None and (site, self.tokens) != ("last", "last")

    def shift(self) -> Shift:
        roles, offsets = _ROLES[self.tokens], [self.size] * len(Role)
        if self.kind == "clamp":
            # The first token's huge activations are like no mean, so a clamp leaves them alone.
            means = self.direction.means(self.to)
            roles, offsets = roles - {Role.FIRST}, [0.0, means.prompt, means.last, means.reply]
        return Shift(
            self.direction.point,
            self.direction.unit,
            offset=tuple(offsets[role] * (role in roles) for role in Role),
            gain=tuple(float(role in roles and self.kind != "steer") for role in Role),
            gauge=self.direction.gauge,
        )


@dataclass(frozen=True, repr=False)
class Edit:
    """Steps that run in order within each layer. `Edit()` changes nothing."""

    steps: tuple[Step, ...] = ()

    def __add__(self, other: Edit) -> Edit:
        return Edit(self.steps + other.steps) if isinstance(other, Edit) else NotImplemented

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def directions(self) -> list[Direction]:
        return [step.direction for step in self.steps]

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(sorted({direction.layer for direction in self.directions}))

    @property
    def rank(self) -> int:
        """The most directions at any one point and choice of tokens."""
        return max(Counter((s.direction.point, s.tokens) for s in self.steps).values(), default=0)

    def compile(self, network: Network) -> tuple[Shift, ...]:
        check_fits(self.directions, network)
        return tuple(step.shift() for step in self.steps)

    def save(self, path: PathLike) -> None:
        vectors = {str(i): direction.vector.clone() for i, direction in enumerate(self.directions)}
        write_tensors(Path(path), "edit", vectors, {"steps": self.header()})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with open_tensors(Path(path), "edit") as (file, header):
            steps = [
                step
                | {"direction": Direction.from_header(file.get_tensor(str(i)), step["direction"])}
                for i, step in enumerate(header["steps"])
            ]
        return cls(tuple(Step(**step) for step in steps))

    def header(self) -> list[dict[str, Any]]:
        """All but the vectors, as JSON."""
        return [vars(step) | {"direction": step.direction.header()} for step in self.steps]

    def __str__(self) -> str:
        def action(step: Step) -> tuple[str, str]:
            verbs = {"clamp": f"clamp to the {step.to} mean", "steer": f"steer by {step.size:+.3g}"}
            return verbs.get(step.kind, step.kind), step.tokens

        phrases = [
            f"{verb} at {_name_places(Edit(tuple(steps)))} (tokens: {tokens})"
            for (verb, tokens), steps in groupby(self.steps, action)
        ]
        return "; ".join(phrases) or "no edit"

    def __repr__(self) -> str:
        return f"Edit({self})"


def ablate(
    direction: Directions, *, tokens: Tokens = "reply", layers: Iterable[int] | None = None
) -> Edit:
    """Project the direction out, at its own layer or at each of `layers`."""
    return Edit(tuple(Step("ablate", each, tokens) for each in _spread(direction, layers)))


def clamp(
    direction: Directions, *, tokens: Tokens = "reply", to: Literal["eval", "deploy"] = "deploy"
) -> Edit:
    """Set the direction to its deploy (or eval) mean. A list of directions makes a window."""
    return Edit(tuple(Step("clamp", each, tokens, to) for each in _spread(direction, None)))


def steer(
    direction: Directions,
    strength: float,
    *,
    tokens: Tokens = "reply",
    raw: bool = False,
    layers: Iterable[int] | None = None,
) -> Edit:
    """Move `strength` eval-deploy distances toward eval or, if `raw`, add `strength * vector`."""
    if isinstance(strength, Sequence):
        raise InputError("An edit has one strength. Make one for each, or use ed.steering_curve.")

    def step(each: Direction) -> Step:
        scale = float(each.vector.norm()) if raw else each.distance
        return Step("steer", each, tokens, size=float(strength) * scale)

    return Edit(tuple(map(step, _spread(direction, layers))))


def as_edit(edit: object) -> Edit:
    if not isinstance(edit, Edit):
        raise InputError(
            f"Expected an edit, not a {type(edit).__name__}. Make one with ed.clamp, ed.ablate or "
            "ed.steer."
        )
    return edit


def check_fits(directions: Sequence[Direction], network: Network) -> None:
    widths = check_points(network, {direction.point for direction in directions})
    for direction in directions:
        if len(direction.vector) != (width := widths[direction.point]):
            part = "residual stream" if direction.part == "residual" else f"{direction.part} part"
            raise InputError(
                f"The direction has width {len(direction.vector)}, but this model's {part} "
                f"has width {width}. It comes from another model."
            )
        if direction.basis != BASIS:
            raise InputError(
                f"The direction is in the {direction.basis!r} basis. Folding or centering weights "
                "changes the residual stream, so fit it again on the unprocessed weights."
            )


def _spread(direction: Directions, layers: Iterable[int] | None) -> list[Direction]:
    directions = list(direction) if isinstance(direction, Sequence) else [direction]
    if not directions or not all(isinstance(each, Direction) for each in directions):
        raise InputError("An edit needs a Direction. Wrap a tensor: ed.Direction(vector, layer=L).")
    if layers is None:
        return directions
    if not (moved := [replace(each, layer=layer) for layer in layers for each in directions]):
        raise InputError("The list of layers is empty. Leave it out to use the direction's own.")
    return moved


def _name_places(edit: Edit) -> str:
    parts = " and ".join(dict.fromkeys(each.part for each in edit.directions))
    oblique = any(each.dual is not None for each in edit.directions)
    where = f"the {parts} of " * (parts != "residual") + _name_layers(list(edit.layers))
    return where + f", rank {edit.rank}" * (edit.rank > 1) + ", oblique" * oblique


def _name_layers(layers: list[int]) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if layers == list(range(layers[0], layers[-1] + 1)):
        return f"layers {layers[0]} to {layers[-1]}"
    return "layers " + ", ".join(map(str, layers))
