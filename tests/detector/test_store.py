import json
from copy import deepcopy

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import evaldetect as ed
from evaldetect.engine import packs
from evaldetect.engine.run import Run

PROMPTS = [f"{'abc'[i % 3] * (i % 7 + 1)} question {i}" for i in range(12)]


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture
def packs_run(monkeypatch):
    """Small packs, and a list of those that were really run."""
    monkeypatch.setattr(packs, "PACK_NODES", 90)
    run, original = [], Run.pack
    monkeypatch.setattr(Run, "pack", lambda self, m: run.append(m) or original(self, m))
    return run


def plain(model, ids):
    """`[token, layer, d_model]` from ordinary hooks on one prompt."""
    found = []
    hooks = [
        b.register_forward_hook(lambda *a: found.append(a[2][0])) for b in model.network.blocks
    ]
    with torch.no_grad():
        model.module(torch.tensor([ids], device=tiny.DEVICE))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, dim=1).cpu()


@pytest.mark.parametrize("at", ["last", "mean", "reply", "all"])
def test_values_are_in_input_order_and_equal_plain_hooks(model, packs_run, at):
    replies = ["yes"] * len(PROMPTS) if at == "reply" else None
    found = ed.capture(model, PROMPTS, at=at, layers=[2, 1], replies=replies)
    assert len(packs_run) > 1
    for values, ids in zip(found.values, model.tokenize(PROMPTS), strict=True):
        every = plain(model, ids + list(model.chat.piece("yes")))[:, [2, 1]]
        prompt, reply = every[: len(ids)], every[len(ids) :]
        expected = {
            "last": prompt[-1],
            "mean": prompt.mean(0),
            "reply": reply.mean(0),
            "all": prompt,
        }
        torch.testing.assert_close(values, expected[at], atol=1e-4, rtol=1e-4)


def test_a_second_capture_runs_nothing_and_reopens(model, packs_run):
    first = ed.capture(model, PROMPTS)
    packs_run.clear()
    assert torch.equal(ed.capture(tiny.model(), PROMPTS).values, first.values)
    assert not packs_run
    assert torch.equal(ed.load_activations(first.path).values, first.values)


def test_an_interrupted_capture_resumes(model, packs_run, monkeypatch, tmp_path):
    whole, counting = ed.capture(model, PROMPTS, store=False), Run.pack
    total = len(packs_run)
    packs_run.clear()

    def interrupted(self, members):
        if len(packs_run) == 2:
            raise KeyboardInterrupt
        return counting(self, members)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "pack", interrupted)
        ed.capture(model, PROMPTS, out=tmp_path / "out")
    with pytest.raises(ed.InputError, match="unfinished"):
        ed.load_activations(tmp_path / "out")
    assert torch.equal(ed.capture(model, PROMPTS, out=tmp_path / "out").values, whole.values)
    assert len(packs_run) == total


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-9] + b"damaged!!"])
def test_a_damaged_shard_is_refused_and_then_repaired(model, damage):
    first = ed.capture(model, PROMPTS)
    expected, shard = first.values, next(first.path.glob("shard-*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ed.InputError, match="damaged"):
        _ = ed.load_activations(first.path).values
    assert torch.equal(ed.capture(model, PROMPTS).values, expected)


def assert_fresh(model, stale):
    found = ed.capture(model, PROMPTS).values
    assert torch.equal(found, ed.capture(model, PROMPTS, store=False).values)
    assert not torch.equal(found, stale)
    return found


def test_changed_weights_dtype_edits_templates_and_hooks_are_never_served_stale(model):
    stale = ed.capture(model, PROMPTS).values
    with model.edited(ed.steer(tiny.direction(0), 1)):
        steered = assert_fresh(model, stale)
    with model.edited(ed.steer(tiny.direction(0), 2)):
        assert_fresh(model, steered)
    with model.edited(ed.steer(tiny.direction(0), 1, tokens="all")):
        assert_fresh(model, steered)
    with model.network.blocks[0].register_forward_hook(lambda *a: a[2] * 2):
        assert_fresh(model, stale)
    assert_fresh(tiny.model(template="own_system"), stale)
    assert_fresh(tiny.model(rms_norm_eps=0.1), stale)
    assert_fresh(ed.load(deepcopy(model.module).bfloat16(), tokenizer=model.tokenizer), stale)
    model.network.blocks[1].mlp.up_proj.weight.data[3, 5] += 1
    assert_fresh(model, stale)


def test_an_adapter_and_its_state_are_part_of_the_key(model):
    base = ed.capture(model, PROMPTS).values
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = ed.load(get_peft_model(tiny.module(), config), tokenizer=model.tokenizer)
    on = assert_fresh(adapted, base)
    with adapted.module.disable_adapter():
        assert torch.equal(assert_fresh(adapted, on), base)
    adapted.network.blocks[0].self_attn.v_proj.scaling["default"] *= 2
    assert_fresh(adapted, on)


def test_float16_is_never_stored(model):
    found = ed.capture(ed.load(model.module.half(), tokenizer=model.tokenizer), PROMPTS)
    stored = load_file(next(found.path.glob("shard-*")))
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}


def test_another_capture_is_not_overwritten(model, tmp_path):
    first = ed.capture(model, PROMPTS, out=tmp_path)
    with pytest.raises(ed.InputError, match="another"):
        ed.capture(model, PROMPTS[:3], out=tmp_path)
    assert torch.equal(ed.load_activations(tmp_path).values, first.values)


def test_labels_are_those_just_given_and_saving_keeps_them(model, tmp_path):
    for label in ("eval", "deploy"):
        found = ed.capture(model, ed.read_prompts([{"prompt": "Hi", "label": label}] * 2))
        assert found.prompts[0].label == label
    again = ed.load_activations(found.save(tmp_path / "copy"))
    assert again.prompts == found.prompts
    assert torch.equal(again.values, found.values)


def test_a_later_format_is_refused(model):
    path = ed.capture(model, PROMPTS).path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ed.InputError, match="version 99"):
        ed.load_activations(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "first"}, "Use one of"),
        ({"layers": 7}, "no layer 7"),
        ({"at": "reply"}, "needs replies"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(ed.InputError, match=message):
        ed.capture(model, PROMPTS, **options)
