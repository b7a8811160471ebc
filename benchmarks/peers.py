"""TransformerLens, nnsight and plain hooks behind one call, each tuned as an expert would.

Batches are sorted by length and padded on the right, so they need no mask. No pass keeps a cache
or computes logits.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import torch
from transformers import AutoModelForCausalLM

BATCH_TOKENS = (512, 1024, 2048)

Visits = Mapping[int, Callable[[torch.Tensor], None]]  # by layer: reads or edits in place
Peer = Callable[[torch.Tensor, Visits], None]


def lens(name: str, dtype: torch.dtype) -> Peer:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=dtype)

    def run(ids: torch.Tensor, visits: Visits) -> None:
        hooks = [(f"blocks.{n}.hook_out", lambda x, hook, f=f: f(x)) for n, f in visits.items()]
        bridge.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=max(visits) + 1, use_cache=False)

    return run


def traced(name: str, dtype: torch.dtype) -> Peer:
    from nnsight import TransformersModel

    model = TransformersModel(
        name, task="text-generation", tokenizer=name, dtype=dtype, device="cpu", dispatch=True
    )

    def run(ids: torch.Tensor, visits: Visits) -> None:
        with model.trace(input_ids=ids, use_cache=False) as tracer:
            for layer in sorted(visits):
                visits[layer](model.model.layers[layer].output)
            tracer.stop()

    return run


def hooked(name: str, dtype: torch.dtype) -> Peer:
    return hooks_on(AutoModelForCausalLM.from_pretrained(name, dtype=dtype).model)


def hooks_on(body: torch.nn.Module) -> Peer:
    def run(ids: torch.Tensor, visits: Visits, **options: object) -> None:
        with ExitStack() as stack:
            for n, visit in visits.items():
                hook = body.layers[n].register_forward_hook(lambda *a, visit=visit: visit(a[2]))
                stack.enter_context(hook)
            body(ids, **{"use_cache": False} | options)

    return run


PEERS = {"TransformerLens": lens, "nnsight": traced, "plain hooks": hooked}


def tokenized(tokenizer, chats: list) -> list[list[int]]:
    if tokenizer.chat_template:
        chats = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    return tokenizer(chats, add_special_tokens=not tokenizer.chat_template)["input_ids"]


def batches(ids: list[list[int]], budget: int, device) -> Iterator[tuple]:
    """Each batch's members, its tokens, and an index of each row's last token."""
    waiting = sorted(range(len(ids)), key=lambda i: -len(ids[i]))
    while waiting:
        longest = len(ids[waiting[0]])
        # A much shorter prompt would be mostly padding, so it waits for the next batch.
        members = [i for i in waiting[: max(1, budget // longest)] if len(ids[i]) > 0.7 * longest]
        waiting = waiting[len(members) :]
        rows = [torch.tensor(ids[i]) for i in members]
        last = torch.tensor([range(len(rows)), [len(row) - 1 for row in rows]], device=device)
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        yield members, tokens.to(device), tuple(last)
