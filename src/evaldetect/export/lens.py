"""An edit as TransformerLens hooks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from evaldetect.engine.batches import BatchEdit
from evaldetect.engine.edits import Edit, as_edit
from evaldetect.engine.points import Point
from evaldetect.errors import InputError, require_extra
from evaldetect.models.loading import load
from evaldetect.models.peers import comes_from


def lens_hooks(bridge: Any, edit: Edit, prompt: Any) -> list[tuple[str, Callable[..., Tensor]]]:
    """`fwd_hooks` for `run_with_hooks`, or for `bridge.hooks` around `generate`.

    `prompt` is the prompts' length in tokens or, if they are padded, their attention mask.
    """
    require_extra("transformer_lens", "lens", "Making TransformerLens hooks")
    if not comes_from(bridge, "transformer_lens"):
        raise InputError(f"This takes a TransformerBridge, not a {type(bridge).__name__}.")
    apply = BatchEdit(load(bridge).arms(as_edit(edit))[0], prompt)

    def at(point: Point) -> Callable[..., Tensor]:
        return lambda activation, hook: apply(point, activation)

    return [(point.hook_name, at(point)) for point in apply.points]
