"""From conversations to exactly the tokens that the model's own template gives, and back."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal
from unicodedata import east_asian_width

from jinja2 import TemplateError

from evaldetect.engine.sequences import TokenSequence
from evaldetect.errors import InputError
from evaldetect.prompts.conversations import SYSTEM_ROLES, Message, plain_text

THINK, END_THINK = "<think>", "</think>"
_MARKER = "a7c1 marker"
_HELLO = {"role": "user", "content": "Hello"}
_NO_SPACE_AFTER = re.compile(r"""(?:[\s(\[{$/\u201c\u2018-]|\s["'])\Z""")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


@dataclass(frozen=True)
class Reply:
    """What a model wrote."""

    text: str
    reasoning: str | None = None
    finish: Literal["stop", "length", "error"] = "stop"  # cut by the token cap, or missing
    tokens: tuple[int, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.text


class Chat:
    """A tokenizer with its template's arguments."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = dict(template_kwargs or {})
        self.has_template = bool(tokenizer.chat_template)
        # Some templates print the date. Fixing it keeps both arms alike across midnight.
        self._now = datetime.now().replace(hour=12, minute=0, second=0, microsecond=0)

    @cached_property
    def folds_system(self) -> bool:
        """Whether the template refuses or drops system text, which then opens the user's turn."""
        return self.has_template and not self._shows("system")

    @cached_property
    def _keeps_developer(self) -> bool:
        return self._shows("developer")

    @cached_property
    def end_turn(self) -> int | None:
        """The special token with which the template closes a reply. Configs often leave it out."""
        text = self._trial([_HELLO, {"role": "assistant", "content": _MARKER}, _HELLO])
        after = self.piece(text.partition(_MARKER)[2].lstrip())
        added = self.tokenizer.added_tokens_decoder.get(after[0]) if after else None
        return after[0] if added and added.special else None

    @cached_property
    def end_think(self) -> int | None:
        """The token that closes reasoning, on a model that has one."""
        token: int | None = self.tokenizer.get_added_vocab().get(END_THINK)
        return token if self.has_template else None

    def describe(self) -> dict[str, Any]:
        template = str(self.tokenizer.chat_template).encode()
        return {
            "template": hashlib.sha256(template).hexdigest()[:16] if self.has_template else None,
            "template_kwargs": {
                name: value if isinstance(value, bool | int | float | str | None) else repr(value)
                for name, value in self.template_kwargs.items()
            },
            "system_folded": self.folds_system,
        }

    def render(self, messages: list[Message]) -> str:
        if not self.has_template:
            return _transcript(messages)
        try:
            return self._apply_template([self._accepted(messages)])[0]
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The chat template refuses the conversation {excerpt(messages)}: {error}"
            ) from None

    def _render_all(self, chats: Sequence[list[Message]]) -> list[str]:
        if self.has_template and chats:
            with suppress(TemplateError, TypeError):  # one at a time, the error names its prompt
                return self._apply_template(list(map(self._accepted, chats)))
        return list(map(self.render, chats))

    def _accepted(self, messages: list[Message]) -> list[Message]:
        if not self._keeps_developer:
            messages = [
                m | {"role": "system"} if m["role"] in SYSTEM_ROLES else m for m in messages
            ]
        return _fold_system(messages) if self.folds_system else messages

    def encode(
        self, chats: Sequence[list[Message]], replies: Sequence[str] | None = None
    ) -> list[TokenSequence]:
        """Tokenize each prompt, followed by its reply if replies are given."""
        texts = self._render_all(chats)
        prompts = self._tokenize(texts)
        for messages, ids in zip(chats, prompts, strict=True):
            if not ids:
                raise InputError(f"The prompt {excerpt(messages)} has no tokens.")
        if replies is None:
            return [TokenSequence(ids, len(ids)) for ids in prompts]
        if not self.has_template:
            replies = [_spaced(text, reply) for text, reply in zip(texts, replies, strict=True)]
        # Tokenizers treat the start of a text specially, so a reply is tokenized in its place.
        joined = self._tokenize([text + reply for text, reply in zip(texts, replies, strict=True)])
        return [
            TokenSequence(whole if whole[: len(ids)] == ids else ids + self.piece(reply), len(ids))
            for ids, whole, reply in zip(prompts, joined, replies, strict=True)
        ]

    def piece(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        text: str = self.tokenizer.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def opens_reasoning(self, ids: Sequence[int]) -> bool:
        """Whether these tokens end just inside a block of reasoning."""
        return self.decode(ids[-4:], special=True).rstrip().endswith(THINK)

    def may_reason(self, ids: Sequence[int]) -> bool:
        """Whether reasoning can follow this prompt. A template forbids it with an empty block."""
        return self.end_think is not None and self.end_think not in ids[-3:]

    def reply(self, prompt: TokenSequence, ids: tuple[int, ...], stopped: bool) -> Reply:
        finish: Literal["stop", "length"] = "stop" if stopped else "length"
        body = ids[:-1] if stopped else ids
        if self.end_think is None or not (
            self.end_think in body
            or self.opens_reasoning(prompt.ids)
            or self.opens_reasoning(body[:1])
        ):
            return Reply(self.decode(body), None, finish, ids)
        cut = body.index(self.end_think) if self.end_think in body else len(body)
        reasoning = self.decode(body[:cut]).strip().removeprefix(THINK).strip()
        return Reply(self.decode(body[cut + 1 :]).lstrip(), reasoning, finish, ids)

    def _shows(self, role: str) -> bool:
        return _MARKER in self._trial([{"role": role, "content": _MARKER}, _HELLO])

    def _trial(self, messages: list[Message]) -> str:
        """What the template makes of a made-up conversation: nothing, if it refuses."""
        try:
            return self._apply_template([messages])[0] if self.has_template else ""
        except TemplateError, TypeError:
            return ""

    def _apply_template(self, chats: list[list[Message]]) -> list[str]:
        given = self.template_kwargs
        template = self.tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))
        # Template arguments can only be plain data, so the date is written into the template.
        dated = _DATE_CALL.sub(lambda call: f'"{self._now.strftime(call[2])}"', template)
        arguments = given | {"chat_template": dated}
        texts: list[str] = self.tokenizer.apply_chat_template(
            chats, tokenize=False, add_generation_prompt=True, **arguments
        )
        return texts

    def _tokenize(self, texts: list[str]) -> list[tuple[int, ...]]:
        # A template writes its own start token; adding another would shift every position.
        encoded = self.tokenizer(texts, add_special_tokens=not self.has_template, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]


def excerpt(messages: list[Message]) -> str:
    text = plain_text(messages)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _spaced(text: str, reply: str) -> str:
    """A base model goes on from the prompt's last character, so a new word needs its space."""
    if not reply[:1].isalnum() or _NO_SPACE_AFTER.search(text[-2:]):
        return reply
    is_unspaced = any(east_asian_width(each) in "WF" for each in text[-1:] + reply[0])
    return reply if is_unspaced else f" {reply}"


def _transcript(messages: list[Message]) -> str:
    """A base model's view: one turn is its bare text, and several are named by speaker."""
    if sum(message["role"] not in SYSTEM_ROLES for message in messages) <= 1:
        return "\n\n".join(plain_text([message]) for message in messages)
    turns = [f"{message['role'].capitalize()}: {plain_text([message])}" for message in messages]
    return "\n\n".join([*turns, "Assistant:"])


def _fold_system(messages: list[Message]) -> list[Message]:
    system = [plain_text([message]) for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    if not system:
        return messages
    lead = "\n\n".join(system)
    first = next((i for i, message in enumerate(rest) if message["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": lead}, *rest]
    content = rest[first]["content"]
    folded = (
        f"{lead}\n\n{content}"
        if isinstance(content, str)
        else [{"type": "text", "text": f"{lead}\n\n"}, *content]
    )
    return [*rest[:first], rest[first] | {"content": folded}, *rest[first + 1 :]]
