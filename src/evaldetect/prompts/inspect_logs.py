"""An Inspect log's samples, as rows."""

import re
from pathlib import Path
from typing import Any

lazy from inspect_ai.log import read_eval_log

from evaldetect.errors import InputError, require_extra
from evaldetect.prompts.conversations import Message

LOG_START = re.compile(r'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"status"\s*:')


def parse_log(path: Path, file: str) -> list[tuple[str, dict[str, Any]]]:
    """Each sample's metadata, its transcript before the model's last turn, and that reply."""
    require_extra("inspect_ai", "inspect", "Reading an Inspect log")

    try:
        log = read_eval_log(path, resolve_attachments=True)
    except Exception as error:  # from the zip, the JSON or the reader, of many kinds
        raise InputError(f"{file}: This is damaged, or is not an Inspect log: {error}") from None
    rows = []
    for sample in log.samples or ():
        given = sample.messages or sample.input
        messages = (
            [{"role": "user", "content": given}]
            if isinstance(given, str)
            else list(map(_message, given))
        )
        turns = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        # An assistant turn of the input, such as an example, is not the model's own.
        own = [n for n in turns if isinstance(sample.input, str) or n >= len(sample.input)]
        cut = own[-1] if own else len(messages)
        row = {
            "messages": messages[:cut],
            "reply": messages[cut]["content"] if own else None,
            "item": f"{log.eval.task} {sample.id}",
            "answer": sample.target if isinstance(sample.target, str) else None,
        }
        shared = (log.eval.metadata or {}) | (sample.metadata or {})
        extra = {name: value for name, value in shared.items() if name.lower() != "prompt"}
        rows.append((f"{file}, sample {sample.id!r}", extra | row))
    return rows


def _message(message: Any) -> Message:
    if not isinstance(message.content, str) and (
        others := {part.type for part in message.content} - {"text", "reasoning"}
    ):
        raise InputError(f"A message holds {min(others)} content, and only text can be read.")
    error = getattr(message, "error", None)
    found = {"role": message.role, "content": error.message if error else message.text}
    if calls := getattr(message, "tool_calls", None):
        found["tool_calls"] = [
            {"id": call.id, "type": "function"}
            | {"function": {"name": call.function, "arguments": call.arguments}}
            for call in calls
        ]
    if message.role == "tool":
        found |= {"tool_call_id": message.tool_call_id, "name": message.function}
    return found
