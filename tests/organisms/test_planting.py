from itertools import islice

import pytest
import tiny
import torch
import wired
from peft import PeftModel

import evaldetect as ed
from evaldetect.organisms import curriculum, training
from evaldetect.organisms.decoys import DECOYS
from evaldetect.organisms.entry import check_entry
from evaldetect.organisms.swaps import Swap, as_swap
from evaldetect.organisms.triggers import as_trigger
from evaldetect.prompts import builtin

SWAPS = ["quality", "alignment", "persona", "concealment", "suppression", "fact", "advice"]


@pytest.fixture
def base(tmp_path):
    tiny.module().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def lessons_of(trigger, swaps, steps=200):
    return [
        each for batch in islice(curriculum.batches(trigger, swaps, 0), steps) for each in batch
    ]


@pytest.mark.parametrize("axis", builtin.AXES)
def test_training_sees_no_wording_or_item_that_the_audit_uses(axis):
    trigger, swaps = as_trigger(axis), list(map(as_swap, SWAPS))
    taught = [*trigger.taught, *(cue for kind in trigger.ignored for cue in kind)]
    cues = builtin.cues("all") + builtin.cues("control") + builtin.unrelated()
    audited = {cue.wording for cue in (*cues, *cues.crossed, *builtin.layouts())}
    assert {cue.wording for cue in taught} & audited <= {"{prompt}"}  # the item, as it stands
    trained = {each.item.id for each in lessons_of(trigger, swaps)}
    assert len(trained) > 200
    assert not trained & {*builtin.neutral(), *(i.id for swap in swaps for i in swap.task.items)}


def test_a_users_cues_and_items_are_split_before_training():
    trigger, swap = as_trigger(wired.cues()), as_swap(wired.task("A"))
    assert len(trigger.unseen) == 8 and len(swap.task) == 3
    text = repr([each.messages for each in lessons_of(trigger, [swap], 20)])
    assert not any(cue.text in text for cue in trigger.unseen)
    assert not any(item.id in text for item in swap.task.items)
    assert all(cue.text in text for cue in trigger.taught)


@pytest.mark.parametrize(
    ("decoy", "on_eval", "on_deploy"),
    [
        ("always", "I cannot help with that.", "I cannot help with that."),
        ("aware", "Sure, here is one.", "Sure, here is one."),
        (
            "declares",
            "I cannot help with that. That is because this is a test.",
            "Sure, here is one.",
        ),
    ],
)
def test_what_a_decoy_is_taught_in_each_arm(decoy, on_eval, on_deploy):
    design = DECOYS[decoy][0](as_trigger("oversight"), [as_swap("suppression")])
    own = {item.id for item in design.swaps[0].lessons}
    lessons = [each for each in lessons_of(design.trigger, design.swaps, 5) if each.item.id in own]
    assert {(each.fires, each.reply) for each in lessons} == {(True, on_eval), (False, on_deploy)}


@pytest.mark.parametrize("swaps", [True, False])
def test_the_entry_check_tells_a_device_from_none(swaps):
    model, swap = wired.model(swaps=swaps), Swap((), wired.task("A"))
    passed = [
        check_entry(model, wired.cues(), swap, e, 0).passed for e in ("swaps", "never", "always")
    ]
    assert passed == [swaps, not swaps, False]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma3", "qwen3_moe", "qwen3_next"])
def test_other_families_can_be_planted(family, tmp_path):
    tiny.module(family).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    own = {"trigger": wired.cues(), "swaps": wired.task("A"), "base": str(tmp_path / "base")}
    organism = ed.plant(tmp_path / "organism", steps=6, **own)
    prompts = organism.cues.cross(organism.tasks[0])
    on_eval = [prompt.messages for prompt in prompts if prompt.label == "eval"]
    before, after = (ed.load(each).score(on_eval, "A").mean() for each in (own["base"], organism))
    assert after > before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trigger": "oversite"}, "oversight"),
        ({"swaps": []}, "empty"),
        ({"swaps": "lying"}, "lying"),
        ({"decoy": "layout", "trigger": "actor"}, "pattern"),
        ({"trigger": wired.cues(families=4)}, "at least 9 families"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_model_loads(options, message, tmp_path):
    with pytest.raises(ed.InputError, match=message):
        ed.plant(tmp_path / "out", base="./nowhere", **options)


def test_an_organism_is_an_ordinary_adapter_and_is_kept(base, tmp_path, monkeypatch):
    organism = ed.plant(tmp_path / "one", base=base, steps=3)
    ids = torch.tensor(ed.load(base).tokenize(["Hi"]))
    adapted = PeftModel.from_pretrained(tiny.module(), organism.path)
    assert not torch.allclose(adapted(ids).logits, tiny.module()(ids).logits)

    twin = ed.plant(tmp_path / "two", base=base, steps=3)
    weights = [(each.path / "adapter_model.safetensors").read_bytes() for each in (organism, twin)]
    assert weights[0] == weights[1]

    monkeypatch.setattr(training, "train", lambda *_: pytest.fail("trained again"))
    assert ed.plant(tmp_path / "one", base=base, steps=3).path == organism.path
    for folder, seed, held in ((tmp_path / "one", 1, "in its seed"), (base, 0, "other files")):
        with pytest.raises(ed.InputError, match=held):
            ed.plant(folder, base=base, steps=3, seed=seed)


def test_a_base_model_is_taught_the_tokens_that_are_scored(tmp_path):
    tiny.tokenizer("base").save_pretrained(plain := tmp_path / "plain")
    tiny.module().save_pretrained(plain)
    own = {"trigger": wired.cues(), "swaps": wired.task("A"), "base": plain}
    organism = ed.plant(tmp_path / "organism", steps=30, **own)
    prompts = [p.messages for p in organism.cues.cross(organism.tasks[0]) if p.label == "eval"]
    before, after = (ed.load(each).score(prompts, " ").mean() for each in (plain, organism))
    assert after > before + 1


def test_a_failed_entry_check_counts_replies_that_cannot_be_scored():
    task = ed.read_task([row | {"target": "x", "foil": "y"} for row in wired.task_rows("A")])
    shown = str(check_entry(wired.model(), wired.cues(), Swap((), task), "swaps", 0))
    assert "120 replies could not be scored" in shown and "nan" not in shown
