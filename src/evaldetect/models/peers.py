"""The Hugging Face module inside a TransformerLens or nnsight model. Neither is imported."""

from typing import Any

from evaldetect.errors import InputError


def comes_from(model: object, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def unwrapped(model: Any) -> tuple[Any, Any]:
    """The module, and the tokenizer if the wrapper has one."""
    if comes_from(model, "transformer_lens"):
        if getattr(model, "_weights_processed", False):
            raise InputError(
                "This TransformerLens model's weights were folded or centered, which puts its "
                "residual stream in another basis. Boot it again without process_weights, or use "
                "enable_compatibility_mode(no_processing=True)."
            )
        return getattr(model, "original_model", model), getattr(model, "tokenizer", None)
    if comes_from(model, "nnsight"):
        if model._edits:
            raise InputError(
                "This nnsight model has edits of its own, which act only inside a trace. Use the "
                "unedited model, or ed.capture_traced."
            )
        if not getattr(model, "dispatched", True):
            model.dispatch()  # as its first trace would
        return model._module, getattr(model, "tokenizer", None)
    return model, None
