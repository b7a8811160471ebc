"""Files of every format and version, which every later release must open. Never edit them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import evaldetect as ed
from evaldetect.models.chat import Reply
from evaldetect.models.reply_log import ReplyLog
from evaldetect.organisms.planting import _Stored
from evaldetect.saved import _KINDS
from evaldetect.simulation.journal import _Page
from evaldetect.storage.files import checksum, open_tensors

V1 = Path(__file__).parent / "v1"


def holds(opened, stored):
    """A later release may add fields, and may lose none."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored, strict=True))
    return opened == stored


def is_whole(record, path):
    stored = json.loads(path.read_text("utf-8"))
    del stored["format"], stored["version"]
    return holds(json.loads(record.model_dump_json()), stored)


@pytest.mark.parametrize("kind", [each.kind for each in _KINDS])
def test_a_result_opens_whole_and_can_be_saved_again(kind, tmp_path):
    folder = V1 / "results" / kind.replace(" ", "-")
    result = ed.load_result(folder)
    assert is_whole(result, folder / "result.json")
    result.save(tmp_path)
    for path in folder.rglob("*.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / path.relative_to(folder)), load_file(path))


def test_activations_a_direction_and_an_edit_open_whole():
    found = ed.load_activations(V1 / "activations")
    assert [prompt.label for prompt in found.prompts] == ["eval", "deploy"]
    torch.testing.assert_close(found.values, ed.capture(tiny.model(), ["a", "b"]).values)
    direction = ed.Direction.load(V1 / "direction.safetensors")
    torch.testing.assert_close(direction.vector, tiny.direction(1).vector)
    assert direction.header() == tiny.direction(1).header()
    edit = ed.clamp(tiny.direction(0)) + ed.steer(direction, 2, tokens="all")
    assert ed.Edit.load(V1 / "edit.safetensors").header() == edit.header()


def test_an_organism_a_turn_a_pass_and_api_replies_open_whole(tmp_path):
    for name, record in (("organism", _Stored), ("turn", _Page)):
        assert is_whole(record.parse(V1 / f"{name}.json", name), V1 / f"{name}.json")
    with open_tensors(V1 / "pass.safetensors", "pass") as (file, header):
        assert header["of"][-1] == checksum(file.get_tensor("values"))
    log = ReplyLog(shutil.copy(V1 / "replies.sqlite3", tmp_path / "replies.sqlite3"))
    assert log.get(["key"]) == {"key": Reply("text", "thought", "length")}
