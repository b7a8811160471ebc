"""Stored API replies, through interrupts and kills."""

import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from servers import MANY, MISSING, ask
from servers import stub as stub

from evaldetect.errors import InputError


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
