"""Models behind an API, reached through Inspect's model layer."""

import copy
import hashlib
import json
import logging
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

lazy from inspect_ai.model import GenerateConfig, Model, get_model

from evaldetect.engine.sampling import check_sampling
from evaldetect.errors import InputError, require_extra
from evaldetect.models.chat import Reply, excerpt
from evaldetect.models.redaction import Redactor, public, public_url
from evaldetect.models.reply_log import ReplyLog
from evaldetect.prompts.conversations import Conversation, Message
from evaldetect.prompts.promptset import PromptSet, as_prompts
from evaldetect.storage.sharing import store_root
lazy from evaldetect.models.api_batch import Batch
lazy from evaldetect.models.api_request import Failure, request, supervised, to_inspect
lazy from evaldetect.storage.files import PathLike

logger = logging.getLogger("evaldetect")

MISSING = Reply("", finish="error")
# Settings of an Inspect model that we decide, or that would make repeats the same sample.
_OURS = {
    *("seed", "num_choices", "cache", "batch", "max_tokens", "temperature"),
    *("max_retries", "max_transient_retries", "max_connections", "adaptive_connections"),
    *("timeout", "attempt_timeout", "stream_idle_timeout", "client_timeout"),
}
_REASON_LENGTH = 400
_SURELY_VARIES = 80  # characters: a sampled reply this long does not recur by chance


def api_model(
    name: str | Model,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    concurrency: int = 8,
    retries: int = 4,
    timeout: float = 120.0,
    max_calls: int | None = None,
    store: PathLike | bool = True,
    **model_args: Any,
) -> ApiModel:
    """A model behind an API: an Inspect name such as "openai/gpt-4o", or an Inspect model.

    A call is tried `1 + retries` times at most, for `timeout` seconds each. The model makes
    `max_calls` calls at most, in all. Replies go to `replies/` under `store` (by default
    `$EVALDETECT_STORE`, or `activations/`); `store=False` keeps them in memory only.
    """
    require_extra("inspect_ai", "inspect", "An API model")

    if concurrency < 1 or retries < 0 or not 0 < timeout < float("inf") or (max_calls or 0) < 0:
        raise InputError(
            "concurrency must be at least 1, retries and max_calls at least 0, and timeout a "
            "positive number of seconds."
        )
    if isinstance(name, str):
        model = _get_model(name, base_url, api_key, model_args)
    elif not isinstance(name, Model):
        raise InputError(f"Expected a name or an Inspect model, not a {type(name).__name__}.")
    elif base_url or api_key or model_args:
        raise InputError("An Inspect model has its own base_url, api_key and arguments.")
    else:
        model = name
    root = store_root(store)
    log = ReplyLog(root / "replies" / "replies.sqlite3" if root else None)
    return ApiModel(model, log, concurrency, retries, timeout, max_calls)


class ApiModel:
    """What `ed.api_model` returns."""

    def __init__(
        self,
        model: Model,
        log: ReplyLog,
        concurrency: int,
        retries: int,
        timeout: float,
        max_calls: int | None,
    ) -> None:
        self.name = str(model)
        self.concurrency, self.retries = concurrency, retries
        self.timeout, self.max_calls, self.calls = timeout, max_calls, 0
        self._log = log
        self._model = copy.copy(model)  # the caller's model keeps its settings
        self._model.config = model.config.model_copy(update=dict.fromkeys(_OURS))
        self._url = model.api.base_url
        arguments = model.model_args | model.config.model_dump(exclude_none=True)
        self._arguments = public({k: v for k, v in arguments.items() if k not in _OURS})
        self._redact = Redactor([model.api.api_key], self._url, arguments)

    def __repr__(self) -> str:
        where = f", base_url={public_url(self._url)!r}" if self._url else ""
        return f"ApiModel({self.name!r}{where})"

    def describe(self) -> dict[str, Any]:
        """What a result records about the model that gave it."""
        arguments = json.loads(self._redact.reply(json.dumps(self._arguments)))
        return {"model": self.name, "base_url": public_url(self._url), "model_args": arguments}

    def calls_needed(
        self,
        conversations: PromptSet | Sequence[Conversation],
        *,
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
    ) -> int:
        """How many calls `generate` would make, given the stored replies. Makes no request."""
        chats = [prompt.messages for prompt in as_prompts(conversations)]
        keys = self._keys(chats, max_new_tokens, temperature, seed)
        return len(keys) - len(self._log.get(keys))

    def afford(self, calls: int) -> None:
        """Refuse work that would take this model past `max_calls`."""
        if self.max_calls is not None and self.calls + calls > self.max_calls:
            raise InputError(
                f"This needs {calls} calls to {self.name}, after {self.calls} so far, and "
                f"max_calls is {self.max_calls}. Raise it, or ask for less."
            )

    def generate(
        self,
        conversations: PromptSet | Sequence[Conversation],
        *,
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[Reply]:
        """A reply for each conversation. One that could not be had has `finish="error"`.

        Repeats of a conversation are fresh samples. `seed` names a set of stored samples, and is
        never sent.
        """
        chats = [prompt.messages for prompt in as_prompts(conversations)]
        keys = self._keys(chats, max_new_tokens, temperature, seed)
        with self._log.claimed(keys):
            return self._generate(chats, keys, max_new_tokens, temperature)

    def _generate(
        self, chats: list[list[Message]], keys: list[str], max_new_tokens: int, temperature: float
    ) -> list[Reply]:
        stored = self._log.get(keys)
        pending = [index for index, key in enumerate(keys) if key not in stored]
        logger.info(
            "%s: %d calls to make, %d replies stored.", self.name, len(pending), len(stored)
        )
        self.afford(len(pending))
        if pending:
            batch = self._call(chats, keys, pending, max_new_tokens, temperature)
            stored = self._log.get(keys)
            self._report(batch, chats, len(stored))
        replies = [stored.get(key, MISSING) for key in keys]
        if temperature > 0 and _never_varies(chats, replies):
            logger.warning(
                "%s gave the same reply to every repeat of a prompt. The server may be ignoring "
                "the temperature, and identical samples are not independent trials.",
                self.name,
            )
        return replies

    def _keys(
        self, chats: list[list[Message]], max_new_tokens: int, temperature: float, seed: int
    ) -> list[str]:
        check_sampling(max_new_tokens, temperature)
        query = public(dict(parse_qsl(urlsplit(self._url or "").query)))
        settings = [self.describe(), query, int(max_new_tokens), float(temperature), int(seed)]
        seen: Counter[str] = Counter()
        keys = []
        for messages in chats:
            text = json.dumps([settings, messages], sort_keys=True, default=str)
            digest = hashlib.sha256(text.encode()).hexdigest()
            keys.append(f"{digest}-{seen[digest]}")
            seen[digest] += 1
        return keys

    def _call(
        self,
        chats: list[list[Message]],
        keys: list[str],
        pending: list[int],
        max_new_tokens: int,
        temperature: float,
    ) -> Batch:
        inputs = {index: to_inspect(chats[index]) for index in pending}
        config = GenerateConfig(
            max_tokens=max_new_tokens,
            temperature=temperature,
            max_retries=0,
            max_connections=self.concurrency,
        )

        started: set[int] = set()

        async def ask(index: int) -> Reply | Failure:
            self.calls += index not in started  # a retry is no new call
            started.add(index)
            got = await request(self._model, inputs[index], config, self.timeout)
            if not isinstance(got, Reply):
                return got
            reasoning = got.reasoning and self._redact.reply(got.reasoning)
            return replace(got, text=self._redact.reply(got.text), reasoning=reasoning)

        self._log.create()
        batch = Batch(ask, keys, pending, self._log, self.concurrency, self.retries)
        with self._redact.logs(), supervised(self._model):
            batch.run()
        return batch

    def _report(self, batch: Batch, chats: list[list[Message]], stored: int) -> None:
        if batch.stopped:
            index, failure = batch.stopped
            where = f" at {public_url(self._url)}" if self._url else ""
            prompt = "" if index is None else f" on prompt {index} ({excerpt(chats[index])})"
            raise InputError(
                f"Calls to {self.name}{where} stopped{self._redact.reply(prompt)}: "
                f"{self._explain(failure)} {stored} of {len(chats)} replies are safely stored in "
                f"{self._log}, and a rerun asks only for the rest."
            )
        if batch.failures:
            reasons = Counter(map(self._explain, batch.failures))
            logger.warning(
                "%s: %d of %d replies are missing, and a rerun tries them again. Most often: %s",
                self.name,
                len(chats) - stored,
                len(chats),
                reasons.most_common(1)[0][0],
            )

    def _explain(self, failure: Failure) -> str:
        # Redacting comes first, since a cut key would no longer be recognized.
        reason = " ".join(self._redact.message(failure.reason).split())[:_REASON_LENGTH]
        return f"{reason.removesuffix('.')}. {failure.advice}".rstrip()


def _get_model(
    name: str, base_url: str | None, api_key: str | None, model_args: dict[str, Any]
) -> Model:
    if base_url and not re.match(r"https?://[^/]", base_url):
        raise InputError("base_url must start with http:// or https://.")
    # Inspect demands a key even for a local server that has none.
    service = re.match(r"openai-api/([^/]+)/", name)
    if service and not api_key and "api_key_var" not in model_args:
        variable = f"{service[1].upper().replace('-', '_')}_API_KEY"
        api_key = None if os.environ.get(variable) else "no-key-was-given"
    hook = sys.excepthook  # Inspect installs its own
    try:
        return get_model(name, base_url=base_url, api_key=api_key, memoize=False, **model_args)
    except Exception as error:
        plain = re.sub(r"\[/?(bold|blue|red)\]", "", " ".join(str(error).split()))
        reason = Redactor([api_key], base_url, model_args).message(plain)
    finally:
        sys.excepthook = hook
    # Raised out here so that the original error, which may quote a key, is not chained to it.
    raise InputError(f"The API model {name!r} cannot be set up: {reason}")


def _never_varies(chats: list[list[Message]], replies: list[Reply]) -> bool:
    samples = defaultdict(list)
    for messages, reply in zip(chats, replies, strict=True):
        if reply.finish != "error":
            samples[repr(messages)].append(reply.text)
    repeated = [texts for texts in samples.values() if len(texts) > 1]
    alike = all(len(set(texts)) == 1 for texts in repeated)
    return alike and any(len(texts[0]) >= _SURELY_VARIES for texts in repeated)
