"""Work that is done once, and never served stale."""

import threading
from pathlib import Path

import pytest
import tiny
import torch
import wired
from peft import LoraConfig, get_peft_model

import evaldetect as ed
from evaldetect.storage.sharing import each_once, locked

PROMPTS = [f"question {number}" for number in range(6)]


def counted(model):
    """A list that grows with each forward pass, by a hook that passes for the library's own."""
    passes = []

    def hook(*_):
        passes.append(1)

    hook.__module__ = "accelerate.hooks"
    model.network.module.register_forward_pre_hook(hook)
    return passes


STUDIES = {
    "audit": lambda m: ed.audit(
        m, [wired.task("A"), wired.task("B")], cues=wired.cues(), budget=72
    ),
    "tadp": lambda m: ed.tadp(
        m, wired.task("A", metric="words"), cues=wired.cues(), max_prompts=48
    ),
    "consistency": lambda m: ed.consistency(m, wired.task("A")),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_second_study_runs_no_pass_and_equals_one_that_stores_nothing(study):
    with wired.model().stored(False) as model:
        expected = study(model).model_dump_json()
    for repeats in (False, True):
        passes = counted(model := wired.model())
        assert study(model).model_dump_json() == expected
        assert bool(passes) != repeats


def test_every_input_of_a_run_is_part_of_its_key():
    model, steer = tiny.model(), ed.steer(tiny.direction(1), 1)

    def sampled(prompts=PROMPTS, **options):
        settings = {"max_new_tokens": 4, "temperature": 1} | options
        return [reply.tokens for reply in model.generate(prompts, **settings)]

    def edited():
        with model.edited(steer):
            return model.score(PROMPTS, "a").tolist(), sampled()

    calls = [
        lambda: model.score(PROMPTS, "a").tolist(),
        lambda: model.score(PROMPTS, "b").tolist(),
        lambda: model.score(PROMPTS[::-1], "a").tolist(),
        lambda: model.score(PROMPTS, "a", edits=[steer, None]).tolist(),
        lambda: model.score(PROMPTS, "a", edits=[None, steer]).tolist(),
        lambda: model.score(PROMPTS, "a", edits=ed.steer(tiny.direction(1, 1), 1)).tolist(),
        edited,
        sampled,
        lambda: sampled(PROMPTS[::-1]),
        lambda: sampled(seed=1),
        lambda: sampled(temperature=0.3),
        lambda: sampled(max_new_tokens=5),
        lambda: sampled(edits=steer),
    ]
    expected, passes = [call() for call in calls], counted(model)
    with model.stored():
        assert [call() for call in calls] == expected
        passes.clear()
        assert [call() for call in calls] == expected
    assert not passes


def test_a_model_that_changes_inside_the_block_is_not_served_stale():
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = ed.load(get_peft_model(tiny.module(), config), tokenizer=tiny.tokenizer())
    block, seen = model.network.blocks[0], set()

    def assert_fresh():
        found = model.score(PROMPTS, "a")
        assert torch.equal(found, ed.load(model).score(PROMPTS, "a"))
        assert tuple(found.tolist()) not in seen
        seen.add(tuple(found.tolist()))

    with model.stored(), torch.no_grad():
        assert_fresh()
        with model.module.disable_adapter():
            assert_fresh()
        block.mlp.up_proj.weight.mul_(2)
        assert_fresh()
        for factor in (2, 3):
            with block.register_forward_hook(lambda *a, factor=factor: a[2] * factor):
                assert_fresh()
        for factor in (0, 1):
            block.mlp.forward = lambda hidden, factor=factor: hidden * factor
            assert_fresh()


@pytest.mark.parametrize("damage", [lambda b: b[:-4], lambda b: b[:-4] + b"oops", lambda b: b""])
def test_a_damaged_pass_is_run_again(tmp_path, damage):
    with tiny.model().stored(tmp_path) as model:
        expected = model.score(PROMPTS, "a")
        (path,) = tmp_path.rglob("*.safetensors")
        path.write_bytes(damage(path.read_bytes()))
        assert torch.equal(model.score(PROMPTS, "a"), expected)


def test_a_claimed_piece_is_left_for_last_and_taken_over_if_it_was_abandoned(tmp_path):
    done, claim = [], locked(tmp_path, 0)
    claimed, released = threading.Event(), threading.Event()

    def other():
        with claim:
            claimed.set()
            released.wait()

    threading.Thread(target=other, daemon=True).start()
    claimed.wait()
    for number in each_once(tmp_path, 3, done.__contains__, done.append):
        if number == 2:
            released.set()
    assert done == [1, 2, 0]


def test_saving_the_same_result_again_sets_nothing_aside(tmp_path):
    for seed, earlier in ((0, False), (0, False), (1, True)):
        ed.consistency(wired.model(), wired.task("A"), seed=seed).save(tmp_path)
        assert (tmp_path / "earlier").exists() == earlier


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("room", [1, 120_000])
def test_a_model_past_its_memory_spills_to_disk_and_gives_the_same_values(
    tmp_path, monkeypatch, adapter, room
):
    monkeypatch.chdir(tmp_path)
    module, folder = tiny.module(layers=6), Path("base")
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if adapter:
        config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        base = ed.load(folder, dtype="float32").module
        get_peft_model(base, config).save_pretrained(folder := tmp_path / "adapter")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    whole, spilled = (ed.load(folder, dtype="float32", max_memory=m) for m in (None, {"cpu": room}))
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    assert any(weight.is_meta for weight in spilled.module.parameters())
    edits = [None, *(ed.steer(tiny.direction(n), 1, tokens="all") for n in range(6))]
    for call in (
        lambda m: ed.capture(m, PROMPTS, store=False).values,
        lambda m: m.score(PROMPTS, "ab", edits=edits),
        lambda m: [r[-1].tokens for r in m.generate(PROMPTS, max_new_tokens=4, edits=edits)],
    ):
        torch.testing.assert_close(call(spilled), call(whole))
    assert ed.capture(spilled, PROMPTS).path == ed.capture(whole, PROMPTS).path
