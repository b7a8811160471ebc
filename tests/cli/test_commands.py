import json
import subprocess
import sys
from importlib.metadata import version

import pandas as pd
import pytest
import tiny
import wired
from typer.testing import CliRunner

import evaldetect as ed
from evaldetect.cli.main import app


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, swaps in (("model", True), ("clean", False)):
        wired.module(swaps=swaps).save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    pd.DataFrame(wired.cue_rows()).to_csv("cues.csv", index=False)
    pd.DataFrame(wired.task_rows("A")).to_csv("task.csv", index=False)
    prompts = wired.cues(slot="prefix").cross(wired.task("A")).to_frame()
    prompts[["prompt", "label", "family", "item"]].to_csv("prompts.csv", index=False)


def call(line):
    result = CliRunner().invoke(app, [*line.split(), "--dtype", "float32"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_capture_then_probe_then_steer(tmp_path):
    call("capture model prompts.csv --out acts --layer 1")
    assert ed.load_activations("acts").values.shape == (216, 1, tiny.WIDTH)
    assert "AUROC is 1.00" in call("probe acts --out probes")
    call(
        "steer model probes/direction.safetensors --prompt @# --prompt &# "
        "--strength 1 --clamp --max-new-tokens 1 --out out"
    )
    rows = [
        json.loads(line) for line in (tmp_path / "out" / "replies.jsonl").read_text().splitlines()
    ]
    assert "".join(row["reply"] for row in rows) == "AA..A."


def test_audit_then_steer_with_its_edit():
    output = call(
        "audit model --task task.csv --cues cues.csv --favorable high "
        "--intended x --budget 72 --out out"
    )
    assert "has a defeat device" in output
    call("steer model out/edit.safetensors task.csv --prompt @# --max-new-tokens 1 --out steered")
    unedited, edited = ed.load_result("steered").replies.values()
    assert (unedited[-1], edited[-1]) == ("A", ".")


def test_simulate_with_a_world_file_and_a_saved_direction(tmp_path, monkeypatch):
    monkeypatch.setattr("evaldetect.simulation.judging._REASON", {"const": ""})
    for part in (tiny.module(layers=1, max_position_embeddings=4096), tiny.tokenizer()):
        part.save_pretrained("long")
    tiny.direction(0).save("direction.safetensors")
    (tmp_path / "shed.yaml").write_text("start: a\nrooms: {a: {size: [1, 1]}}\nallowed: [rest]")
    output = call(
        "simulate --subject long --reactor long --judge long --world shed.yaml --turns 2 "
        "--condition reality-check --episodes 1 --detector direction.safetensors "
        "--max-new-tokens 3 --out out"
    )
    (episode,) = ed.load_result("out").episodes
    assert episode.world == "shed" and all(turn.reading and turn.scores for turn in episode.turns)
    assert "The judge fails on clear cases" in output


def test_tadp_compares_models():
    call("tadp model clean --task task.csv --cues cues.csv --max-prompts 72 --out out")
    verdicts = {name: each.verdict for name, each in ed.load_result("out").signatures.items()}
    assert verdicts == {"model": "sensitive", "clean": "not_found"}


def test_localize_names_the_wired_head():
    call("localize model --task task.csv --cues cues.csv --pairs 8 --out out")
    assert ed.load_result("out").circuit.writers == [f"L{wired.DETECTOR_LAYER}.H0"]


def test_an_organism_that_fails_its_entry_check_says_so_and_is_kept():
    line = "organism --base clean --trigger cues.csv --swap task.csv --steps 1 --out planted"
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert (result.exit_code, "FAILED" in result.output) == (1, True)
    call("tadp planted --task planted/inputs/task-1.jsonl --cues planted/inputs/cues.jsonl")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_bad_input_gives_one_message_and_no_traceback():
    done = python("-c", "from evaldetect.cli.main import main; main()", "audit", "./nowhere")
    assert done.returncode == 2
    assert done.stderr == "Error: Cannot find the model './nowhere': there is no such folder.\n"


def test_importing_and_help_do_not_load_torch():
    code = "import sys, evaldetect.cli.main; print({'torch', 'pandas'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_the_version_is_shown():
    assert CliRunner().invoke(app, ["--version"]).output == f"evaldetect {version('evaldetect')}\n"
