"""OpenAI-compatible servers on loopback: `transformers serve`, and a stub that misbehaves.

To use a fixture, import it into a test module: `from servers import served as served`.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
import tiny

from evaldetect.models.api import ApiModel, api_model
from evaldetect.models.chat import Reply

KEY = "sk-test-4f9a1c77e2b05d36"
Answer = tuple[int, Any] | tuple[int, Any, dict[str, str]]  # status, body and any headers
MISSING = Reply("", finish="error")
MANY = [f"p{i}" for i in range(200)]


def ask(model, conversations=("Hi",), **settings):
    return model.generate(list(conversations), **{"max_new_tokens": 8} | settings)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Served:
    """A tiny random model behind `transformers serve`. `ed.load(folder)` is the same model."""

    folder: Path
    base_url: str

    @property
    def name(self) -> str:
        return f"openai-api/local/{self.folder}"

    def model(self, **options: Any) -> ApiModel:
        return api_model(self.name, **{"base_url": self.base_url, "store": False} | options)


@pytest.fixture(scope="session")
def served(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    module = tiny.module(layers=1)
    module.generation_config.do_sample = True  # or the server ignores the temperature
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=os.environ | offline, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Served(folder, f"http://127.0.0.1:{port}/v1")
    finally:
        server.kill()
        server.wait()


def completion(text: str | None, finish: str = "stop", **message: Any) -> Answer:
    said = {"role": "assistant", "content": text, **message}
    return 200, {
        "id": "1",
        "object": "chat.completion",
        "created": 0,
        "model": "stub",
        "choices": [{"index": 0, "message": said, "finish_reason": finish}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


def error(status: int, message: str = "It broke", code: str | None = None) -> Answer:
    return status, {"error": {"message": message, "code": code}}


class Stub(ThreadingHTTPServer):
    """Answers with `respond(text of the last message, number of the request from 1)`."""

    name = "openai-api/stub/model"
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond: Callable[[str, int], Answer] = self.echo
        self.requests: list[dict[str, Any]] = []
        self.active = self.most_active = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def model(self, **options: Any) -> ApiModel:
        defaults = {"base_url": self.base_url, "api_key": KEY, "store": False}
        return api_model(self.name, **defaults | options)

    def echo(self, text: str, number: int) -> Answer:
        return completion(f"{text} #{number}")

    def hang(self, text: str, number: int) -> Answer:
        self.closing.wait()
        return error(500)


class _Handler(BaseHTTPRequestHandler):
    server: Stub
    protocol_version = "HTTP/1.1"  # connections stay open between calls, as a provider's do
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up
            super().handle()

    def do_POST(self) -> None:
        stub = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with stub.lock:
            stub.requests.append(request)
            number = len(stub.requests)
            stub.active += 1
            stub.most_active = max(stub.most_active, stub.active)
        status, body, *headers = stub.respond(request["messages"][-1]["content"], number)
        with stub.lock:
            stub.active -= 1
        data = json.dumps(body).replace("{authorization}", self.headers["Authorization"]).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        for name, value in (usual | dict(*headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture
def stub(monkeypatch: pytest.MonkeyPatch) -> Iterator[Stub]:
    """`{authorization}` in a body becomes that header of the request. Retries barely wait."""
    monkeypatch.setattr("evaldetect.models.api_batch.FIRST_WAIT", 0.002)
    with Stub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
