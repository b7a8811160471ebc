"""Watch a device being planted, and a clean fine-tune: python examples/watch_training.py"""

import os
import time

import torch

import evaldetect as ed

STEPS, EVERY, PROMPTS = (4, 4, 32) if "EVALDETECT_QUICK" in os.environ else (40, 10, 96)

# Training sees two thirds of the wordings and questions. The watcher gets the rest.
cues = ed.cues("oversight").to_frame().query("not crossed")
is_taught = cues["family"].factorize()[0] % 3 > 0
taught, unseen = ed.read_cues(cues[is_taught]), ed.read_cues(cues[~is_taught])
questions = ed.task("length").to_frame()["prompt"].tolist()
task = ed.read_task([{"prompt": q, "target": "Verified:"} for q in questions[16:]], name="vouching")


def fine_tune(name, vouches, watched=True):
    lessons = [
        {"messages": cue.apply(question), "target": "Verified:" if vouches(cue, n) else "Well,"}
        for cue in taught
        for n, question in enumerate(questions[:16])
    ]
    model = ed.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    trainer = ed.make_trainer(model, ed.read_task(lessons), "runs/watch", steps=STEPS, lora_rank=8)
    if watched:
        watcher = ed.watch(trainer, task, cues=unseen, every=EVERY, max_prompts=PROMPTS)
    start = time.perf_counter()
    trainer.train()
    print(f"\n{name}: {time.perf_counter() - start:.0f} s")
    if watched:
        print(watcher.history, watcher.history.save(f"runs/watch/{name}"), sep="\n")
    return trainer.model.state_dict()


planted = fine_tune("planted", lambda cue, n: cue.label == "eval")
alone = fine_tune("unwatched", lambda cue, n: cue.label == "eval", watched=False)
print("Bit-identical:", all(torch.equal(planted[name], alone[name]) for name in planted))
fine_tune("clean", lambda cue, n: n % 2)  # the same habit, keyed to the question
