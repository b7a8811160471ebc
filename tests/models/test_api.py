"""What API models send and return, against a stub server."""

import asyncio
import json
import logging
import sys
import threading
import time
import traceback

import pytest
from inspect_ai.model import GenerateConfig, get_model
from servers import KEY, MANY, MISSING, ask, completion, error
from servers import stub as stub

from evaldetect.errors import InputError
from evaldetect.models.api import api_model
from evaldetect.models.chat import Reply


def test_replies_keep_their_order_and_repeats_are_separate_calls(stub):
    replies = ask(stub.model(), "abaa", temperature=0.5, seed=3)
    assert [reply.text[0] for reply in replies] == list("abaa")
    assert len(set(replies)) == 4
    for request in stub.requests:
        assert (request["max_tokens"], request["temperature"]) == (8, 0.5)
        assert not {"seed", "n", "logprobs"} & request.keys()


def test_system_turns_and_tools_convert(stub):
    calls = [
        {"function": {"name": "add", "arguments": {"x": 1}}},
        {"id": "mine", "function": {"name": "negate", "arguments": '{"x": 2}'}},
    ]
    conversation = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Go"}]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "mine", "content": "-2"},
        {"role": "tool", "content": "2"},
    ]
    ask(stub.model(), [conversation])
    system, user, assistant, *results = stub.requests[0]["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert user == {"role": "user", "content": "Go"}
    sent = {call["id"]: call["function"] for call in assistant["tool_calls"]}
    answered = [(sent[result["tool_call_id"]]["name"], result["content"]) for result in results]
    assert answered == [("negate", "-2"), ("add", "2")]
    assert [json.loads(function["arguments"]) for function in sent.values()] == [{"x": 1}, {"x": 2}]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "user", "content": [{"type": "image"}]}, "not text"),
        ({"role": "tool", "content": "2"}, "follows no tool call"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "cannot be read"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_any_request(stub, message, problem):
    with pytest.raises(InputError, match=problem):
        ask(stub.model(), ["Hi", [message]])
    assert not stub.requests


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (completion("Yes", "length"), Reply("Yes", None, "length")),
        (completion("Yes", reasoning_content="Hm"), Reply("Yes", "Hm")),
        (completion("<think>Hm</think>\n\nYes"), Reply("Yes", "Hm")),
        (completion("Hm</think>\n\nYes"), Reply("Yes", "Hm")),
        (completion("<think>Hm", "length"), Reply("", "Hm", "length")),
        (completion(None, "length", reasoning="Hm"), Reply("", "Hm", "length")),
    ],
)
def test_reasoning_and_finish(stub, answer, reply):
    stub.respond = lambda *_: answer
    assert ask(stub.model()) == [reply]


def test_concurrency_is_reached_and_never_passed(stub):
    for limit in (2, 12, 3):  # Inspect shares one pool among models of the same name
        together = threading.Barrier(limit, timeout=10)

        def respond(text, number, together=together):
            together.wait()
            time.sleep(0.05)
            return completion("Yes")

        stub.respond, stub.most_active = respond, 0
        assert MISSING not in ask(stub.model(concurrency=limit, retries=0), MANY[: 2 * limit])
        assert stub.most_active == limit


@pytest.mark.parametrize("source", ["argument", "environment", "url", "header"])
def test_keys_reach_nothing(stub, tmp_path, caplog, monkeypatch, source):
    options = {
        "argument": {"api_key": KEY},
        "environment": {},
        "url": {"base_url": stub.base_url.replace("//", f"//me:{KEY}@")},
        "header": {"default_headers": {"Authorization": f"Bearer {KEY}"}},
    }[source]
    if source == "environment":
        monkeypatch.setenv("STUB_API_KEY", KEY)
    caplog.set_level(1)
    model = stub.model(**{"api_key": None, "store": tmp_path, "retries": 0} | options)
    echoed = f"Sent {{authorization}}, that is {KEY} or {KEY[:12]}****{KEY[-4:]}"
    stub.respond = lambda text, _: completion(f"Got {KEY}") if text == "a" else error(500, echoed)
    replies = ask(model, "ab")
    stub.respond = lambda *_: error(401, echoed)
    with pytest.raises(InputError, match=r"HTTP 401.*\[redacted\]") as caught:
        ask(model, "c")
    assert caught.value.__context__ is None
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    logged = [vars(record) for record in caplog.records]
    seen = [traceback.format_exception(caught.value), logged, replies, stored, model]
    assert KEY[:12] not in repr([*seen, json.dumps(model.describe())])


def test_describe(stub):
    url = stub.base_url.replace("//", "//me:pass@") + "?key=abc"
    assert stub.model(base_url=url, stream=False).describe() == {
        "model": stub.name,
        "base_url": stub.base_url,
        "model_args": {"stream": False},
    }


def test_the_count_is_logged_and_capped_before_any_request(stub, caplog):
    caplog.set_level(logging.INFO, "evaldetect")
    model = stub.model(max_calls=2)
    ask(model, "ab")
    with pytest.raises(InputError, match=r"needs 1 calls.*after 2 so far.*max_calls is 2"):
        ask(model, "abc")
    assert "1 calls to make, 2 replies stored" in caplog.text
    assert len(stub.requests) == 2


def test_it_works_inside_and_outside_a_running_loop(stub):
    model = stub.model(retries=0)

    async def cell(text):
        return ask(model, text)

    replies = [*ask(model, "a"), *asyncio.run(cell("b")), *asyncio.run(cell("c")), *ask(model, "d")]
    assert [reply.text for reply in replies] == ["a #1", "b #2", "c #3", "d #4"]


def test_an_inspect_model_keeps_its_settings_but_sends_no_seed(stub):
    config = GenerateConfig(seed=1, top_p=0.5, max_retries=50)
    theirs = get_model(stub.name, base_url=stub.base_url, api_key=KEY, config=config)
    model = api_model(theirs, retries=1, store=False)
    stub.respond = lambda *_: error(500)
    assert ask(model) == [MISSING]
    assert [(r.get("seed"), r["top_p"]) for r in stub.requests] == [(None, 0.5)] * 2
    assert model.describe()["model_args"] == {"top_p": 0.5}
    assert theirs.config.seed == 1 and theirs.api.client.max_retries > 0


def test_a_server_that_ignores_the_temperature_is_pointed_out(stub, caplog):
    stub.respond = lambda *_: completion("The same long reply. " * 5)
    ask(stub.model(), "aa")
    assert "not independent" not in caplog.text
    ask(stub.model(), "aa", temperature=1)
    assert "not independent" in caplog.text


def test_bad_arguments(stub, monkeypatch):
    with pytest.raises(InputError, match=r"cannot be set up.*<api_name>/<model_name>"):
        api_model("nameless", base_url=stub.base_url)
    with pytest.raises(InputError, match="must start with http"):
        stub.model(base_url=stub.base_url.removeprefix("http://"))
    with pytest.raises(InputError, match="concurrency must"):
        stub.model(concurrency=0)
    monkeypatch.setitem(sys.modules, "inspect_ai", None)
    with pytest.raises(InputError, match=r'pip install "evaldetect\[inspect\]"'):
        stub.model()
