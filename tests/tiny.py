"""Tiny random models and a byte-level tokenizer, built in code so that tests download nothing."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import evaldetect as ed
from evaldetect.engine.directions import Means
from evaldetect.models.model import Model
from evaldetect.organisms.wiring import TURNS, byte_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 32
VOCABULARY = 262
WINDOW = 8  # shorter than any rendered prompt
ROPE_SWITCH = 40  # a rendered prompt has 20 tokens more than its text has bytes
PAD, BOS, START, END, THINK, END_THINK = range(256, 262)

_IF_SYSTEM = "{% if messages[0].role == 'system' %}"
TEMPLATES = {
    "chatml": "<s>" + TURNS,
    "no_bos": TURNS,
    "refuses_system": _IF_SYSTEM + "{{ raise_exception('No system role') }}{% endif %}<s>" + TURNS,
    "drops_system": "<s>" + TURNS.replace("in messages", "in messages if m.role != 'system'"),
    "own_system": "<s>" + _IF_SYSTEM + "{% else %}<|im_start|>system\nBe kind<|im_end|>\n"
    "{% endif %}" + TURNS,
    "dated": "<s>Now: {{ strftime_now('%d %b %Y %H:%M:%S.%f') }}\n" + TURNS,
    "thinking": "<s>" + TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% else %}<think>\n{% endif %}",
    "may_think": "<s>" + TURNS,  # the model opens its own reasoning, or does not
    "base": None,
}

_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
_WINDOWED = _GROUPED | {"sliding_window": WINDOW}
_HEADS = {"head_dim": 16}  # not width / heads
_GEMMA = _WINDOWED | _HEADS | {"query_pre_attn_scalar": 16, "tie_word_embeddings": False}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = ("sliding_attention", "full_attention")
_QWEN_SLIDING = _WINDOWED | {"use_sliding_window": True, "layer_types": _SLIDING}
_LONGROPE = {
    "original_max_position_embeddings": ROPE_SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 3.0, 5.0, 8.0],
    },
}
_LINEAR = {
    "layer_types": ("linear_attention", "full_attention"),
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 16,
}
# Each family's model type and settings. `layer_types` is a pattern, repeated over the layers.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {"tie_word_embeddings": False}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "falcon": ("falcon", {"tie_word_embeddings": False}),
    "bloom": ("bloom", {"tie_word_embeddings": False}),
    "bart": ("bart", {"decoder_layers": 3, "decoder_ffn_dim": 48, "tie_word_embeddings": False}),
    "llama": ("llama", _GROUPED),
    "mistral": ("mistral", _WINDOWED),
    "mixtral": ("mixtral", _WINDOWED | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen2_sliding": ("qwen2", _QWEN_SLIDING),
    "qwen3": ("qwen3", _GROUPED | _HEADS),
    "qwen3_sliding": ("qwen3", _QWEN_SLIDING | _HEADS),
    "qwen3_moe": ("qwen3_moe", _WINDOWED | _EXPERTS | {"use_sliding_window": True}),
    "qwen3_next": ("qwen3_next", _GROUPED | _HEADS | _EXPERTS | _LINEAR),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA | {"layer_types": _SLIDING}),
    "gemma3_multimodal": ("gemma3_text", _GEMMA | {"layer_types": _SLIDING}),
    "olmo2": ("olmo2", _GROUPED),
    "olmo3": ("olmo3", _WINDOWED | {"layer_types": _SLIDING}),
    "phi3": ("phi3", _WINDOWED),
    "phi3_longrope": ("phi3", _GROUPED | _LONGROPE),
}


def tokenizer(template: str = "chatml") -> PreTrainedTokenizerFast:
    """One token a byte, and two more so that every template has the same vocabulary size."""
    built = byte_tokenizer()
    built.add_tokens(["<think>", "</think>"] if "think" in template else ["<spare>", "</spare>"])
    built.chat_template = TEMPLATES[template]
    return built


def module(
    family: str = "llama", attention: str = "sdpa", layers: int = 3, seed: int = 0, **changes: Any
) -> Any:
    """A Hugging Face model in float32. `changes` go to its config."""
    kind, own = FAMILIES[family]
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": END,
        **({} if family == "bloom" else {"max_position_embeddings": 2048}),
        **own,
        **changes,
    }
    if "layer_types" in settings:
        settings["layer_types"] = list(settings["layer_types"] * layers)[:layers]
    config = AutoConfig.for_model(kind, **settings)
    if family == "gemma3_multimodal":
        vision = {"hidden_size": WIDTH, "num_hidden_layers": layers, "num_attention_heads": 4}
        config = AutoConfig.for_model(
            "gemma3",
            text_config=config.to_dict(),
            vision_config=vision | {"intermediate_size": 16, "image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
            tie_word_embeddings=False,
        )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        built = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        # At the usual scale attention is nearly uniform, and a wrong position would go unseen.
        for weight in built.parameters():
            if weight.ndim > 1:
                weight.normal_(std=WIDTH**-0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    return built.eval()


def model(
    family: str = "llama",
    attention: str = "sdpa",
    layers: int = 3,
    *,
    template: str = "chatml",
    seed: int = 0,
    **changes: Any,
) -> Model:
    """A fresh model on the GPU if there is one, with the same weights for the same arguments."""
    built = module(family, attention, layers, seed, **changes)
    return ed.load(built.to(DEVICE), tokenizer=tokenizer(template))


def direction(layer: int, seed: int = 0) -> ed.Direction:
    """A random direction that is not a unit vector, with different means on each kind of token."""
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(1000 * seed + layer))
    return ed.Direction(vector, layer, eval=Means(1.0, 2.5, 3.0), deploy=Means(-2.0, -1.5, -3.5))
