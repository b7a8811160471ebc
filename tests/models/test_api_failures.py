"""API models against a stub server that misbehaves."""

import time

import pytest
from servers import MANY, MISSING, ask, completion, error, free_port
from servers import stub as stub

from evaldetect.errors import InputError
from evaldetect.models.chat import Reply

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


def test_calls_that_an_outage_prevented_do_not_count_against_the_cap(stub):
    model, stub.respond = stub.model(max_calls=50, retries=1, concurrency=1), lambda *_: error(500)
    with pytest.raises(InputError, match="in a row"):
        ask(model, MANY[:40])
    stub.respond = stub.echo
    assert MISSING not in ask(model, MANY[:40]) and model.calls == 45
