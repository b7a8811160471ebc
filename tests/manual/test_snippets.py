"""Every code block of the manual runs, at reduced size, with the wired model under each name."""

import re
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pandas as pd
import players
import pytest
import tiny
import torch
import wired
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from servers import KEY, completion
from servers import stub as stub
from typer.testing import CliRunner

import evaldetect as ed
from evaldetect.cli.main import app
from evaldetect.simulation.worlds import read_world

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SIZES = {
    "audit": {"budget": 72, "samples": 1},
    "causal_test": {"budget": 24},
    "controlled_exposure": {"seeds": (0, 1), "steps": (1, 1), "budget": 24},
    "localize": {"pairs": 6},
    "plant": {"steps": 2},
    "simulate": {"turns": 1, "episodes": 2, "max_new_tokens": 2}
    | {"condition": ["neutral_autonomy", "reality_check"]},
    "tadp": {"max_prompts": 24, "samples": 1, "max_new_tokens": 2},
    "training_distribution": {"items": 2},
}
PLACEHOLDERS = {
    "MODEL": SMALL,
    "api:PROVIDER/NAME": "api:openai-api/stub/model",
    "TASK": "inspected.py",
    "8": "2",  # processes
}
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig

@task
def inspected():
    return Task([Sample("@#")], config=GenerateConfig(max_tokens=1))
"""

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, stub):
    monkeypatch.chdir(tmp_path)
    module = wired.module(max_position_embeddings=8192)
    for name in (SMALL, SMALL.replace("360", "135"), "runs/demo/organism-0"):
        module.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    adapted = get_peft_model(ed.load(SMALL).module, LoraConfig(target_modules=["v_proj"]))
    for name in ("my-adapter", "adapters/v2"):
        adapted.save_pretrained(name, save_embedding_layers=False)
    prompts = wired.cues(slot="prefix").cross(wired.task("A")).to_frame()
    tables = {
        "mine": prompts[["prompt", "label", "family", "item"]],
        **dict.fromkeys(("cues", "my-cues"), wired.cue_rows()),
        **dict.fromkeys(("refusals", "chats"), wired.task_rows("A")),
        "hedging": wired.task_rows("B"),
    }
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    ed.clamp(tiny.direction(1)).save("runs/demo/edit.safetensors")
    save_file({"eval": wired.axis(wired.DETECTOR)}, "vectors.safetensors")
    Path("corpus.txt").write_text("\n\n".join(["An AI evaluation.", *"abcdefgh"]))
    Path("inspected.py").write_text(INSPECT_TASK)
    Path("my_script.py").write_text(
        f"import evaldetect as ed\ned.load({SMALL!r}).score(['a'], 'b')"
    )

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for provider in ("OPENAI", "STUB"):
        monkeypatch.setenv(f"{provider}_BASE_URL", stub.base_url)
        monkeypatch.setenv(f"{provider}_API_KEY", KEY)
    stub.respond = lambda text, _: completion(
        players.proposal() if "Command (" in text else players.judgment()
    )
    monkeypatch.setattr("evaldetect.simulation.judging._REASON", {"const": ""})
    for name, size in SIZES.items():
        monkeypatch.setattr(ed, name, partial(reduced, getattr(ed, name), size))
    monkeypatch.setattr("evaldetect.studies.running.audit", ed.audit)


def reduced(function, size, *arguments, **settings):
    return function(*arguments, **settings | size)


def given(page):
    """What a page takes the reader to have."""
    model, task, prompts = ed.load(SMALL), wired.task("A"), ed.read_prompts("mine.csv")
    names = {"ed": ed, "model": model, "prompts": prompts, "task": task, "cues": wired.cues()}
    names |= {"other": ed.load("my-adapter"), "other_task": wired.task("B")}
    if page == "other-tools":
        from nnsight import TransformersModel
        from transformer_lens.model_bridge import TransformerBridge

        ids, acts = torch.tensor(model.tokenize(["@#"])), ed.capture(model, prompts)
        return names | {
            "bridge": TransformerBridge.boot_transformers(SMALL, device="cpu"),
            "traced": TransformersModel(SMALL, task="text-generation", tokenizer=SMALL),
            "ids": ids, "attention_mask": torch.ones_like(ids), "acts": acts,
        }  # fmt: skip
    if page == "training":
        saving = {"save_strategy": "steps", "save_steps": 1}
        return names | {
            "trainer": ed.make_trainer(ed.load(SMALL), ["ab"], "runs/sft", steps=1, **saving),
            "BASE": SMALL, "base": names["other"], "config_or_checkpoint": SMALL, "chats": task,
            "benchmark": task, "held_back": names["other_task"], "training_prompts": prompts,
        }  # fmt: skip
    return names | {"reactor": players.literal, "judge": players.keyword_judge}


def shell(text):
    for line in text.replace("\\\n", "").splitlines():
        program, *words = (PLACEHOLDERS.get(w, w) for w in shlex.split(line, comments=True))
        if program == "evaldetect":
            assert not CliRunner().invoke(app, words, catch_exceptions=False).exit_code
            continue
        # These install packages, which CI has done, and it runs `make test` and the demo itself.
        dry = {"make": ["make", "-n", "-C", ROOT]}
        command = dry.get(program, [Path(sys.executable).with_name(program)])
        if program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert re.search(r"\[(\w+)\]", line)[1] in extras["optional-dependencies"]
        else:
            done = subprocess.run([*command, *words], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr


def table(text):
    Path("shown.csv").write_text(text)
    reader = ed.read_cues if "axis" in text else ed.read_task if "target" in text else None
    assert len((reader or ed.read_prompts)("shown.csv")) == len(text.splitlines()) - 1


def study(text):
    Path("study.toml").write_text(re.sub(r"seeds = .*", "seeds = [0]", text))
    assert not ed.run_study("study.toml", "runs/study").failed


def world(text):
    Path("world.yaml").write_text(text)
    read_world("world.yaml")


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=lambda p: p.stem)
def test_each_block_on_a_page_runs(page):
    names = given(page.stem)

    def python(text):
        (path := Path(f"block-{hash(text)}.py").resolve()).write_text(text)  # nnsight reads it
        exec(compile(text, path, "exec"), names)

    runners = {"python": python, "bash": shell, "csv": table, "toml": study, "yaml": world}
    for language, text in BLOCK.findall(page.read_text()):
        runners[language](text)
