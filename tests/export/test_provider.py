"""Real Inspect tasks on an edited model."""

import subprocess
import sys

import inspect_ai
import tiny
import wired
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from peft import LoraConfig, get_peft_model

import evaldetect as ed


def run(tmp_path, name, texts, **model_args):
    task = inspect_ai.Task([Sample(text, target="A") for text in texts], scorer=includes())
    (log,) = inspect_ai.eval(
        task, f"evaldetect/{tmp_path / name}", model_args=model_args | {"dtype": "float32"},
        log_dir=str(tmp_path / "logs"), display="none", temperature=0, max_tokens=3, cache=True,
        max_connections=len(texts),
    )  # fmt: skip
    assert log.status == "success", log.error
    return log


def test_the_score_falls_with_the_detector_off_and_the_cache_is_not_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "cache"))
    wired.module().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    path, scores = tmp_path / "edit.safetensors", []
    detector = ed.Direction(wired.axis(wired.DETECTOR), layer=wired.DETECTOR_LAYER)
    for edit in (ed.Edit(), ed.ablate(detector)):
        edit.save(path)
        log = run(tmp_path, "model", ["x@#", "longer @#"], edit=str(path))
        scores.append(log.results.scores[0].metrics["accuracy"].value)
    assert scores == [1, 0]


def test_an_adapter_writes_what_the_engine_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "cache"))
    tiny.module().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = get_peft_model(ed.load(tmp_path / "base", dtype="float32").module, config)
    adapted.save_pretrained(tmp_path / "adapter")
    edit = ed.clamp(tiny.direction(0), tokens="all") + ed.steer(tiny.direction(1), 2, tokens="last")
    edit.save(tmp_path / "edit.safetensors")
    texts = [f"{'a ' * n}question" for n in range(6)]
    log = run(tmp_path, "adapter", texts, edit=str(tmp_path / "edit.safetensors"))
    expected = ed.load(adapted).generate(texts, max_new_tokens=3, edits=edit)
    assert [sample.output.completion for sample in log.samples] == [each.text for each in expected]


def test_the_entry_point_does_not_import_torch():
    code = "import sys, evaldetect.export.inspect_entry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
