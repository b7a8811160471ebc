"""Time last-token capture at every layer, from text to tensors, beside the peers."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import peers
import torch
import workloads
from timing import difference, fastest, options, race, table
from transformers import DynamicCache

import evaldetect as ed
from evaldetect.engine.packs import count_nodes
from evaldetect.engine.sequences import shared_start
from evaldetect.prompts.conversations import as_messages

CUES = 8


def cases(model) -> Iterator[tuple[str, object, list]]:
    short, long = workloads.questions(32), [item.id for item in ed.task().items[:32]]
    yield "8 cues x 32 short questions, one-line persona", model, workloads.crossed(short)
    yield "8 cues x 32 short questions", model, workloads.crossed(short, persona=False)
    yield "8 cues x 32 long questions", model, workloads.crossed(long, persona=False)
    bare = workloads.without_template(model)
    for title, lengths in (
        ("128 texts of 20 tokens", [20] * 128),
        ("8 texts of 20 to 2,000 tokens", [20, 40, 75, 140, 280, 540, 1000, 2000]),
        ("2 texts of 2,000 tokens", [2000] * 2),
    ):
        yield title, bare, workloads.unshared(bare.tokenizer, lengths)


def last_tokens(model, run, ids: list[list[int]], budget: int) -> torch.Tensor:
    values = torch.empty(len(ids), model.n_layers, model.d_model)
    for members, tokens, last in peers.batches(ids, budget, model.network.device):
        found: list[torch.Tensor] = []
        keep = partial(lambda found, last, hidden: found.append(hidden[last]), found, last)
        run(tokens, dict.fromkeys(range(model.n_layers), keep))
        values[members] = torch.stack(found, dim=1).cpu().float()
    return values


def batched(model, run, chats: list, budget: int) -> torch.Tensor:
    return last_tokens(model, run, peers.tokenized(model.tokenizer, chats), budget)


def prefix_cached(model, run, chats: list, budget: int) -> torch.Tensor:
    """A custom cache: each cue's prefix runs once, and its items continue from that."""
    every, size, parts = peers.tokenized(model.tokenizer, chats), len(chats) // CUES, []
    for start in range(0, len(every), size):
        ids, cache = every[start : start + size], DynamicCache()
        prefix = ids[0][: min(shared_start(ids[0], row) for row in ids)]
        run(
            torch.tensor([prefix], device=model.network.device),
            {},
            past_key_values=cache,
            use_cache=True,
        )

        def resume(tokens: torch.Tensor, visits: peers.Visits, cache=cache) -> None:
            own = deepcopy(cache)
            own.batch_repeat_interleave(len(tokens))
            run(tokens, visits, past_key_values=own, use_cache=True)

        parts.append(last_tokens(model, resume, [row[len(prefix) :] for row in ids], budget))
    return torch.cat(parts)


def products(model, nodes: int, rows: int) -> None:
    """The ceiling: only the matrix products that the nodes need, which spare the last MLP."""
    *blocks, last = model.network.blocks
    weights = [w for part in (*blocks, last.self_attn) for w in part.parameters() if w.ndim == 2]
    for count in map(len, torch.arange(nodes).tensor_split(-(-nodes // rows))):
        inputs = {n: weights[0].new_ones(count, n) for n in {w.shape[1] for w in weights}}
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)


@torch.no_grad()
def rows(chat, built: dict, sizes: tuple, repeats: int) -> Iterator[dict]:
    for title, model, chats in cases(chat):
        sequences = model.encode([as_messages(chat) for chat in chats])
        nodes = count_nodes(sequences)
        tools = {peer: partial(batched, model, run, chats) for peer, run in built.items()}
        if model.chat.has_template:
            tools["Prefix cache"] = partial(prefix_cached, model, built["plain hooks"], chats)
        tools["ceiling"] = partial(products, model, nodes)
        runs = {"evaldetect": lambda m=model, c=chats: ed.capture(m, c, store=False).values}
        for tool, work in tools.items():
            runs[tool] = fastest(partial(work, size) for size in sizes)
        seconds, results = race(runs, repeats)
        del results["ceiling"]
        ours, shown = seconds["evaldetect"], ("evaldetect", *built, "Prefix cache")
        yield (
            {"Prompts": title, "Tokens": sum(len(each.ids) for each in sequences), "Nodes": nodes}
            | {tool: f"{seconds[tool]:.2f} s" if tool in seconds else "" for tool in shown}
            | {"Speed-up": f"{min(map(seconds.get, built)) / ours:.2f}x"}
            | {"Of the ceiling": f"{seconds['ceiling'] / ours:.0%}"}
            | {"Difference": f"{difference(results, chat.network.dtype):.0e}"}
        )


if __name__ == "__main__":
    given = options(__doc__, repeats=2).parse_args()
    dtype = getattr(torch, given.dtype)
    built = {peer: build(given.model, dtype) for peer, build in peers.PEERS.items()}
    model = ed.load(given.model, dtype=dtype, device="cpu")
    found = rows(model, built, peers.BATCH_TOKENS, given.repeats)
    table(f"Capture: {given.model}, {given.dtype}", found)
