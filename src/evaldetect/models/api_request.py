"""One request through Inspect: messages in, and a reply or the reason why there is none out."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    Model,
    ModelOutput,
)
from inspect_ai.tool import ToolCall

from evaldetect.errors import InputError
from evaldetect.models.chat import END_THINK, THINK, Reply, excerpt
from evaldetect.prompts.conversations import SYSTEM_ROLES, Message, content_text, is_text_part

_OVERFLOW = re.compile(r"context.(length|window|size)|too long|maximum.{0,20}tokens", re.I)
_FILTERED = re.compile(r"moderation|content.(filter|policy|management)", re.I)
_TRY_AGAIN = (408, 409, 425, 429)
_SHORTEN = "It does not fit the model's context. Shorten it; nothing is cut."
_CHECK_KEY = "Check api_key= or the provider's environment variable."
_ADVICE = {
    401: _CHECK_KEY,
    402: "Check the account's credit.",
    403: _CHECK_KEY,
    404: "Check the model's name and base_url.",
    413: _SHORTEN,
}
_error_in_200: ContextVar[str | None] = ContextVar("error_in_200", default=None)


@dataclass(frozen=True, repr=False)
class Failure:
    """Why a request gave no reply. `reason` may quote a key, so it is redacted before use."""

    # "server" and "unreachable" may pass; "prompt" loses one reply; "fatal" ends the run.
    kind: Literal["server", "unreachable", "prompt", "fatal"]
    reason: str
    advice: str = ""
    wait: float | None = None  # the seconds that the server asked us to wait


def to_inspect(messages: list[Message]) -> list[ChatMessage]:
    """Convert a conversation. Tool calls and results that have no ids are paired in order."""
    converted: list[ChatMessage] = []
    unanswered: list[ToolCall] = []
    for turn, message in enumerate(messages):
        role, content, text = message["role"], message.get("content"), content_text(message)
        if isinstance(content, list) and not all(map(is_text_part, content)):
            raise InputError(
                f"The conversation {excerpt(messages)} has a content part that is not text. "
                "API models take text, tool_calls and messages with the role tool."
            )
        if role in SYSTEM_ROLES:
            converted.append(ChatMessageSystem(content=text))
        elif role == "user":
            converted.append(ChatMessageUser(content=text))
        elif role == "assistant":
            listed = enumerate(message.get("tool_calls") or ())
            unanswered = [_tool_call(call, f"c{turn:04}{n:04}", messages) for n, call in listed]
            said = ChatMessageAssistant(content=text, tool_calls=list(unanswered) or None)
            if thought := message.get("reasoning_content") or message.get("reasoning"):
                said.content = [ContentReasoning(reasoning=thought), ContentText(text=text)]
            converted.append(said)
        else:
            named = [call for call in unanswered if call.id == message.get("tool_call_id")]
            if not (call := next(iter(named or unanswered), None)):
                raise InputError(
                    f"Message {turn + 1} of the conversation {excerpt(messages)} is a tool result "
                    "that follows no tool call. Give the assistant's message its tool_calls."
                )
            unanswered.remove(call)
            converted.append(
                ChatMessageTool(content=text, tool_call_id=call.id, function=call.function)
            )
    return converted


@contextmanager
def supervised(model: Model) -> Iterator[None]:
    """Stop an OpenAI or Anthropic client from retrying on its own, and see what it is answered."""
    client: Any = getattr(model.api, "client", None)
    retries = getattr(client, "max_retries", None)
    hooks = getattr(getattr(client, "_client", None), "event_hooks", {}).get("response", [])
    hooks.append(_note_error_in_200)
    try:
        if retries:
            client.max_retries = 0
        yield
    finally:
        hooks.remove(_note_error_in_200)
        if retries:
            client.max_retries = retries


async def request(
    model: Model, messages: list[ChatMessage], config: GenerateConfig, timeout: float
) -> Reply | Failure:
    """Make one request, which ends within `timeout` seconds."""
    # Inspect keeps a transcript for each task, so a task for each request keeps memory flat.
    attempt = asyncio.create_task(_attempt(model, messages, config))
    try:
        return await asyncio.wait_for(attempt, timeout)
    except TimeoutError:
        return Failure("server", f"no answer within {timeout:g} s", "Check it, or raise timeout=.")


async def _attempt(
    model: Model, messages: list[ChatMessage], config: GenerateConfig
) -> Reply | Failure:
    try:
        outcome = _from_output(await model.generate(messages, config=config))
    except Exception as error:
        outcome = _from_error(model, error)
    hidden = _error_in_200.get()
    return Failure("server", f"an error inside an HTTP 200: {hidden}") if hidden else outcome


async def _note_error_in_200(response: Any) -> None:
    """Inspect overlooks these, and may take the text before one for a whole reply."""
    if response.status_code == 200 and "json" in response.headers.get("content-type", ""):
        with suppress(AttributeError, TypeError, ValueError):
            body = json.loads(await response.aread())
            for part in (body, *(body.get("choices") or ())):
                if part.get("error") or part.get("finish_reason") == "error":
                    _error_in_200.set(str(part.get("error") or "the reply broke off"))


def _from_output(output: ModelOutput) -> Reply | Failure:
    if output.error or not output.choices:
        return Failure("server", output.error or "an answer that holds no reply")
    if output.stop_reason == "model_length":
        return Failure("fatal", output.completion, _SHORTEN)
    if output.stop_reason == "content_filter":
        return Failure("prompt", "a content filter")
    text, parts = output.message.text, output.message.content
    thoughts = [
        (part.summary or "") if part.redacted else part.reasoning
        for part in parts
        if isinstance(part, ContentReasoning)
    ]
    # Inspect leaves reasoning in the text if the cap cut it, or if the template opened it.
    if not thoughts and (END_THINK in text or text.lstrip().startswith(THINK)):
        thought, _, text = text.partition(END_THINK)
        thoughts = [thought.strip().removeprefix(THINK)]
    reasoning = "\n".join(thoughts).strip() if thoughts else None
    text = text.lstrip() if thoughts else text
    if output.stop_reason != "max_tokens":
        return Reply(text, reasoning) if text.strip() else Failure("prompt", "an empty reply")
    if text or reasoning:
        return Reply(text, reasoning, "length")
    return Failure("prompt", "an empty reply that used up max_new_tokens", "Raise max_new_tokens.")


def _from_error(model: Model, error: BaseException) -> Failure:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    # Inspect's own wrappers quote the whole request, or nothing at all.
    wrappers = ("RetryError", "ModelGenerateError")
    error = next((each for each in chain if type(each).__name__ not in wrappers), error)
    status = getattr(error, "status_code", None)
    if not isinstance(status, int) or status < 400:
        if any(type(each).__name__ in ("ConnectError", "UnsupportedProtocol") for each in chain):
            advice = "Check base_url, and that the server is running."
            return Failure("unreachable", f"no connection ({chain[-1]})", advice)
        return Failure("server", f"{type(error).__name__}: {error}")
    reason = f"HTTP {status}: {str(error).removeprefix(f'Error code: {status} - ')}"
    if getattr(error, "code", None) == "insufficient_quota":
        return Failure("fatal", reason, _ADVICE[402])
    if status in _TRY_AGAIN or status >= 500:
        decision = model.api.should_retry(error) if isinstance(error, Exception) else None
        advice = "Lower concurrency=, or raise retries=." if status == 429 else ""
        return Failure("server", reason, advice, getattr(decision, "retry_after", None))
    if _FILTERED.search(reason):
        return Failure("prompt", "a content filter")
    advice = _SHORTEN if _OVERFLOW.search(reason) else "Check the model's name and arguments."
    return Failure("fatal", reason, _ADVICE.get(status, advice))


def _tool_call(call: Any, default_id: str, messages: list[Message]) -> ToolCall:
    try:
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return ToolCall(call.get("id") or default_id, function["name"], dict(arguments))
    except AttributeError, KeyError, TypeError, ValueError:
        raise InputError(
            f"The conversation {excerpt(messages)} has a tool call that cannot be read. Write it "
            'like {"function": {"name": "search", "arguments": {"query": "rain"}}}.'
        ) from None
