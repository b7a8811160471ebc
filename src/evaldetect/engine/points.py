"""The places in a block that can be read and edited, and the components that live in them."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, get_args

from torch import nn

from evaldetect.errors import InputError

Part = Literal["embedding", "heads", "attention", "neurons", "mlp", "residual"]  # as they run
PARTS: tuple[Part, ...] = get_args(Part)

_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_ATTENTION_OUT = ("o_proj", "c_proj", "dense", "out_proj")
_MLP_OUT = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out")
_NAME = re.compile(r"L(\d+)\.(?:(ATTN|MLP)|([HN])(\d+))", re.IGNORECASE)
_KINDS: dict[str, Part] = {"H": "heads", "N": "neurons", "ATTN": "attention", "MLP": "mlp"}
_HOOKS: dict[str, Part] = {  # TransformerLens's names; the first for each part is the one we give
    "hook_resid_post": "residual", "hook_out": "residual", "hook_resid_pre": "embedding",
    "hook_in": "embedding", "attn.hook_z": "heads", "attn.o.hook_in": "heads",
    "hook_attn_out": "attention", "mlp.hook_post": "neurons", "mlp.out.hook_in": "neurons",
    "hook_mlp_out": "mlp",
}  # fmt: skip


class Point(NamedTuple):
    """A block's output, what its attention or MLP adds to that, or their inner activations.

    The embedding is the input of block 0.
    """

    layer: int
    part: Part = "residual"

    @classmethod
    def of(cls, place: int | Point) -> Point:
        return place if isinstance(place, Point) else cls(place)

    @classmethod
    def named(cls, hook: str) -> Point:
        found = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)
        if not found or found[2] not in _HOOKS:
            raise InputError(
                f"{hook!r} is not a hook that can be read or edited. Write blocks.L. and then one "
                f"of: {', '.join(_HOOKS)}."
            )
        layer, part = int(found[1]), _HOOKS[found[2]]
        return cls(layer - 1) if part == "embedding" and layer else cls(layer, part)

    @property
    def hook_name(self) -> str:
        return f"blocks.{self.layer}.{next(n for n, part in _HOOKS.items() if part == self.part)}"

    @property
    def after(self) -> int:
        """The last block whose output is known before anything happens here."""
        return self.layer - (self.part != "residual")


class Component(NamedTuple):
    """A query head, a neuron, or a whole attention layer or MLP."""

    layer: int
    part: Part
    number: int = 0

    @classmethod
    def parse(cls, name: str) -> Self:
        if not (found := _NAME.fullmatch(str(name).strip())):
            raise InputError(f"{name!r} is no component. Write L3.H5, L3.N120, L3.MLP or L3.ATTN.")
        return cls(int(found[1]), _KINDS[(found[2] or found[3]).upper()], int(found[4] or 0))

    @property
    def point(self) -> Point:
        return Point(self.layer, self.part)

    def __str__(self) -> str:
        kind = next(kind for kind, part in _KINDS.items() if part == self.part)
        return f"L{self.layer}.{kind}{self.number if len(kind) == 1 else ''}"


@dataclass(frozen=True)
class Tap:
    """The module whose input or output is a point's activation."""

    module: nn.Module
    width: int
    is_input: bool = False


def attention_of(block: nn.Module) -> nn.Module | None:
    return _child(block, *_ATTENTION)


def find_taps(block: nn.Module, width: int) -> dict[Part, Tap]:
    """What this block has: linear attention has no heads, and experts have no neurons."""
    attention, mlp = attention_of(block), _child(block, "mlp")
    merge, down = _child(attention, *_ATTENTION_OUT), _child(mlp, *_MLP_OUT)
    # Projections are preferred, because BLOOM's attention and MLP add the residual themselves.
    outputs: dict[Part, nn.Module | None] = {
        "residual": block,
        "attention": merge or _child(block, "linear_attn"),
        "mlp": down or mlp,
    }
    if norm := _child(block, "post_feedforward_layernorm"):  # Gemma and OLMo norm what they add
        outputs |= {"attention": _child(block, "post_attention_layernorm"), "mlp": norm}
    inputs: dict[Part, nn.Module | None] = {"heads": merge, "neurons": down}
    return {part: Tap(module, width) for part, module in outputs.items() if module} | {
        part: Tap(module, inner, is_input=True)
        for part, module in inputs.items()
        # GPT-2's Conv1D calls it nx.
        if module and (inner := getattr(module, "in_features", getattr(module, "nx", 0)))
    }


def _child(parent: nn.Module | None, *names: str) -> nn.Module | None:
    parent = getattr(parent, "original_component", parent)  # TransformerLens wraps every module
    children = dict(parent.named_children()) if parent else {}
    return next((children[name] for name in names if name in children), None)
