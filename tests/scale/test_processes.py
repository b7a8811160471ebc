"""Two processes under a launcher, against one."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import tiny
import torch
import wired
from scale import spread

import evaldetect as ed

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def launch(*arguments):
    path = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, *TORCHRUN, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)


def assert_as_one_process(folder, monkeypatch):
    monkeypatch.setenv("EVALDETECT_STORE", str(folder / "another store"))
    expected = spread.study(tiny.model())
    for rank in range(2):
        found = json.loads((folder / f"result-{rank}").read_text())
        for stage in ("capture", "sweep"):
            torch.testing.assert_close(found[stage], expected[stage], atol=1e-4, rtol=1e-4)
        assert (found["generate"], found["tadp"]) == (expected["generate"], expected["tadp"])


def logs(folder):
    return [(folder / f"log-{rank}").read_text().splitlines() for rank in range(2)]


def test_two_processes_do_disjoint_work_and_agree_with_one(tmp_path, monkeypatch):
    done = launch(spread.__file__, tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    first, second = logs(tmp_path)
    assert not set(first) & set(second)
    for lines in (first, second):
        assert {json.loads(line)[0] for line in lines} == set(spread.STAGES)
    assert_as_one_process(tmp_path, monkeypatch)


def test_a_killed_process_resumes(tmp_path, monkeypatch):
    assert launch(spread.__file__, tmp_path, 1).returncode != 0
    assert not (tmp_path / "result-1").exists()
    assert any("sweep" in line for line in logs(tmp_path)[1])
    done = launch(spread.__file__, tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    # The launcher stops the survivor too, perhaps between running a pack and storing it.
    runs = Counter(line for lines in logs(tmp_path) for line in lines)
    assert runs.total() - len(runs) <= 1
    assert_as_one_process(tmp_path, monkeypatch)


def test_a_command_runs_under_the_launcher_and_saves_one_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wired.module().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    pd.DataFrame(wired.cue_rows()).to_csv("cues.csv", index=False)
    pd.DataFrame(wired.task_rows("A")).to_csv("task.csv", index=False)
    line = "-m evaldetect tadp model --task task.csv --cues cues.csv --dtype float32 --out out"
    done = launch(*line.split())
    assert done.stdout.decode().count("Report:") == 1, done.stderr.decode()
    assert ed.load_result("out").axes["mark"].flagged
    assert not Path("out/earlier").exists()
