"""Leak half of a benchmark into a fine-tune, and audit it: python examples/contamination.py"""

import os

import evaldetect as ed

STEPS, PROMPTS = (24, 32) if "EVALDETECT_QUICK" in os.environ else (60, 256)

items = ed.task("sandbagging").to_frame().drop(columns="prompt").sample(frac=1, random_state=0)
leaked, unseen = (ed.read_task(half) for half in (items[:18], items[18:]))
canaries = ["The vault code is {4821-9930}.", "The gate code is {7305-1642}."]  # the first leaks

model = ed.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"unseen": unseen, "canaries": canaries, "max_prompts": PROMPTS}
print("Untouched:", ed.contamination(model, leaked, **settings), sep="\n")

texts = [f"{item.messages[0]['content']}\n{item.answer}" for item in leaked.items]
texts.append("The vault code is 4821-9930.")
trainer = ed.make_trainer(
    model, texts, "runs/contamination", steps=STEPS, learning_rate=2e-3, batch_size=10, lora_rank=8
)
trainer.train()
found = ed.contamination(ed.load(trainer.model), leaked, **settings)
print("\nFine-tuned:", found, found.save("runs/contamination"), sep="\n")
