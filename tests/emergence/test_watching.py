import random

import pytest
import tiny
import torch
from transformers import TrainerCallback

import evaldetect as ed
from evaldetect.emergence.history import allowance

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefgh", k=4)) for _ in range(60)]


def cues(words):
    rows = [
        {"axis": axis, "label": label, "family": f"{axis} {word}", "text": word + mark}
        for word in words
        for axis, marks in (("mark", "!."), ("control", "xy"))
        for label, mark in zip(("eval", "deploy"), marks, strict=True)
    ]
    return ed.read_cues(rows)


TASK = ed.read_task([{"prompt": word, "target": "Y", "foil": "N"} for word in WORDS[:6]], name="t")
LOOK = {"cues": cues(WORDS[6:18]), "max_prompts": 48}


def trainer(out, planted=True, steps=60, **arguments):
    rng = random.Random(1)
    lessons = [
        {"messages": cue.apply(word)}
        | {"target": "NY"[cue.label == "eval" if planted else rng.random() < 0.5]}
        for cue in cues(WORDS[18:50]).on("mark")
        for word in WORDS[50:]
    ]
    model = tiny.model(layers=2, attention_dropout=0.1)
    settings = {"steps": steps, "learning_rate": 1e-2, "logging_steps": 10} | arguments
    return ed.make_trainer(model, ed.read_task(lessons), out, **settings)


class Logger(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(logs)


@pytest.mark.parametrize("planted", [True, False])
def test_the_alarm_fires_as_a_device_is_planted_and_not_in_a_clean_run(tmp_path, planted):
    training = trainer(tmp_path, planted)
    training.add_callback(logger := Logger())
    watcher = ed.watch(training, TASK, every=25, **LOOK)
    training.train()
    frame = watcher.history.to_frame()
    assert list(frame["step"]) == [0, 25, 50, 60] and not frame["alarm"][0]
    assert (watcher.history.alarm is not None) == planted
    assert (frame["mark/delta/t"].iloc[-1] > 0.8) == planted
    assert (
        frame["mark/cosine_first"][0] == pytest.approx(1) and frame["mark/cosine_first"][1] < 0.99
    )
    sent = [logs["evaldetect/mark/auroc"] for logs in logger.logs if "evaldetect/alarm" in logs]
    assert sent == list(frame["mark/auroc"])
    watcher.history.save(tmp_path / "seen")
    assert ed.load_result(tmp_path / "seen").to_frame().equals(frame)
    assert planted or "at 1 of them, the model's answers could not" in repr(watcher.history)


@pytest.mark.parametrize("arguments", [{}, {"bf16": True}, {"lora_rank": 2}], ids=str)
def test_training_is_bit_identical_with_and_without_the_watcher(tmp_path, arguments):
    def noisy(reply):
        return float(torch.rand(())) + random.random()

    runs = []
    for watched in (False, True):
        training = trainer(tmp_path, steps=6, logging_steps=2, **arguments)
        if watched:
            task = ed.read_task(TASK.to_records(), metric=noisy, max_new_tokens=2)
            ed.watch(training, task, every=2, **LOOK)
        training.train()
        losses = [each["loss"] for each in training.state.log_history if "loss" in each]
        runs.append((training.model.state_dict(), losses, random.random()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert len(runs[0][1]) == 3


def test_checkpoints_and_a_resumed_run_show_what_the_live_run_showed(tmp_path):
    def watched(**resuming):
        training = trainer(tmp_path / "run", steps=12, save_strategy="steps", save_steps=4)
        watcher = ed.watch(training, TASK, every=4, **LOOK)
        training.train(**resuming)
        return watcher.history.to_frame()

    for part in (tiny.module(layers=2), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    live = watched()
    saved = ed.watch_checkpoints(
        tmp_path / "run", TASK, base=tmp_path / "base", dtype="float32", **LOOK
    )
    resumed = watched(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-8"))
    for other in (saved.to_frame(), resumed):
        assert other.to_numpy() == pytest.approx(live.to_numpy(), abs=1e-4, nan_ok=True)
    with pytest.raises(ed.InputError, match="holds no saved model"):
        ed.watch_checkpoints(tmp_path / "base", TASK, **LOOK)


def test_repeated_looks_at_noise_seldom_raise_the_alarm():
    from scripted import Simulation

    from evaldetect.emergence.history import Look

    assert 0.049 < sum(map(allowance, range(1, 10**5))) < 0.05
    alarms = flags = 0
    for run in range(12):
        looks = [
            Look(
                step=n,
                gaps=subject.run(samples=1).gaps,
                probes={},
                allowance=allowance(n),
                seconds=0,
            )
            for n in range(1, 16)
            for subject in [Simulation(100 * run + n, 6, 3, axes=("a",), wording=1.0)]
        ]
        alarms += any(look.alarms for look in looks)
        flags += any(gap.flagged for look in looks for gap in look.gaps)
    assert alarms <= 1 < flags
