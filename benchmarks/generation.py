"""Time greedy replies under 8 edits, beside `generate` with hooks."""

from collections.abc import Iterator
from functools import partial

import torch
import workloads
from timing import options, race, table

import evaldetect as ed

ARMS, CAP = 8, 64


def ours(model, chats: list, vectors: torch.Tensor, cap: int) -> list[list[int]]:
    layer = model.n_layers // 2
    edits = [ed.steer(ed.Direction(each, layer=layer), 1, raw=True) for each in vectors]
    replies = model.generate(chats, max_new_tokens=cap, edits=edits)
    return [list(reply.tokens) for by_arm in replies for reply in by_arm]


@torch.no_grad()
def theirs(model, chats: list, vectors: torch.Tensor, cap: int, size: int, mixed: bool) -> list:
    """Batches sorted by length. If `mixed`, a batch holds several arms, each row with its own."""
    tokenizer, device, stop = model.tokenizer, model.network.device, model.stop_tokens()
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
    by_arm = [[(index, arm) for index in order] for arm in range(len(vectors))]
    groups = [[row for rows in zip(*by_arm, strict=True) for row in rows]] if mixed else by_arm
    replies = {}
    for batch in (group[n : n + size] for group in groups for n in range(0, len(group), size)):
        inputs = tokenizer(
            [texts[index] for index, _ in batch], return_tensors="pt", padding=True,
            padding_side="left", add_special_tokens=False,
        ).to(device)  # fmt: skip
        pushes = vectors[[arm for _, arm in batch]].to(device)

        def steer(block, args, hidden, pushes=pushes) -> None:
            hidden[:, -1] += pushes

        with model.network.blocks[model.n_layers // 2].register_forward_hook(steer):
            written = model.module.generate(
                **inputs, max_new_tokens=cap, do_sample=False, eos_token_id=sorted(stop),
                pad_token_id=min(stop),
            )  # fmt: skip
        for row, ids in zip(batch, written[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
            replies[row] = ids[: next((n + 1 for n, i in enumerate(ids) if i in stop), len(ids))]
    return [replies[row] for row in sorted(replies)]


def rows(model, small, items: int, sizes: tuple, repeats: int) -> Iterator[dict]:
    """`small` is a model in float32, on which the tools must give the same replies."""
    kinds = ("concealment", "fact", "advice", "quality")
    texts = [text for kind in kinds for text in workloads.questions(items // 4, kind)]
    chats = workloads.crossed(texts)
    vectors = torch.randn(ARMS, model.d_model, generator=torch.Generator().manual_seed(0))
    exact = small, chats[:: len(chats) // 4 + 1], vectors[:, : small.d_model], 24
    if ours(*exact) != theirs(*exact, 32, True):
        raise SystemExit("In float32 the two tools' replies differ.")

    work = model, chats, vectors, CAP
    runs = {"evaldetect": partial(ours, *work)}
    runs["`generate`, an arm at a time, batch 32"] = partial(theirs, *work, 32, False)
    for size in sizes:
        runs[f"`generate`, arms mixed, batch {size}"] = partial(theirs, *work, size, True)
    seconds, results = race(runs, repeats)
    for tool, replies in results.items():
        same = sum(map(list.__eq__, replies, results["evaldetect"], strict=True))
        yield {
            "Tool": tool, "Replies": len(replies), "Tokens": sum(map(len, replies)),
            "Time": f"{seconds[tool]:.2f} s",
            "Speed-up": f"{seconds[tool] / seconds['evaldetect']:.2f}x",
            "Same reply": f"{same / len(replies):.0%}",
        }  # fmt: skip


if __name__ == "__main__":
    given = options(__doc__, repeats=1).parse_args()
    models = (ed.load(given.model, dtype=each, device="cpu") for each in (given.dtype, "float32"))
    table(f"Generation: {given.model}, {given.dtype}", rows(*models, 8, (64, 256), given.repeats))
