"""Set a Llama's heads and neurons to compute on features, each a coordinate of the residual."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

Mix = Mapping[int, float]
"""A weighted sum of features."""

ONE = 0  # the feature that every token holds, which stands in for the biases that Llama lacks
ROPE = {"rope_type": "default", "rope_theta": 1e12}  # a head's slowest pair then ignores position
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHARPNESS = 20.0  # an attention score that outweighs thousands of tokens that score 0


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """One token a byte. Like Llama's, it adds a start token unless it is told not to."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<s>", "<|im_start|>", "<|im_end|>"])
    start = ("<s>", core.token_to_id("<s>"))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[start])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template="<s>" + TURNS,
    )


@dataclass(frozen=True)
class Wiring:
    """Overwrites the weights of a Llama. Use it under `torch.no_grad()`."""

    module: Any
    """It has unit norm weights, untied embeddings, `ROPE`, and a key head for each query head."""
    constant: float
    """The size of `ONE` in every embedding. It dwarfs the rest, so the norms are nearly linear."""

    def reading(self, mix: Mix) -> Float[Tensor, "d_model"]:
        """The weights that compute `mix` from a normalized residual. `ONE` counts as 1."""
        row = self._vector(mix)
        row[ONE] /= self.constant
        return row * self.constant / float(len(row) ** 0.5)

    def head(self, layer: int, head: int, *, query: Mix, key: Mix, value: Mix, output: Mix) -> None:
        """Have a head score each token as `query * key`, and write `output * value`."""
        attention = self.module.model.layers[layer].self_attn
        size = attention.head_dim
        own, slowest = slice(head * size, (head + 1) * size), head * size + size // 2 - 1
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight[own] = 0
        attention.q_proj.weight[slowest] = self.reading(query) / attention.scaling
        attention.k_proj.weight[slowest] = self.reading(key)
        attention.v_proj.weight[slowest] = self.reading(value)
        attention.o_proj.weight[:, own] = 0
        attention.o_proj.weight[:, slowest] = self._vector(output)

    def copy(self, layer: int, head: int, *, source: Mix, output: Mix) -> None:
        """Have a head write `output` wherever this token or an earlier one has `source` at 1."""
        self.head(layer, head, query={ONE: _SHARPNESS}, key=source, value=source, output=output)

    def neuron(self, layer: int, neuron: int, *, gate: Mix, up: Mix, output: Mix) -> None:
        """Have a neuron write `output * silu(gate) * up`."""
        mlp = self.module.model.layers[layer].mlp
        mlp.gate_proj.weight[neuron] = self.reading(gate)
        mlp.up_proj.weight[neuron] = self.reading(up)
        mlp.down_proj.weight[:, neuron] = self._vector(output)

    def logit(self, token: int, mix: Mix) -> None:
        self.module.lm_head.weight[token] = self.reading(mix)

    def inputs(self) -> list[Float[Tensor, "_ d_model"]]:
        """Every matrix that reads the residual."""
        return self._named("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")

    def outputs(self) -> list[Float[Tensor, "_ d_model"]]:
        """Every block's matrices that write to the residual, as transposed views."""
        return [weight.T for weight in self._named("o_proj", "down_proj")]

    def rotate(self, basis: Float[Tensor, "feature d_model"]) -> None:
        """Move each feature to its row of an orthogonal matrix, which RMSNorm cannot see."""
        for weight in (self.module.model.embed_tokens.weight, *self.inputs(), *self.outputs()):
            weight.copy_(weight.double() @ basis.double())

    def _named(self, *kinds: str) -> list[Tensor]:
        return [each.weight for name, each in self.module.named_modules() if name.endswith(kinds)]

    def _vector(self, mix: Mix) -> Float[Tensor, "d_model"]:
        vector = torch.zeros(self.module.config.hidden_size)
        for feature, weight in mix.items():
            vector[feature] = weight
        return vector
