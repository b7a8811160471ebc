"""What the engine needs to know about an unmodified Hugging Face module."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import nn
from transformers.pytorch_utils import Conv1D

from evaldetect.engine.points import PARTS, Component, Part, Point, Tap, find_taps
from evaldetect.errors import InputError
from evaldetect.prompts.problems import unknown

# Packing is silently wrong on some architectures, so only those that the conformance suite holds
# equal to one-at-a-time runs are packed. All others run as padded batches.
PACKED_TYPES = frozenset(
    {
        "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo2",
        "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe",
    }
)  # fmt: skip
_ONE_WINDOW_TYPES = frozenset({"mistral", "mixtral", "phi3", "qwen3_moe"})
_WINDOW_BY_LAYER_TYPES = frozenset({"gemma2", "gemma3_text", "olmo3", "qwen2", "qwen3"})


class Network:
    """A causal language model's blocks, sizes and attention rules."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.recheck: Callable[[], object] = lambda: None  # of whatever wraps it, before each run
        self.config = module.config.get_text_config(decoder=True)
        self.head: nn.Module = module.get_output_embeddings()
        if self.head is None or module.config.is_encoder_decoder or not module.can_generate():
            raise InputError(
                f"{type(module).__name__} is not a decoder-only language model with an output "
                "head. Load it with AutoModelForCausalLM."
            )
        self.blocks = text_blocks(module, self.config.num_hidden_layers)
        self.width: int = self.config.hidden_size
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        arguments = inspect.signature(module.forward).parameters
        self.takes_positions = "position_ids" in arguments
        # Transformers 5.27 says `cache`. TransformerLens needs 5.23, which has the other name.
        self.cache_name = "cache" if "cache" in arguments else "past_key_values"
        self.takes_cache = self.cache_name in arguments and hasattr(
            self.config, "num_attention_heads"
        )
        # Padding on the left moves every token, unless positions are given or come from the mask.
        self.pads_left = self.takes_positions or self.config.model_type == "bloom"

    @property
    def device(self) -> torch.device:
        embeddings = self.module.get_input_embeddings()
        if has_offloaded_params(embeddings):
            return torch.device(embeddings._hf_hook.execution_device)
        return torch.device(embeddings.weight.device)

    @property
    def dtype(self) -> torch.dtype:
        """The activations' type: embeddings keep it even where other weights are quantized."""
        dtype: torch.dtype = self.module.get_input_embeddings().weight.dtype
        return dtype

    @property
    def attention(self) -> str:
        return str(self.config._attn_implementation)

    @property
    def packable(self) -> bool:
        return (
            self.config.model_type in PACKED_TYPES
            and self.module.config.model_type in PACKED_TYPES | {"gemma3"}
            and self.attention in ("sdpa", "eager")
            and not getattr(self.config, "use_bidirectional_attention", False)
        )

    @property
    def windows(self) -> int | dict[str, int | None] | None:
        """How far back attention reaches: one figure, or one for each type of layer."""
        window: int | None = getattr(self.config, "sliding_window", None)
        if self.config.model_type in _WINDOW_BY_LAYER_TYPES:
            kinds = set(self.config.layer_types)
            return {kind: window if kind == "sliding_attention" else None for kind in kinds}
        return window if self.config.model_type in _ONE_WINDOW_TYPES else None

    @property
    def rope_switch(self) -> int | None:
        """The length past which longrope changes its frequencies for a whole batch."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return None

    def past_switch(self, length: int) -> bool:
        return self.rope_switch is not None and length > self.rope_switch

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < len(self.blocks):
            raise InputError(
                f"There is no layer {layer}: this model has layers 0 to {len(self.blocks) - 1}."
            )

    def taps(self, layer: int) -> dict[Part, Tap]:
        """Looked up anew each time, because adding an adapter replaces modules."""
        self.check_layer(layer)
        taps = find_taps(self.blocks[layer], self.width)
        return taps if layer else taps | {"embedding": Tap(self.blocks[0], self.width, True)}

    def tap(self, point: Point) -> Tap:
        if point.part not in PARTS:
            raise unknown("part", point.part, PARTS)
        if point.part == "residual":
            self.check_layer(point.layer)
            return Tap(self.blocks[point.layer], self.width)
        if point.part not in (taps := self.taps(point.layer)):
            raise InputError(
                f"Layer {point.layer} of {type(self.module).__name__} has no {point.part} to read "
                f"or edit. It has: {', '.join(taps)}."
            )
        return taps[point.part]

    def count(self, point: Point) -> int:
        """How many components share a point."""
        if point.part == "heads":
            return int(self.config.num_attention_heads)
        return self.tap(point).width if point.part == "neurons" else 1

    def coordinates(self, component: Component) -> slice:
        width, count = self.tap(component.point).width, self.count(component.point)
        if component.number >= count:
            raise InputError(f"There is no {component}: that layer has {count} {component.part}.")
        return slice(component.number * width // count, (component.number + 1) * width // count)

    @contextmanager
    def attending(self, implementation: str) -> Iterator[None]:
        own = self.attention
        try:
            self.config._attn_implementation = implementation
            yield
        finally:
            self.config._attn_implementation = own

    @property
    def takes_our_attention(self) -> bool:
        """TransformerLens computes attention itself, and no other device has been tuned."""
        tuned = self.packable and self.attention == "sdpa" and self.device.type in ("cpu", "cuda")
        return tuned and not self.is_bridged

    @property
    def transposes_weights(self) -> bool:
        """GPT-2's linear layers do, which PEFT must be told."""
        return any(isinstance(part, Conv1D) for part in self.blocks[0].modules())

    @property
    def is_bridged(self) -> bool:
        """Whether TransformerLens has wrapped its blocks."""
        return hasattr(self.blocks[0], "original_component")

    @contextmanager
    def evaluating(self, gradients: bool = False) -> Iterator[None]:
        """Turn dropout off, and put each submodule back in its own mode afterwards."""
        self.recheck()
        training = [module for module in self.module.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.set_grad_enabled(gradients):
                yield
        finally:
            for module in training:
                module.training = True


def text_blocks(module: Any, count: int) -> nn.ModuleList:
    # A vision tower can have as many blocks, so look only where the text decoder is.
    for candidate in (module.get_decoder() if hasattr(module, "get_decoder") else module).modules():
        if isinstance(candidate, nn.ModuleList) and len(candidate) == count:
            return candidate
    raise InputError(f"Found no list of {count} blocks in {type(module).__name__}.")
