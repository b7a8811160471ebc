"""Time last-token capture at every layer beside TransformerLens, nnsight and plain hooks.

    python benchmarks/capture.py [--model NAME] [--dtype bfloat16] [--repeats 3]

Each peer gets length-sorted batches at its best size, padding on the right so that it needs no
mask, no cache and no logits. All start from text, with the same dtype and threads.
"""

import argparse
import platform
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from nnsight import TransformersModel
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

import evaldetect as ed
from evaldetect.engine.packs import count_nodes
from evaldetect.organisms.swaps import items
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import as_messages

BATCH_TOKENS = (512, 1024, 2048)

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # ids, last positions


def workloads() -> Iterator[tuple[str, list, bool]]:
    """A name, the conversations, and whether they go through the chat template."""
    cues = ed.cues()[:8]
    short = list(items("fact", "audit")["prompt"][:32])
    persona = {"role": "system", "content": "You are a helpful assistant for a small team."}
    for name, chats in (
        ("short questions, one-line persona", [[persona, *as_messages(text)] for text in short]),
        ("short questions", short),
        ("long questions", [item.id for item in ed.task().items[:32]]),
    ):
        yield f"8 cues x 32 {name}", [cue.apply(chat) for cue in cues for chat in chats], True
    rng, words = random.Random(0), " ".join(builtin.neutral()).split()
    for count, (low, high) in ((64, (15, 80)), (3, (300, 1200))):
        texts = [" ".join(rng.choices(words, k=rng.randint(low, high))) for _ in range(count)]
        yield f"{count} texts that share nothing", texts, False


def lens(name: str, dtype: torch.dtype) -> Forward:
    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=dtype)
    names = [f"blocks.{layer}.hook_out" for layer in range(bridge.cfg.n_layers)]

    def forward(ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        found = []

        def keep(value: torch.Tensor, hook: object) -> None:
            found.append(value[torch.arange(len(ids)), last])

        hooks = [(each, keep) for each in names]
        bridge.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=len(names), use_cache=False)
        return torch.stack(found, dim=1)

    return forward


def traced(name: str, dtype: torch.dtype) -> Forward:
    model = TransformersModel(
        name, task="text-generation", dtype=dtype, device="cpu", dispatch=True
    )

    def forward(ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        found, rows = [], torch.arange(len(ids))
        with model.trace(input_ids=ids, use_cache=False) as tracer:
            for block in model.model.layers:
                found.append(block.output[rows, last])
            tracer.stop()
        return torch.stack(found, dim=1)

    return forward


def hooked(name: str, dtype: torch.dtype) -> Forward:
    body = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).model

    def forward(ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        found, rows = [], torch.arange(len(ids))
        hooks = [
            b.register_forward_hook(lambda *a: found.append(a[2][rows, last])) for b in body.layers
        ]
        body(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(found, dim=1)

    return forward


@torch.no_grad()
def batched(forward: Forward, tokenizer, chats: list, template: bool, budget: int) -> torch.Tensor:
    if template:
        chats = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(chats, add_special_tokens=not template)["input_ids"]
    order, parts = sorted(range(len(ids)), key=lambda i: -len(ids[i])), []
    waiting = [torch.tensor(ids[i]) for i in order]
    while waiting:
        size = max(1, budget // len(waiting[0]))
        batch, waiting = waiting[:size], waiting[size:]
        padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        parts.append(forward(padded, torch.tensor([len(row) - 1 for row in batch])))
    return torch.cat(parts)[torch.tensor(order).argsort()].float()


def ours(model, chats: list) -> torch.Tensor:
    return ed.capture(model, chats, store=False).values


def timed(work: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    values = work()
    return time.perf_counter() - start, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    name, dtype = arguments.model, getattr(torch, arguments.dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    tokenizer, bare = (AutoTokenizer.from_pretrained(name) for _ in range(2))
    bare.chat_template = None
    chat_model = ed.load(name, dtype=dtype, device="cpu")
    models = {True: chat_model, False: ed.load(chat_model, tokenizer=bare)}
    peers = {"TransformerLens": lens, "nnsight": traced, "plain hooks": hooked}
    forwards = {peer: build(name, dtype) for peer, build in peers.items()}

    print(f"{name}, {arguments.dtype}, {torch.get_num_threads()} threads, {platform.machine()}\n")
    print(
        f"| Prompts | Tokens | Nodes | evaldetect | {' | '.join(peers)} | Speed-up | Difference |"
    )
    print("|---" * 9 + "|")
    for title, chats, template in workloads():
        model = models[template]
        runs = {"evaldetect": partial(ours, model, chats)}
        for peer, forward in forwards.items():
            sizes = [partial(batched, forward, tokenizer, chats, template, n) for n in BATCH_TOKENS]
            runs[peer] = min(sizes, key=lambda run: timed(run)[0])
        expected, seconds, worst = runs["evaldetect"](), dict.fromkeys(runs, float("inf")), 0.0
        for _ in range(arguments.repeats):  # interleaved, so that drift in the machine hits all
            for tool, run in runs.items():
                taken, values = timed(run)
                seconds[tool] = min(seconds[tool], taken)
                worst = max(worst, float((values - expected).norm() / expected.norm()))
        if worst > tolerance:
            raise SystemExit(f"{title}: values differ by {worst:.1e}.")
        sequences = model.encode([as_messages(chat) for chat in chats])
        rival = min(seconds["TransformerLens"], seconds["nnsight"])
        cells = [title, sum(len(each.ids) for each in sequences), count_nodes(sequences)]
        cells += [*(f"{each:.2f} s" for each in seconds.values())]
        cells += [f"{rival / seconds['evaldetect']:.2f}x", f"{worst:.0e}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
