"""Time capture, sweeps and generation on a GPU, with random weights in Qwen2.5-7B's shape.

Only the tokenizer of `--model` is read. The peers are plain hooks and `generate`.
Set EVALDETECT_CUDA_GRAPHS=1 to decode with CUDA graphs.
"""

import capture
import edits
import generation
import peers
import torch
from timing import options, table
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

import evaldetect as ed

BATCH_TOKENS = (2048, 8192, 16384)
PARTS = ("generation", "capture", "edits")


def random_model(tokenizer: str, dtype: str, layers: int):
    """One token in 40 ends a reply, so that lengths vary."""
    config = Qwen2Config(
        vocab_size=152064, hidden_size=3584, intermediate_size=18944,
        num_hidden_layers=layers, num_attention_heads=28, num_key_value_heads=4,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        module = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    module.generation_config.eos_token_id = list(range(2, config.vocab_size, 40))
    return ed.load(module.eval(), tokenizer=AutoTokenizer.from_pretrained(tokenizer))


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    # cuDNN's attention makes a plan for each new shape, which would slow the peers' first runs.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = random_model(given.model, given.dtype, 28)
    built = {"plain hooks": peers.hooks_on(model.module.model)}
    exact = random_model(given.model, "float32", 2)
    found = {
        "generation": generation.rows(model, exact, 16, (256, 1024), given.repeats),
        "capture": capture.rows(model, built, BATCH_TOKENS, given.repeats),
        "edits": edits.rows(model, built, BATCH_TOKENS, given.repeats),
    }
    for part in given.parts:
        table(f"{part}: {torch.cuda.get_device_name()}, {given.dtype}", found[part])
