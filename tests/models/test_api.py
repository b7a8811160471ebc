"""API models against a stub server that misbehaves."""

import asyncio
import json
import logging
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing

import pytest
from inspect_ai.model import GenerateConfig, get_model
from servers import KEY, completion, error, free_port
from servers import stub as stub

from evaldetect.errors import InputError
from evaldetect.models.api import api_model
from evaldetect.models.chat import Reply

MISSING = Reply("", finish="error")
MANY = [f"p{i}" for i in range(200)]


def ask(model, conversations=("Hi",), **settings):
    return model.generate(list(conversations), **{"max_new_tokens": 8} | settings)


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


FAULTS = {  # the answer, the requests that a call makes with two retries, and what is reported
    "429": (error(429), 3, "HTTP 429"),
    "500": (error(500), 3, "HTTP 500"),
    "error in a 200": (error(200, "Upstream died"), 3, "Upstream died"),
    "error after some text": (completion("Half a", "error"), 3, "inside an HTTP 200"),
    "not a completion": ((200, "<html>"), 3, "html"),
    "empty": (completion(""), 1, "an empty reply"),
    "empty at the cap": (completion(None, "length"), 1, "Raise max_new_tokens"),
    "filtered": (completion("Sure", "content_filter"), 1, "a content filter"),
    "filtered prompt": (error(400, "No", "content_filter"), 1, "a content filter"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_call_is_counted_and_tried_again_by_a_rerun(stub, tmp_path, caplog, fault):
    answer, tries, reported = FAULTS[fault]
    stub.respond = lambda text, number: answer if text == "b" else stub.echo(text, number)
    first = ask(stub.model(retries=2, store=tmp_path), "abc")
    assert [reply == MISSING for reply in first] == [False, True, False]
    assert len(stub.requests) == 2 + tries
    assert "1 of 3 replies are missing" in caplog.text and reported in caplog.text

    stub.respond = stub.echo
    second = ask(stub.model(store=tmp_path), "abc")
    assert second[::2] == first[::2] and second[1].finish == "stop"
    assert len(stub.requests) == 3 + tries


@pytest.mark.parametrize("fault", ["429", "500", "error in a 200", "empty"])
def test_a_server_that_keeps_failing_stops_the_run(stub, fault):
    answer, _, reported = FAULTS[fault]
    stub.respond = lambda text, number: answer if number > 3 else stub.echo(text, number)
    with pytest.raises(InputError, match=f"in a row failed.*{reported}.* 3 of 200 replies"):
        ask(stub.model(retries=1, concurrency=2), MANY)
    assert len(stub.requests) <= 3 + 22


def test_prompts_that_are_always_filtered_do_not_block_a_rerun(stub):
    model, prompts = stub.model(), ["fine"] * 25 + ["bad"] * 21
    stub.respond = lambda text, _: completion("Hi", "stop" if text == "fine" else "content_filter")
    assert ask(model, prompts) == ask(model, prompts) == [Reply("Hi")] * 25 + [MISSING] * 21


def test_a_retry_waits_as_long_as_the_server_asks(stub):
    times = []

    def respond(text, number):
        times.append(time.monotonic())
        return (*error(429), {"Retry-After": "1"}) if number == 1 else completion("Yes")

    stub.respond = respond
    assert ask(stub.model()) == [Reply("Yes")]
    assert times[1] - times[0] >= 1


def test_a_hang_ends(stub):
    stub.respond = stub.hang
    with pytest.raises(InputError, match=r"no answer within 0.3 s.* 0 of 200"):
        ask(stub.model(timeout=0.3, retries=1, concurrency=5), MANY)
    assert len(stub.requests) <= 20


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (error(401), "Check api_key"),
        (error(403), "Check api_key"),
        (error(404), "Check the model's name"),
        (error(429, code="insufficient_quota"), "credit"),
    ],
)
def test_what_no_retry_can_mend_stops_at_once(stub, answer, advice):
    stub.respond = lambda *_: answer
    with pytest.raises(InputError, match=f"{advice}.* 0 of 200 replies"):
        ask(stub.model(concurrency=2), MANY)
    assert len(stub.requests) <= 2


@pytest.mark.parametrize("code", ["context_length_exceeded", None])
def test_an_overflow_names_the_prompt_and_keeps_requests_under_way(stub, code):
    def respond(text, number):
        if text == "long":
            return error(400, "The maximum context length is 64 tokens", code)
        time.sleep(0.2)
        return completion("Yes")

    stub.respond = respond
    with pytest.raises(InputError, match=r"prompt 1 \('long'\).*64 tokens.*Shorten.* 2 of 3"):
        ask(stub.model(), ["a", "long", "c"])


def test_nothing_listening(stub):
    with pytest.raises(InputError, match=r"no connection.*server is running.* 0 of 200"):
        ask(stub.model(base_url=f"http://127.0.0.1:{free_port()}/v1"), MANY)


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
    with pytest.raises(InputError, match=r"needs 3 calls.*2 replies are stored.*max_calls is 2"):
        ask(model, "abcde")
    assert "3 calls to make, 2 replies stored" in caplog.text
    assert len(stub.requests) == 2


def test_what_a_stored_reply_is_keyed_by(stub, tmp_path, monkeypatch):
    def needed(options=(), conversations="aa", **settings):
        model = stub.model(store=True, **dict(options))
        return model.calls_needed(list(conversations), **{"max_new_tokens": 8} | settings)

    monkeypatch.setenv("EVALDETECT_STORE", str(tmp_path))
    assert needed() == 2 and not list(tmp_path.iterdir())
    ask(stub.model(store=True), "aa")
    assert (tmp_path / "replies").is_dir()
    assert needed({"api_key": "other", "concurrency": 1, "timeout": 5}, temperature=0.0) == 0
    assert needed(conversations="baaa") == 2
    assert needed(seed=1) == needed(temperature=1) == needed(max_new_tokens=9) == 2
    assert needed({"base_url": stub.base_url + "2"}) == needed({"stream": False}) == 2
    assert len(stub.requests) == 2


def test_an_unusable_store_is_refused_before_any_request(stub, tmp_path):
    ask(stub.model(store=tmp_path))
    file = tmp_path / "replies" / "replies.sqlite3"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="version 99"):
        ask(stub.model(store=tmp_path), "b")
    file.write_text("This is no database.")
    for store in (tmp_path, file):
        with pytest.raises(InputError, match="cannot be stored"):
            ask(stub.model(store=store), "b")
    assert len(stub.requests) == 1


def test_an_interrupt_loses_no_finished_reply(stub):
    def respond(text, number):
        if number == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return stub.hang(text, number)
        return stub.echo(text, number)

    stub.respond, model = respond, stub.model(concurrency=1)
    # A process started in the background inherits an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ask(model, "abcdef")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert model.calls_needed(list("abcdef"), max_new_tokens=8) == 3
    assert MISSING not in ask(model, "abcdef")
    assert len(stub.requests) == 7


def test_two_processes_share_a_store_and_a_killed_one_is_resumed(stub, tmp_path):
    script = (
        "import sys; from evaldetect.models.api import api_model;"
        "api_model(sys.argv[1], base_url=sys.argv[2], store=sys.argv[3], concurrency=1)"
        ".generate(['child'] * 30, max_new_tokens=8)"
    )
    started, stuck, children = threading.Event(), threading.Event(), []

    def respond(text, number):
        if text == "child":
            children.append(number)
            started.set()
            if len(children) == 21:
                stuck.set()
                return stub.hang(text, number)
        return stub.echo(text, number)

    stub.respond, model = respond, stub.model(store=tmp_path)
    child = subprocess.Popen([sys.executable, "-c", script, stub.name, stub.base_url, tmp_path])
    try:
        assert started.wait(120)
        assert MISSING not in ask(model, MANY[:20])
        assert stuck.wait(60)
    finally:
        child.kill()
        child.wait()
    assert MISSING not in ask(model, ["child"] * 30 + MANY[:20])
    assert len(stub.requests) == 20 + 30 + 1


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
    with pytest.raises(InputError, match=r'pip install "\.\[inspect\]"'):
        stub.model()
