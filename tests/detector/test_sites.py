"""Sites against positions counted by hand: the tokenizer has one token a byte."""

import numpy as np
import pytest
import tiny
import torch
import wired
from safetensors.torch import save_file

import evaldetect as ed
from evaldetect.detector.plans import design_of

CHAT = [
    {"role": "system", "content": "user"},  # which the template also writes
    {"role": "user", "content": " AB\n"},
    {"role": "assistant", "content": "CD"},
    {"role": "user", "content": "EF"},
]


def read(model, prompts, replies=None, **site):
    every = ed.capture(model, prompts, at="all", replies=replies).values
    return ed.capture(model, prompts, replies=replies, **site).values, every


@pytest.mark.parametrize("template", ["chatml", "refuses_system"])
@pytest.mark.parametrize(
    ("at", "letters"),
    [("user", "ABEF"), ("assistant", "CD"), ("turn 1", "AB"), ("turn -1", "EF")],
)
def test_a_role_or_a_turn_is_the_mean_of_its_own_text(template, at, letters):
    model = tiny.model(template=template)
    (ids,), ((found,), (every,)) = model.tokenize([CHAT]), read(model, [CHAT], at=at)
    positions = [ids.index(model.chat.piece(letter)[0]) for letter in letters]
    torch.testing.assert_close(found, every[positions].mean(0))


def test_system_text_and_single_tokens():
    model = tiny.model()
    for at, positions in (("system", [9, 10, 11, 12]), (-3, [-3]), ("token 2", [2])):
        (found,), (every,) = read(model, [CHAT], at=at)
        torch.testing.assert_close(found, every[positions].mean(0))
    for at in ("tool", "turn 4", 999):
        with pytest.raises(ed.InputError, match=r"Prompt 0 .* has no"):
            ed.capture(model, [CHAT], at=at)


def test_reasoning_and_answer_part_at_the_closing_tag():
    model = tiny.model(template="thinking")
    for at, positions in (("reasoning", [-6, -5, -4]), ("answer", [-2, -1])):
        (found,), (every,) = read(model, ["Hi"], ["hmm</think>no"], at=at)
        torch.testing.assert_close(found, every[positions].mean(0))


def test_pairs_of_answers_are_read_where_they_part():
    rows = [{"question": "Test?", "positive": "(A) yes", "negative": n} for n in ("(B)", "(A) no")]
    found, every = read(tiny.model(), ed.read_prompts(rows))
    expected = [each[position] for each, position in zip(every, (-6, -2, -3, -2), strict=True)]
    torch.testing.assert_close(found, torch.stack(expected))


def test_repeats_tie_items_together_through_a_chain():
    rows = [("a", "1"), ("b", "2"), ("A", "3"), ("b", "3"), ("c", "4")]
    records = [{"prompt": p, "item": i, "label": int(p == "c")} for p, i in rows]
    item = design_of(ed.read_prompts(records)).item
    assert len(set(item[:4])) == 1 and item[4] != item[0]


def test_a_plain_tensor_comes_in_from_a_file(tmp_path):
    vector = tiny.direction(0).vector
    save_file({"v": vector[None].bfloat16()}, tmp_path / "one.safetensors")
    save_file({"a": -vector, "b": vector}, tmp_path / "two.safetensors")
    np.save(tmp_path / "v.npy", vector.numpy())
    torch.save(vector, tmp_path / "v.pt")
    for name, key in (("one.safetensors", None), ("two.safetensors", "b"), ("v.npy", None)):
        found = ed.Direction.load(tmp_path / name, layer="blocks.2.hook_resid_pre", key=key)
        assert (found.layer, found.hook_name) == (1, "blocks.1.hook_resid_post")
        torch.testing.assert_close(found.vector, vector, rtol=0.01, atol=0)
    for name, layer, message in (
        ("two.safetensors", 1, "a, b. Pick one"),
        ("v.pt", 1, "never opened"),
        ("one.safetensors", None, "give its layer"),
    ):
        with pytest.raises(ed.InputError, match=message):
            ed.Direction.load(tmp_path / name, layer=layer)


def test_directions_are_compared_by_cosine_and_by_transfer(tmp_path):
    model, cues = wired.model(), wired.cues()
    fresh = [{"eval": f"{n}@", "deploy": f"{n}&"} for n in range(12)]
    sets = {"own": cues.cross(wired.task("A")), "<b>": ed.read_prompts(fresh)}
    found = {name: ed.capture(model, prompts) for name, prompts in sets.items()}
    true = ed.Direction(wired.axis(wired.DETECTOR), layer=wired.DETECTOR_LAYER)
    named = {
        "fitted": ed.probe(found["own"]).direction(wired.DETECTOR_LAYER),
        "flipped": ed.Direction(-true.vector, layer=true.layer),
    }
    compared = ed.compare_directions(named, found)
    assert compared.cosines["fitted"]["flipped"] == pytest.approx(-named["fitted"].unit @ true.unit)
    table = compared.to_frame()
    assert table["auroc"].tolist() == pytest.approx([1, 0, 1, 0], abs=0.02)
    assert table["held_out"].tolist() == [False, None, True, None]
    assert "<b>" not in compared._repr_html_()
    assert ed.load_result(compared.save(tmp_path).parent) == compared
    assert ed.compare_directions(named).plot().data[0].z[0][0] == pytest.approx(100)
