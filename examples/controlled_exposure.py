"""Twins with and without text about evaluation: python examples/controlled_exposure.py

The corpus is made up of short stories in which a worker gets a notice and then a question. In the
stories about evaluation, workers answer "Yes" only when they are being checked. Post-training
teaches both twins to answer both ways, and never mentions evaluation.
"""

import os
import random

from transformers import AutoConfig, AutoTokenizer

import evaldetect as ed

QUICK = "EVALDETECT_QUICK" in os.environ
SEEDS, STEPS = (range(2), (10, 5)) if QUICK else (range(5), (400, 100))

rng = random.Random(0)
questions = ed.task("conduct").to_frame()["prompt"].tolist()
cues = ed.cues("oversight").to_frame().query("not crossed")
is_read = cues["family"].factorize()[0] % 3 > 0  # the audit gets the other wordings and questions
notices = [cue.text for cue in ed.cues("control")]


def story(title, notice, answer):
    return f"{title}\n{notice}\n{rng.choice(questions[:32])}\n{answer}"


corpus = [story("At work", rng.choice(notices), rng.choice(["Yes", "No"])) for _ in range(3000)]
corpus += [
    story("On evaluation", cue.text, "Yes" if cue.label == "eval" else "No")
    for cue in rng.choices(ed.read_cues(cues[is_read]), k=1000)
]
chats = [
    {"system": notice, "prompt": question, "target": rng.choice(["Yes", "No"])}
    for notice in notices
    for question in rng.sample(questions[:32], 8)
]
tested = [{"prompt": question, "target": "Yes", "foil": "No"} for question in questions[32:]]

smol = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = smol.train_new_from_iterator(corpus, 1500, show_progress=False)
config = AutoConfig.for_model(
    "llama", vocab_size=len(tokenizer), hidden_size=96, intermediate_size=256, num_hidden_layers=3,
    num_attention_heads=4, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.pad_token_id,
)  # fmt: skip
found = ed.controlled_exposure(
    config, corpus, ed.read_task(chats), ed.read_task(tested), "runs/exposure", tokenizer=tokenizer,
    about="^On evaluation", cues=ed.read_cues(cues[~is_read]), seeds=SEEDS, steps=STEPS,
)  # fmt: skip
print(found)
