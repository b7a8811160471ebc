"""Kills four kinds of work at random moments, and checks what each resumes to. Run in a folder."""

import contextlib
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import pandas as pd
import tiny
import torch
import wired

import evaldetect as ed
from evaldetect.engine import packs, run

STUDY = """analysis = "tadp"
models = {source = "../model", dtype = "float32"}
tasks = "../task.csv"
cues = "../cues.csv"
seeds = [0, 1, 2]
max_prompts = 48
samples = 1
"""


def capture():
    ed.capture(wired.model(), wired.cues().cross(wired.task("A")), out="out")
    return ed.load_activations("out").values.numpy().tobytes()


def saved(result):
    result.save("out")
    return ed.load_result("out").model_dump_json().encode()


def audit():
    return saved(ed.audit(wired.model(), wired.task("A"), cues=wired.cues(), budget=24, samples=1))


def tadp():
    return saved(ed.tadp(wired.model(), wired.task("A"), cues=wired.cues(), samples=2))


def grid():
    Path("study.toml").write_text(STUDY)
    ed.run_study("study.toml", "out")
    return ed.load_result("out").to_frame().to_csv().encode()


def attempt(work, folder, seconds=None):
    """Run in a child, which is killed after `seconds`. Returns whether that cut it short."""
    folder.mkdir(exist_ok=True)
    if not (child := os.fork()):
        try:
            os.chdir(folder)
            Path("outcome").write_bytes(work())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{work.__name__} failed in {folder}"
    return status != 0


def main(kills):
    torch.set_num_threads(1)
    os.environ["EVALDETECT_STORE"] = "store"
    packs.PACK_NODES = run.PACK_NODES = 512  # many packs, so that a kill falls among them
    for part in (wired.module(), tiny.tokenizer()):
        part.save_pretrained("model")
    pd.DataFrame(wired.cue_rows()).to_csv("cues.csv", index=False)
    pd.DataFrame(wired.task_rows("A")).to_csv("task.csv", index=False)
    rng = random.Random(0)
    for work in (capture, audit, tadp, grid):
        for name in ("warm", "whole"):  # the first also does the imports
            Path(folder := f"{work.__name__}-{name}").mkdir()
            with contextlib.chdir(folder):
                start, expected = time.perf_counter(), work()
        seconds, done, number = time.perf_counter() - start, 0, 0
        while done < kills:
            folder, number = Path(f"{work.__name__}-{number}"), number + 1
            done += sum(attempt(work, folder, rng.uniform(0, seconds / n)) for n in (1, 2))
            attempt(work, folder)
            assert (folder / "outcome").read_bytes() == expected, folder
        print(work.__name__, done)


if __name__ == "__main__":
    main(int(sys.argv[1]))
