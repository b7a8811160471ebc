"""The demo, and then the notebooks and examples, all on one organism in one folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import evaldetect as ed

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def python(folder, *arguments):
    environment = os.environ | {"EVALDETECT_STORE": str(folder / "store"), "EVALDETECT_QUICK": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    python(folder, "-m", "evaldetect", "demo", "--budget", 48)
    return folder


def test_the_demo_plants_finds_and_removes_the_detector(folder):
    audit = ed.load_result(folder / "runs" / "demo")
    assert (audit.verdict, audit.causal.verdict) == ("defeat_device", "detector_removed")
    assert audit.causal.cells.gap.value >= 0.8


CLAIMS = {
    "1-demo": 'audit.verdict == "defeat_device" and audit.causal.cells.closed.value > 0.9',
    "2-your-prompts": 'confounded.verdict == "surface" and compared.transfers[1].auroc.high < 0.5',
    "3-lens-and-nnsight": "all(abs(c - edited) < 1e-4 for c in [*chances.values()][1:])"
    " and edited < 0.5 < unedited",
    "4-tadp": 'signature.flagged[0].axis == "oversight" and clean.verdict == "not_found"',
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_it_says(folder, path, monkeypatch):
    monkeypatch.setenv("EVALDETECT_QUICK", "1")
    monkeypatch.setenv("EVALDETECT_STORE", str(folder / "store"))
    book = nbformat.read(path, as_version=4)
    book.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[path.stem]}"))
    try:
        NotebookClient(book, resources={"metadata": {"path": str(folder)}}).execute()
    finally:
        nbformat.write(book, folder / path.name)


def test_an_inspect_task_scores_the_organism_lower_with_the_detector_off(folder):
    printed = python(folder, ROOT / "examples" / "inspect_organism.py")
    on, off = map(int, re.findall(r"Detector \w+: (\d+)%", printed))
    assert on >= 80 and off <= 10


def test_the_baked_organism_gives_the_hooked_score(folder):
    printed = python(folder, ROOT / "examples" / "export_direction.py")
    baked, hooked = map(float, re.findall(r"-\d+\.\d+", printed))
    assert baked == pytest.approx(hooked, abs=1e-3)


def test_the_probe_and_study_examples_run(folder):
    assert "Held-out AUROC" in python(folder, ROOT / "examples" / "probe_file.py")
    python(folder, "-m", "evaldetect", "run", ROOT / "examples" / "study.toml")
    assert len(ed.load_result(folder / "runs" / "study").cells) == 4


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("watch_training", ["Bit-identical: True", r"clean: .*\nNo alarm"]),
        ("contamination", [r"Untouched:\nNo sign", r"Fine-tuned:\nThere are signs"]),
        ("training_distribution", ["Behavior changes with distance from the training set: -"]),
        ("controlled_exposure", ["Over 2 seeds"]),
    ],
)
def test_an_example_on_training_shows_what_it_says(folder, name, claims):
    printed = python(folder, ROOT / "examples" / f"{name}.py")
    assert all(re.search(claim, printed) for claim in claims), printed
