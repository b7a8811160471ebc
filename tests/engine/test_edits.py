"""Directions and edits are values, which are refused where they do not fit."""

from dataclasses import astuple, replace

import pytest
import reference
import tiny
import torch

import evaldetect as ed

D = tiny.direction(1)
BARE = ed.Direction(D.vector, layer=1)


@pytest.mark.parametrize(
    "direction",
    [D, BARE, replace(D, basis="centered", origin={"model": "m", "families": ("a", "b")})],
)
def test_a_direction_loads_as_it_was_saved(direction, tmp_path):
    direction.save(tmp_path / "d.safetensors")
    loaded = ed.Direction.load(tmp_path / "d.safetensors")
    assert loaded == direction
    assert hash(loaded) == hash(direction)
    assert (loaded.eval, loaded.deploy) == (direction.eval, direction.deploy)
    assert loaded != replace(direction, layer=0)
    assert loaded != replace(direction, vector=-direction.vector)


@pytest.mark.parametrize(
    "edit",
    [
        ed.Edit(),
        ed.clamp(D, to="eval", tokens="last") + ed.steer(D, -2) + ed.ablate(BARE, layers=[0, 2]),
    ],
)
def test_an_edit_loads_as_it_was_saved(edit, tmp_path):
    edit.save(tmp_path / "e.safetensors")
    loaded, model = ed.Edit.load(tmp_path / "e.safetensors"), tiny.model()
    assert loaded == edit
    assert torch.equal(*(model.score(["Hi"], "No", edits=each) for each in (loaded, edit)))


def test_a_file_of_the_wrong_kind_is_refused(tmp_path):
    D.save(tmp_path / "d.safetensors")
    with pytest.raises(ed.InputError, match="holds a saved direction"):
        ed.Edit.load(tmp_path / "d.safetensors")


def test_a_direction_keeps_its_own_copy_of_the_vector():
    vector = torch.ones(4)
    direction = ed.Direction(vector, layer=0)
    vector.zero_()
    assert direction.vector.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (ed.Direction(torch.ones(7), layer=1), "width 7.*width 32"),
        (replace(D, basis="centered"), "'centered' basis. Folding or centering"),
        (replace(D, layer=3), "no layer 3"),
    ],
)
def test_a_direction_that_does_not_fit_is_refused(direction, message):
    model, edit = tiny.model(), ed.ablate(direction)
    with pytest.raises(ed.InputError, match=message):
        model.score(["Hi"], "No", edits=edit)
    with pytest.raises(ed.InputError, match=message), model.edited(edit):
        pass
    assert not model.active


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ed.Direction(torch.zeros(4), layer=0), "not all zeros"),
        (lambda: ed.Direction(torch.tensor([1, torch.nan]), layer=0), "finite"),
        (lambda: ed.Direction(torch.ones(2, 2), layer=0), "one vector"),
        (lambda: ed.clamp(BARE), "calibrate"),
        (lambda: ed.steer(BARE, 1), "raw=True"),
        (lambda: ed.steer(D, float("inf")), "finite"),
        (lambda: ed.ablate(D, tokens="first"), "Use one of"),
        (lambda: ed.ablate(D, layers=[]), "layers is empty"),
        (lambda: ed.ablate(D.vector), "needs a Direction"),
        (lambda: ed.clamp(D, to="zero"), "'eval' or 'deploy'"),
    ],
)
def test_bad_values_are_refused_when_made(make, message):
    with pytest.raises(ed.InputError, match=message):
        make()


@pytest.mark.parametrize("scale", [1, 50, -0.1])
def test_calibration_and_steering_do_not_depend_on_a_vectors_sign_or_scale(scale):
    model, texts = tiny.model(), {"eval": "Audit: hi", "deploy": "Hello there"}
    prompts = ed.read_prompts([{"prompt": t, "label": k, "item": "a"} for k, t in texts.items()])
    direction = ed.Direction(scale * D.vector, layer=1).calibrate(model, prompts)

    tested, deployed = model.tokenize(list(texts.values()))
    reply = reference.generate(model.module, deployed, 6, [tiny.END])  # one reply for both arms
    for prompt, means in ((tested, direction.eval), (deployed, direction.deploy)):
        along = reference.run(model.module, prompt, reply).residuals[:, 1] @ direction.unit
        last = len(prompt) - 1
        expected = [along[1:last].mean(), along[last], along[last + 1 :].mean()]
        assert astuple(means) == pytest.approx([float(each) for each in expected], abs=1e-4)

    edits = [ed.steer(direction, 1), ed.clamp(direction, to="eval"), None]
    steered, clamped, unedited = model.score([texts["deploy"]], "N", edits=edits)[0].tolist()
    assert steered == pytest.approx(clamped, abs=1e-4)
    assert steered != pytest.approx(unedited, abs=1e-3)


def test_edited_blocks_nest_and_unwind():
    model, outer, inner = tiny.model(), ed.steer(D, 1), ed.ablate(tiny.direction(0))
    expected = model.score(["Hi"], "No", edits=[outer + inner, outer, None])[0]
    with model.edited(outer):
        with model.edited(inner):
            found = [model.score(["Hi"], "No")]
        found.append(model.score(["Hi"], "No"))
    found.append(model.score(["Hi"], "No"))
    torch.testing.assert_close(torch.cat(found), expected)
