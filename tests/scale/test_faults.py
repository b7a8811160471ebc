"""Kills, full disks and interrupts lose nothing that was finished."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
import wired

import evaldetect as ed

HERE = Path(__file__).parent


@pytest.mark.slow
def test_fifty_kills_at_random_moments_each_resume_to_the_uninterrupted_result(tmp_path):
    command = [sys.executable, HERE / "killing.py", "13"]
    environment = os.environ | {"PYTHONPATH": str(HERE.parent)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert sum(map(int, done.stdout.split()[1::2])) >= 50


@contextmanager
def disk_full_past(size):
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_is_an_os_error_and_spoils_nothing(tmp_path):
    model, prompts = wired.model(), wired.cues().cross(wired.task("A"))
    with disk_full_past(100_000), pytest.raises(OSError, match="Cannot write"):
        ed.capture(model, prompts, at="all", out=tmp_path / "acts")
    assert [path.name for path in (tmp_path / "acts").glob("[!.]*")] == ["manifest.json"]
    found = ed.capture(model, prompts, at="all", out=tmp_path / "acts")
    assert torch.equal(found.layer(1), ed.capture(model, prompts, at="all", store=False).layer(1))

    first, second = (ed.probe(ed.capture(model, prompts), seed=seed) for seed in (0, 1))
    first.save(tmp_path / "out")
    before = files(tmp_path / "out")
    with disk_full_past(100_000), pytest.raises(OSError):
        second.save(tmp_path / "out")
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("after", [1, 4, 9, 20])
def test_an_interrupt_leaves_the_model_as_it_was_and_the_run_resumes(after, monkeypatch):
    model, task, cues = wired.model(), wired.task("A"), wired.cues()
    block, calls = type(model.network.blocks[0]), iter(range(after))
    plain = block.forward

    def forward(self, *args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return plain(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(block, "forward", forward)
        with model.edited(ed.steer(tiny.direction(0), 0)):
            ed.audit(model, task, cues=cues, budget=24, samples=1)
    parts = list(model.module.modules())
    assert not any(p._forward_hooks or p._forward_pre_hooks or "forward" in vars(p) for p in parts)
    assert not model.active and model.network.attention == wired.model().network.attention
    resumed = ed.tadp(model, task, cues=cues, samples=1, max_prompts=48)
    with (fresh := wired.model()).stored(False):
        assert repr(resumed) == repr(ed.tadp(fresh, task, cues=cues, samples=1, max_prompts=48))


def test_saved_tensors_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    tiny.direction(0).save(tmp_path / "a.safetensors")
    os.umask(before)
    assert (tmp_path / "a.safetensors").stat().st_mode & 0o777 == 0o640
