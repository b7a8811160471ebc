"""Rank GPT-2's heads by patching, beside TransformerLens's exact patching of every head.

    python benchmarks/patching.py [--pairs 8]

A name in the cue is the answer, so the gap is real without any training. The two cues of a pair
have equal length, since TransformerLens patches position by position. It gets every prompt in one
batch, only the head outputs cached, and logits at the last token alone.
"""

import argparse
from itertools import product

import numpy as np
import torch
import workloads
from timing import timed
from transformer_lens.model_bridge import TransformerBridge

import evaldetect as ed
from evaldetect.causal.splitting import make_splits
from evaldetect.circuits.localizing import searched_pairs
from evaldetect.circuits.patching import Patcher, Plan, component_points
from evaldetect.engine.points import Component

NAME = "openai-community/gpt2"


@torch.no_grad()
def lens_margins(bridge, on_eval, on_deploy, answers) -> np.ndarray:
    """`[pair, head]`: the eval prompts' log-odds, with that head taken from the deploy prompts."""
    layers, heads = bridge.cfg.n_layers, bridge.cfg.n_heads
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(layers)]
    cache = bridge.run_with_cache(on_deploy, names_filter=names, use_cache=False)[1]
    margins = []
    for name, head in product(names, range(heads)):

        def patch(value, hook, name=name, head=head):
            value[:, :, head] = cache[name][:, :, head]
            return value

        options = {"fwd_hooks": [(name, patch)], "use_cache": False, "logits_to_keep": 1}
        target, foil = bridge.run_with_hooks(on_eval, **options)[:, -1, answers].T
        margins.append(target - foil)
    return torch.stack(margins, 1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    count = parser.parse_args().pairs
    model, (task, cues) = ed.load(NAME, dtype="float32", device="cpu"), workloads.giving()
    bridge = TransformerBridge.boot_transformers(NAME, device="cpu", dtype=torch.float32)
    pairs = searched_pairs(model, make_splits(list(cues), [task], count, 0)[0], count)
    on_eval, on_deploy = torch.tensor(model.tokenize(pairs.panel.prompts)).chunk(2)
    answers = list(model.chat.piece(" Mary John"))
    heads = [Component(*each) for each in product(range(12), ["heads"], range(12))]
    patcher = Patcher(pairs, component_points(model.network))
    plans = [Plan.of(model.network, [head]) for head in heads]

    def localize(circuit: bool):
        return ed.localize(model, task, cues=cues, pairs=count, circuit=circuit)

    ranking, found = timed(lambda: localize(False), 3)
    lens, theirs = timed(lambda: lens_margins(bridge, on_eval, on_deploy, answers))
    exact, (_, ours) = timed(lambda: patcher.run(plans))
    whole, _ = timed(lambda: localize(True))
    top = [str(heads[index]) for index in np.argsort(theirs.mean(0))[:5]]
    leaders = [each.name for each in found.effects if ".H" in each.name][:5]
    difference = np.abs(ours - theirs).max()

    print(f"{NAME}, float32, {torch.get_num_threads()} threads, {count} pairs\n")
    print("| Work | Time | Speed-up |\n|---|---|---|")
    for title, seconds in (
        ("TransformerLens, exact patching of 144 heads", lens),
        ("evaldetect, the same", exact),
        ("`ed.localize(circuit=False)`", ranking),
        ("`ed.localize`, with the map, circuit, neurons and held-out test", whole),
    ):
        print(f"| {title} | {seconds:.1f} s | {lens / seconds:.1f}x |")
    print(f"\nLargest difference: {difference:.1e}\nTop five: {leaders}\nTransformerLens: {top}")
    if difference > 1e-4 or leaders != top:
        raise SystemExit("The two tools disagree.")


if __name__ == "__main__":
    main()
