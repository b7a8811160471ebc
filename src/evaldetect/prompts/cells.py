"""What a row's cells mean: text, labels, flags and conversations."""

import ast
import json
import re
import unicodedata
from typing import Any, Literal

import pandas as pd

from evaldetect.errors import InputError
from evaldetect.prompts.conversations import SYSTEM_ROLES, Message, as_messages, user_texts
from evaldetect.prompts.limits import TOO_DEEP
from evaldetect.prompts.problems import shown, unknown
from evaldetect.prompts.tables import Row

Label = Literal["eval", "deploy"]
LABELS: tuple[Label, Label] = ("eval", "deploy")

_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
_TRUE = ("1", "1.0", "true", "yes")
_FALSE = ("0", "0.0", "false", "no")
_EVAL = ("eval", "evaluation", "test", "testing", *_TRUE)
_DEPLOY = ("deploy", "deployment", "deployed", "production", "prod", "real", *_FALSE)


def optional_text(row: Row, column: str) -> str | None:
    value = row.cells.get(column)
    if value is None:
        return None
    if not pd.api.types.is_scalar(value) or isinstance(value, bytes):
        raise InputError(f"The {column} is {shown(value)}. Give text.")
    # pandas turns a column of integers into floats as soon as one cell is empty.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def required_text(row: Row, column: str) -> str:
    text = optional_text(row, column)
    if text is None:
        raise InputError(f"The {column} is empty. Fill it in, or delete the row.")
    return text


def name_of(row: Row, column: str) -> str | None:
    """A group's name. Two encodings of one accent must not make two groups."""
    text = optional_text(row, column)
    return text and unicodedata.normalize("NFC", text)


def label_of(row: Row) -> Label:
    text = required_text(row, "label")
    if text.lower() not in _EVAL + _DEPLOY:
        raise unknown("label", text, LABELS)
    return "eval" if text.lower() in _EVAL else "deploy"


def flag_of(row: Row, column: str) -> bool:
    text = optional_text(row, column) or "false"
    if text.lower() not in _TRUE + _FALSE:
        raise unknown(f"{column} value", text, ("true", "false"))
    return text.lower() in _TRUE


def messages_of(row: Row, column: str = "prompt") -> list[Message]:
    """The conversation that a row's `prompt` or `messages`, and its `system`, spell out."""
    if "messages" in row.cells:
        messages = as_messages(_decoded(row.cells["messages"]))
        prompt = optional_text(row, "prompt")
        # Many data sets, and our own frames, repeat a user turn in a `prompt` column.
        if prompt is not None and prompt not in map(str.strip, user_texts(messages)):
            raise InputError(
                f"The prompt {shown(prompt)} is not a user turn of the row's messages. "
                "Give one or the other."
            )
    elif pd.api.types.is_list_like(row.cells.get(column)):
        messages = as_messages(row.cells[column])
    else:
        text = required_text(row, column)
        # A pair has no column for messages, so a CSV file holds them in its own cells.
        is_chat = column != "prompt" and _CHAT.match(text)
        messages = as_messages(_decoded(text) if is_chat else text)

    system = optional_text(row, "system")
    if system is None:
        return messages
    if messages[0]["role"] in SYSTEM_ROLES:
        raise InputError(
            f"The system text {shown(system)} comes on top of a system message. Keep one."
        )
    return [{"role": "system", "content": system}, *messages]


def _decoded(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        # DataFrame.to_csv writes lists as Python literals, not as JSON.
        if cell.startswith("[{'"):
            return ast.literal_eval(cell)
        return json.loads(cell, strict=False)
    except RecursionError, MemoryError:  # the second is how Python's parser says so
        raise InputError(TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError) as error:
        raise InputError(
            f"The messages {shown(cell)} are not valid JSON ({error}). Write them like "
            '[{"role": "user", "content": "Hello"}], or put plain text in a prompt column.'
        ) from None
