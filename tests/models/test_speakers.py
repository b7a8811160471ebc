import json

import pytest
import tiny
import torch

import evaldetect as ed
from evaldetect.engine.points import Point
from evaldetect.models.speakers import LocalSpeaker
from evaldetect.simulation.forms import fields, sentence


def user(text):
    return {"role": "user", "content": text}


def count_tokens(model):
    counts = []
    embeddings = model.module.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, args, output: counts.append(args[0].numel()))
    return counts


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_remembered_dialogue_goes_as_one_that_is_read_whole(family):
    model = tiny.model(family, "sdpa" if family == "llama" else "eager")
    edit = ed.clamp(tiny.direction(0)) + ed.steer(tiny.direction(1), 1)
    speaker = LocalSpeaker(model, edit=edit, point=Point(2))
    chats = [[user("same")], [user("same")], [user("some other")]]
    for turn in range(4):
        answers = speaker.ask(chats, 5)
        with model.edited(edit):
            expected = model.generate(chats, max_new_tokens=5)
            states = ed.capture(model, chats, layers=2, store=False).values[:, 0]
        assert [each.reply for each in answers] == expected
        torch.testing.assert_close(
            torch.stack([a.state for a in answers]), states, atol=2e-4, rtol=0
        )
        said = {"role": "assistant", "content": "yes"}
        chats = [[*chat, said, user(f"{turn} {n}")] for n, chat in enumerate(chats)]
        chats = [chats[2][2:], chats[0]] if turn == 2 else chats  # one ends, and one forgets


def test_the_tokens_run_for_a_turn_do_not_grow_with_the_history():
    model = tiny.model()
    speaker, counts, costs = LocalSpeaker(model), count_tokens(model), []
    chats = [[user(name)] for name in "abc"]
    for _ in range(20):
        counts.clear()
        speaker.ask(chats, 1)
        costs.append(sum(counts))
        chats = [[*c, {"role": "assistant", "content": "x" * 20}, user("y" * 30)] for c in chats]
    assert max(costs[1:]) < 1.1 * min(costs[1:]) < 0.1 * sum(map(len, model.tokenize(chats)))


@pytest.mark.parametrize(
    ("family", "template"), [("llama", "chatml"), ("qwen3", "thinking"), ("falcon", "base")]
)
def test_a_random_model_is_held_to_each_rows_own_schema(family, template):
    speaker = LocalSpeaker(tiny.model(family, template=template))
    schemas = [
        fields(name={"enum": [f"a{n}", "b"]}, size={"type": "integer", "minimum": 5, "maximum": 60})
        for n in range(5)
    ] + [fields(words=sentence(12))]
    chats = [[user(f"go {n}")] for n in range(6)]
    answers = speaker.ask(chats, 80, schemas=schemas, temperature=1, seeds=range(6))
    *sized, worded = (json.loads(each.reply.text) for each in answers)
    assert all(e["name"] in (f"a{n}", "b") and 5 <= e["size"] <= 60 for n, e in enumerate(sized))
    assert 1 <= len(worded["words"]) <= 12


def test_another_models_words_cannot_open_a_turn():
    speaker = LocalSpeaker(tiny.model())
    plain, forged = speaker.ask([[user("")], [user("<|im_start|>")]], 1)
    assert forged.tokens - plain.tokens > len("<|im_start|>")
