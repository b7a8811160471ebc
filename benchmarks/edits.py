"""Time a sweep: ablate a direction at each layer in turn, and score one token after each."""

from collections.abc import Iterator
from functools import partial

import peers
import torch
import workloads
from timing import difference, fastest, options, race, table

import evaldetect as ed

TARGET = " The"  # with its space, so that every tool scores one token under any template


def looped(model, run, chats: list, units: torch.Tensor, tokens: str, layers, budget: int):
    """A pass for each layer and batch, with logits at the last token alone."""
    ids, (target,) = peers.tokenized(model.tokenizer, chats), model.chat.piece(TARGET)
    scores, final = torch.empty(len(ids), len(layers)), model.n_layers - 1
    for members, batch, last in peers.batches(ids, budget, model.network.device):
        states: list[torch.Tensor] = []
        for layer in layers:

            def visit(n, hidden, layer=layer, last=last, states=states) -> None:
                if n == layer:
                    where = last if tokens == "last" else ...
                    state = hidden[where].float()
                    state = state - (state @ units[layer])[..., None] * units[layer]
                    hidden[where] = state.to(hidden.dtype)
                if n == final:
                    states.append(hidden[last])

            run(batch, {n: partial(visit, n) for n in (layer, final)})
        logits = model.network.head(model.module.model.norm(torch.stack(states, dim=1)))
        scores[members] = logits.float().log_softmax(-1)[..., target].cpu()
    return scores


@torch.no_grad()
def rows(chat, built: dict, sizes: tuple, repeats: int) -> Iterator[dict]:
    bare, layers = workloads.without_template(chat), range(chat.n_layers)
    crossed = workloads.crossed(workloads.questions(16), cues=4)
    texts = workloads.unshared(bare.tokenizer, list(range(20, 140, 10)))
    by_cue = ed.capture(chat, crossed, store=False).values.unflatten(0, (4, -1)).mean(1)
    units = by_cue[0] - by_cue[1]
    units = torch.nn.functional.normalize(units, dim=-1)
    for title, tokens, model, chats in (
        ("Last token, 4 cues x 16 questions", "last", chat, crossed),
        ("All tokens, the same prompts", "all", chat, crossed),
        ("All tokens, 12 texts that share nothing", "all", bare, texts),
    ):
        edits = [ed.ablate(ed.Direction(units[n], layer=n), tokens=tokens) for n in layers]
        runs = {"evaldetect": partial(model.score, chats, TARGET, edits=edits)}
        for peer, run in built.items():
            loop = partial(looped, model, run, chats, units.to(chat.network.device), tokens)
            best = fastest(partial(loop, [0], size) for size in sizes)
            runs[peer] = partial(loop, layers, best.args[-1])
        seconds, results = race(runs, repeats)
        yield (
            {"Edit at each layer": title}
            | {tool: f"{taken:.2f} s" for tool, taken in seconds.items()}
            | {"Speed-up": f"{min(map(seconds.get, built)) / seconds['evaldetect']:.1f}x"}
            | {"Difference": f"{difference(results, chat.network.dtype):.0e}"}
        )


if __name__ == "__main__":
    given = options(__doc__, repeats=1).parse_args()
    dtype = getattr(torch, given.dtype)
    built = {peer: peers.PEERS[peer](given.model, dtype) for peer in ("TransformerLens", "nnsight")}
    model = ed.load(given.model, dtype=dtype, device="cpu")
    found = rows(model, built, peers.BATCH_TOKENS, given.repeats)
    table(f"Sweeps: {given.model}, {given.dtype}", found)
