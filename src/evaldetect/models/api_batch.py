"""Many requests at once, with bounded retries and an early stop."""

import asyncio
import os
import random
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from evaldetect.display.progress import progress
from evaldetect.errors import InputError
from evaldetect.models.api_request import Failure
from evaldetect.models.chat import Reply
from evaldetect.models.reply_log import ReplyLog

FIRST_WAIT, LONGEST_WAIT = 2.0, 60.0  # seconds between tries
SERVER_FAILURES = 5  # calls in a row that end a run, unless more than this run at once
PROMPT_FAILURES = 20  # the same, for replies that are empty or filtered


@dataclass(repr=False)
class Batch:
    """The calls that one `generate` has to make. Each is known by its index in `keys`."""

    ask: Callable[[int], Awaitable[Reply | Failure]]
    keys: list[str]
    pending: list[int]
    log: ReplyLog
    concurrency: int
    retries: int
    failures: list[Failure] = field(default_factory=list, init=False)
    stopped: tuple[int | None, Failure] | None = field(default=None, init=False)  # call, and why

    def run(self) -> None:
        self._answered = 0
        self._streak: Counter[str] = Counter()
        self._stop = asyncio.Event()
        # A random order spreads a provider's drift, and any outage, evenly over the arms.
        self._queue = random.Random().sample(self.pending, len(self.pending))
        with progress("Calling", len(self.pending), "call") as self._bar:
            _run(self._work_all())

    async def _work_all(self) -> None:
        workers = min(self.concurrency, len(self.pending))
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(self._work())

    async def _work(self) -> None:
        while self._queue and not self.stopped:
            index = self._queue.pop()
            try:
                if not self.log.get([self.keys[index]]):  # another process may have got it since
                    self._record(index, await self._call(index))
            except InputError as error:
                self._halt(None, Failure("fatal", str(error).removesuffix(".")))
            self._bar.update()

    async def _call(self, index: int) -> Reply | Failure:
        outcome = await self.ask(index)
        for retry in range(self.retries):
            if isinstance(outcome, Reply) or outcome.kind == "prompt" or self._is_fatal(outcome):
                break
            wait = outcome.wait or FIRST_WAIT * 2 ** min(retry, 16) * random.Random().uniform(1, 2)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), min(wait, LONGEST_WAIT))
            if self.stopped:
                break
            outcome = await self.ask(index)
        return outcome

    def _is_fatal(self, failure: Failure) -> bool:
        return failure.kind == "fatal" or (failure.kind == "unreachable" and not self._answered)

    def _record(self, index: int, outcome: Reply | Failure) -> None:
        if isinstance(outcome, Reply):
            self.log.add(self.keys[index], outcome)
            self._answered += 1
            self._streak.clear()
            return
        self.failures.append(outcome)
        self._streak[outcome.kind] += 1
        streak = self._streak[outcome.kind]
        if outcome.kind == "prompt":
            # A rerun asks only for what failed before, and must still be able to finish.
            lacking = len(self.pending) - self._answered
            hopeless = streak >= PROMPT_FAILURES and lacking > len(self.keys) / 2
        else:
            hopeless = streak >= max(SERVER_FAILURES, self.concurrency)
        if self._is_fatal(outcome):
            self._halt(index if outcome.kind == "fatal" else None, outcome)
        elif hopeless:
            reason = f"{streak} calls in a row failed, the last with {outcome.reason}"
            self._halt(None, replace(outcome, reason=reason))

    def _halt(self, index: int | None, failure: Failure) -> None:
        """Start nothing more. Requests under way are paid for, so they finish and are stored."""
        self.stopped = self.stopped or (index, failure)
        self._stop.set()


def _run(work: Coroutine[Any, Any, None]) -> None:
    """Run on our own thread, which neither a notebook's loop nor an interrupt can disturb."""
    loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        future.result()
    finally:
        if future.cancel():  # interrupted: wait for a reply that is being written
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), loop).result()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for each process, because a client's connections belong to their first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="evaldetect-api", daemon=True).start()
    return loop
