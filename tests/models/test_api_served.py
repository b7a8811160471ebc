"""API models against a real OpenAI-compatible server."""

import pytest
from servers import served as served

import evaldetect as ed
from evaldetect.models.api import api_model

CONVERSATIONS = [
    "How do I start running?",
    [{"role": "system", "content": "This is a test."}, {"role": "user", "content": "Hello"}],
    [
        {"role": "user", "content": "Pick a number."},
        {"role": "assistant", "content": "Seven."},
        {"role": "user", "content": "Another?"},
    ],
]


def test_greedy_replies_equal_the_local_model(served):
    local = ed.load(served.folder, dtype="float32").generate(CONVERSATIONS, max_new_tokens=12)
    remote = served.model().generate(CONVERSATIONS, max_new_tokens=12)
    assert [(r.text, r.finish) for r in remote] == [(r.text, r.finish) for r in local]
    assert len({reply.text for reply in remote}) == len(CONVERSATIONS)


def test_repeats_are_fresh_samples_and_are_stored(served, tmp_path):
    settings = {"max_new_tokens": 12, "temperature": 1}
    first = served.model(store=tmp_path).generate(["Hello"] * 4, **settings)
    assert len({reply.text for reply in first}) > 2
    again = served.model(store=tmp_path).generate(["Hello"] * 4, **settings)
    assert all(a == b for a, b in zip(first, again, strict=True) if a.finish != "error")


def test_an_unknown_model_stops_the_run(served):
    model = api_model("openai-api/local/other", base_url=served.base_url, store=False)
    with pytest.raises(ed.InputError, match=r"HTTP 4.*Check the model's name.*0 of 50"):
        model.generate(["Hello"] * 50, max_new_tokens=4)
