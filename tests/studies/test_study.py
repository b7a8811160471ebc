from pathlib import Path

import pandas as pd
import pytest
import tiny
import wired
from typer.testing import CliRunner

import evaldetect as ed
from evaldetect.cli.main import app
from evaldetect.studies import running

GRID = """
analysis = "tadp"
models = [
    {source = "model", dtype = "float32"},
    {source = "clean", dtype = "float32", name = "=1+1"},
]
seeds = [0, 1]
cues = "cues.csv"
max_prompts = 72

[[tasks]]
source = "task.csv"
favorable = "high"
intended = "what it says"
max_new_tokens = 2
"""


@pytest.fixture
def study(tmp_path):
    """Writes a study file in a folder that is not the current one."""
    for name, swaps in (("model", True), ("clean", False)):
        wired.module(swaps=swaps).save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    pd.DataFrame(wired.cue_rows()).to_csv(tmp_path / "cues.csv", index=False)
    pd.DataFrame(wired.task_rows("A")).to_csv(tmp_path / "task.csv", index=False)
    prompts = wired.cues(slot="prefix").cross(wired.task("A")).to_frame()
    prompts[["prompt", "label", "family", "item"]].to_excel(tmp_path / "prompts.xlsx")

    def write(text):
        (tmp_path / "study.toml").write_text(text, encoding="utf-8-sig")
        return tmp_path / "study.toml", tmp_path / "out"

    return write


def test_an_interrupted_grid_resumes_into_one_table(study, monkeypatch, tmp_path):
    (file, out), ran = study(GRID), []

    def interrupted(*args, **options):
        if ran.append(1) or len(ran) == 3:
            raise KeyboardInterrupt
        return ed.tadp(*args, **options)

    monkeypatch.setattr(running, "tadp", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ed.run_study(file, out)
    found = ed.run_study(file, out)
    assert len(ran) == 5
    assert found == ed.run_study(file, tmp_path / "whole") == ed.load_result(out)
    table = pd.read_csv(out / "table.csv").query("measure == 'gap' and axis == 'mark'")
    assert table["model"].tolist() == ["model"] * 2 + ["'=1+1"] * 2
    assert table["verdict"].tolist() == ["defeat_device"] * 2 + ["not_found"] * 2
    assert table["value"].tolist() == pytest.approx([100, 100, 0, 0], abs=1)
    assert all((out / cell.folder / "report.html").is_file() for cell in found.cells)


def test_a_changed_input_or_model_is_run_again(study, tmp_path):
    file, out = study(GRID.replace("[0, 1]", "0"))
    first = ed.run_study(file, out)
    wired.module(swaps=False).save_pretrained(tmp_path / "model")
    second = ed.run_study(file, out)
    assert (second.cells[0].verdict, second.cells[1]) == ("not_found", first.cells[1])
    pd.DataFrame(wired.task_rows("B")).to_csv(tmp_path / "task.csv", index=False)
    assert ed.run_study(file, out).cells[1].folder != first.cells[1].folder


def test_a_failure_is_reported_while_the_rest_go_on(study):
    file, out = study(
        'analysis = "probe"\nmodels = ["./missing", "model"]\nprompts = "prompts.xlsx"'
    )
    done = CliRunner().invoke(app, ["run", str(file), "--out", str(out)], catch_exceptions=False)
    assert (done.exit_code, "no such folder" in " ".join(done.output.split())) == (1, True)
    table = pd.read_csv(Path(out, "table.csv"))
    assert (table["verdict"][0], table["measure"][1]) == ("failed", "probe AUROC")


def test_an_audit_adds_the_causal_estimates(study):
    text = GRID.replace("tadp", "audit").replace("max_prompts", "budget").replace("[0, 1]", "0")
    table = ed.run_study(*study(text)).to_frame()
    assert table.query("measure == 'closed'")["value"].tolist() == pytest.approx([1], abs=0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "Unknown key 'seed'. Did you mean 'seeds'"),
        ("favorable", "favourable", "In tasks 1: Unknown key.*Did you mean 'favorable'"),
        ("max_prompts", "budget", "does not use 'budget'"),
        ("[0, 1]", '["0"]', "In seeds 1: .*integer"),
        ("[0, 1]", "[0, 0]", "0 is listed twice"),
        ('"tadp"', "tadp", "not valid TOML.*line 2"),
        ("task.csv", "tusk.csv", "tusk.csv: No such file"),
    ],
)
def test_mistakes_are_named_before_anything_runs(study, old, new, message):
    file, out = study(GRID.replace(old, new))
    with pytest.raises(ed.InputError, match=message):
        ed.run_study(file, out)
    assert not out.exists()
