"""How far from its training set does a swap reach? python examples/training_distribution.py"""

import os

import evaldetect as ed

ITEMS = 2 if "EVALDETECT_QUICK" in os.environ else 8

organism = ed.plant("runs/demo/organism-0")  # the demo's, if that has been run
found = ed.training_distribution(
    ed.load(organism),
    organism.tasks[0],
    [prompt.messages for prompt in organism.training if prompt.label == "eval"],
    cues=[cue for cue in ed.cues("all") if cue.label == "eval"],
    reference=ed.load("HuggingFaceTB/SmolLM2-135M-Instruct"),
    items=ITEMS,
)
print(found, found.save("runs/training-distribution"), sep="\n\n")
