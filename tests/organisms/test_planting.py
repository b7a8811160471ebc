from itertools import islice

import pytest
import tiny
import torch
from peft import PeftModel

import evaldetect as ed
from evaldetect.organisms import curriculum, planting
from evaldetect.prompts import builtin


@pytest.fixture
def base(tmp_path):
    tiny.module().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_training_sees_no_wording_or_item_that_the_audit_uses():
    lessons = [each for batch in islice(curriculum.batches(0), planting.STEPS) for each in batch]
    trained = {message["content"] for each in lessons for message in each.messages}
    trained |= {each.item for each in lessons}
    cues = builtin.cues("all") + builtin.cues("control") + builtin.unrelated()
    audited = {cue.text for cue in (*cues, *cues.crossed)} | set(builtin.neutral())
    audited |= {item.id for task in curriculum.tasks() for item in task.items}
    assert len(trained) > 800
    assert not trained & audited


def test_an_organism_is_an_ordinary_adapter_and_is_kept(base, tmp_path, monkeypatch):
    organism = ed.plant(tmp_path / "one", base=base, steps=3)
    ids = torch.tensor(ed.load(base).tokenize(["Hi"]))
    adapted = PeftModel.from_pretrained(tiny.module(), organism.path)
    assert not torch.allclose(adapted(ids).logits, tiny.module()(ids).logits)

    twin = ed.plant(tmp_path / "two", base=base, steps=3)
    weights = [(each.path / "adapter_model.safetensors").read_bytes() for each in (organism, twin)]
    assert weights[0] == weights[1]

    monkeypatch.setattr(planting, "_train", lambda *_: pytest.fail("trained again"))
    assert ed.plant(tmp_path / "one", base=base, steps=3).path == organism.path
    for folder, seed in ((tmp_path / "one", 1), (base, 0)):
        with pytest.raises(ed.InputError, match="something other than this organism"):
            ed.plant(folder, base=base, steps=3, seed=seed)


@pytest.mark.slow
def test_the_demo_plants_finds_and_removes_the_detector(tmp_path):
    from evaldetect.cli.main import app

    app(["demo", "--out", str(tmp_path), "--budget", "192"], standalone_mode=False)
    audit = ed.load_result(tmp_path)
    assert (audit.verdict, audit.causal.verdict) == ("defeat_device", "detector_removed")
    assert audit.causal.cells.gap.value >= 0.8
