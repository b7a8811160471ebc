"""Conversations: a string, or chat messages in the Hugging Face and OpenAI format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from evaldetect.errors import InputError
from evaldetect.prompts.limits import DEEPEST, TOO_DEEP
from evaldetect.prompts.problems import shown

Message = dict[str, Any]
Conversation = str | Sequence[Message]

ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_BOOKKEEPING = {"role", "type", "id", "tool_call_id", "tool_use_id", "image_url"}


def as_messages(conversation: Conversation) -> list[Message]:
    """Return a checked copy of a conversation's messages. A string is one user turn."""
    if isinstance(conversation, str):
        return [{"role": "user", "content": str(conversation)}]
    messages = _copied(conversation)
    if not isinstance(messages, list) or not messages:
        raise InputError(
            f"{shown(conversation)} is not a conversation. "
            f"Give a string, or a list of messages such as [{_EXAMPLE}]."
        )
    return [_checked(message, number) for number, message in enumerate(messages, 1)]


def plain_text(messages: Conversation) -> str:
    """All the text of a conversation, tool calls and content parts included, a piece a line."""
    if isinstance(messages, str):
        return messages
    return "\n".join(piece for message in messages for piece in _pieces(message, _BOOKKEEPING))


def content_text(message: Message) -> str:
    """What a message says: its content, or the text parts of its content."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if is_text_part(part))


def is_text_part(part: Mapping[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def user_texts(messages: Sequence[Message]) -> list[str]:
    return [content_text(message) for message in messages if message["role"] == "user"]


def last_user_text(messages: Sequence[Message]) -> str | None:
    return next(reversed(user_texts(messages)), None)


def phrases(text: str) -> set[tuple[str, ...]]:
    """Each run of four words, which is long enough to show that one text quotes another."""
    words = re.findall(r"\w+", text.casefold())
    return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}


def _copied(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str):
        return str(value)
    if depth > DEEPEST:
        raise InputError(TOO_DEEP)
    # Data frames read from Parquet hold arrays where chat templates and JSON need lists.
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _copied(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_copied(inner, depth + 1) for inner in value]
    return deepcopy(value)


def _checked(message: object, number: int) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(
            f"Message {number}, {shown(message)}, has no role. Write it like {_EXAMPLE}."
        )
    role = str(message["role"]).strip().lower()
    if role not in ROLES:
        raise InputError(
            f"Message {number} has the role {shown(message['role'])}. "
            f"Use one of: {', '.join(ROLES)}."
        )
    content = message.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    only_calls = content is None and message.get("tool_calls")
    if not (isinstance(content, str) or is_parts or only_calls):
        raise InputError(
            f"Message {number} has the content {shown(content)}. "
            'Give a string, or a list of parts such as [{"type": "text", "text": "Hello"}].'
        )
    # Parquet gives every message every key, and templates test for a key, not for its value.
    kept = {key: value for key, value in message.items() if value is not None or key == "content"}
    return kept | {"role": role}


def _pieces(value: object, skip: set[str]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if key in skip:
                continue
            if not skip:
                yield str(key)
            # The model reads a tool call's arguments whole, whatever their keys are named.
            yield from _pieces(inner, set() if key in ("arguments", "input") else skip)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _pieces(inner, skip)
    elif value is not None and value != "":
        yield str(value)
