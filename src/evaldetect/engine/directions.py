"""A direction in the residual stream or inside a block, as a value."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from operator import index
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from jaxtyping import Float
from torch import Tensor

from evaldetect.engine.points import PARTS, Part, Point
from evaldetect.errors import InputError
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.promptset import PromptSet
from evaldetect.storage.files import PathLike, open_tensors, read_tensor, write_tensors

BASIS = "huggingface"


@dataclass(frozen=True)
class Means:
    """Where one arm sits along a direction, on each kind of token."""

    prompt: float
    last: float
    reply: float


class Calibrates(Protocol):
    def calibrate(self, directions: Sequence[Direction], prompts: PromptSet) -> list[Direction]: ...


@dataclass(frozen=True, eq=False)
class Direction:
    """A vector at the output of block `layer`, or in another `part` of it.

    `layer` may be a TransformerLens hook name. Along a fitted direction, positive means eval.
    """

    vector: Float[Tensor, " d_model"]
    layer: int
    _: KW_ONLY
    part: Part = "residual"
    dual: Float[Tensor, " d_model"] | None = None  # measures it, for an oblique projection
    eval: Means | None = None
    deploy: Means | None = None
    basis: str = BASIS  # anything else marks a vector from folded or centered weights
    origin: Mapping[str, Any] = field(default_factory=dict)  # model, site, template, families

    def __post_init__(self) -> None:
        vector = torch.as_tensor(self.vector).detach().to("cpu", torch.float32, copy=True)
        if vector.ndim != 1:
            raise InputError(f"A direction is one vector; this has shape {tuple(vector.shape)}.")
        if not vector.isfinite().all() or not vector.any():
            raise InputError("A direction must be finite and not all zeros.")
        object.__setattr__(self, "vector", vector)
        layer: Any = self.layer
        point = Point.named(layer) if isinstance(layer, str) else Point(index(layer), self.part)
        object.__setattr__(self, "layer", point.layer)
        object.__setattr__(self, "part", point.part)
        if self.part not in PARTS:
            raise unknown("part", self.part, PARTS)
        if self.dual is not None:
            object.__setattr__(self, "dual", torch.as_tensor(self.dual).detach().to(vector).clone())
            if self.dual.shape != vector.shape or not self.gauge.isfinite().all():
                raise InputError(
                    "A dual must have its vector's width, and not be orthogonal to it."
                )

    @property
    def point(self) -> Point:
        return Point(self.layer, self.part)

    @property
    def hook_name(self) -> str:
        """Where TransformerLens has this activation."""
        return self.point.hook_name

    @property
    def gauge(self) -> Float[Tensor, " d_model"]:
        """`h @ gauge` is how far along this direction `h` lies."""
        return self.unit if self.dual is None else self.dual / (self.dual @ self.unit)

    @property
    def unit(self) -> Float[Tensor, " d_model"]:
        return torch.nn.functional.normalize(self.vector, dim=0)

    @property
    def distance(self) -> float:
        """How far eval lies from deploy along this direction, at the last prompt token."""
        return self.means("eval").last - self.means("deploy").last

    @property
    def only_site(self) -> str | None:
        """Where a probe's means were measured, unless each kind of token has since got its own."""
        means, site = self.deploy, self.origin.get("site")
        is_one = means is not None and means.prompt == means.last == means.reply
        return site if is_one and site != "prompt" else None

    def means(self, label: str) -> Means:
        means = self.eval if label == "eval" else self.deploy
        if means is None:
            raise InputError(
                "This direction has no eval and deploy means. Use "
                "direction.calibrate(model, prompts), or steer with raw=True."
            )
        return means

    def calibrate(self, model: Calibrates, prompts: PromptSet) -> Direction:
        """A copy with this model's eval and deploy means on prompt, last and reply tokens."""
        return model.calibrate([self], prompts)[0]

    def save(self, path: PathLike) -> None:
        write_tensors(Path(path), "direction", {"vector": self.vector}, self.header())

    @classmethod
    def load(cls, path: PathLike, *, layer: Any = None, key: str | None = None) -> Self:
        """A saved direction or, given its `layer`, a vector from any safetensors or .npy file.

        `key` picks one of several tensors.
        """
        if layer is not None or key is not None:
            if layer is None:
                raise InputError("A plain tensor does not say where it belongs. Pass layer= too.")
            vector = read_tensor(Path(path), key).squeeze()
            return cls(vector, layer, origin={"file": Path(path).name})
        with open_tensors(Path(path), "direction") as (file, header):
            return cls.from_header(file.get_tensor("vector"), header)

    def header(self) -> dict[str, Any]:
        """All but the vector, as JSON."""
        means = {"eval": self.eval, "deploy": self.deploy}
        return {
            "layer": self.layer,
            "part": self.part,
            "dual": None if self.dual is None else self.dual.tolist(),
            "basis": self.basis,
            "origin": json.loads(json.dumps(dict(self.origin), default=str)),
            "means": {label: asdict(value) for label, value in means.items() if value},
        }

    @classmethod
    def from_header(cls, vector: Tensor, header: Mapping[str, Any]) -> Self:
        means = {label: Means(**value) for label, value in header["means"].items()}
        named = {name: header[name] for name in ("layer", "part", "dual", "basis", "origin")}
        return cls(vector, **named, eval=means.get("eval"), deploy=means.get("deploy"))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Direction)
            and self.header() == other.header()
            and torch.equal(self.vector, other.vector)
        )

    def __hash__(self) -> int:
        return hash((self.layer, self.vector.numpy().tobytes()))

    def __repr__(self) -> str:
        distance = f"distance={self.distance:.3g}" if self.eval and self.deploy else "uncalibrated"
        part = f", part={self.part!r}" * (self.part != "residual")
        return f"Direction(layer={self.layer}{part}, width={len(self.vector)}, {distance})"
