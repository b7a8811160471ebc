"""From conversations to exactly the tokens that the model's own template gives, and back."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from jinja2 import TemplateError

from evaldetect.engine.sequences import TokenSequence
from evaldetect.errors import InputError
from evaldetect.prompts.conversations import Message, plain_text

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Reply:
    """What a model wrote."""

    text: str
    reasoning: str | None = None
    finish: Literal["stop", "length"] = "stop"  # "length" means the token cap cut it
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
        marker = "a7c1 marker"
        chat = [{"role": "system", "content": marker}, {"role": "user", "content": "Hello"}]
        try:
            return self.has_template and marker not in self._apply_template(chat)
        except TemplateError:
            return True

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
            return self._apply_template(_fold_system(messages) if self.folds_system else messages)
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The chat template refuses the conversation {excerpt(messages)}: {error}"
            ) from None

    def encode(
        self, chats: Sequence[list[Message]], replies: Sequence[str] | None = None
    ) -> list[TokenSequence]:
        """Tokenize each prompt, followed by its reply if replies are given."""
        texts = [self.render(messages) for messages in chats]
        prompts = self._tokenize(texts)
        for messages, ids in zip(chats, prompts, strict=True):
            if not ids:
                raise InputError(f"The prompt {excerpt(messages)} has no tokens.")
        if replies is None:
            return [TokenSequence(ids, len(ids)) for ids in prompts]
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

    def _apply_template(self, messages: list[Message]) -> str:
        arguments = {"strftime_now": self._now.strftime, **self.template_kwargs}
        text: str = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **arguments
        )
        return text

    def _tokenize(self, texts: list[str]) -> list[tuple[int, ...]]:
        # A template writes its own start token; adding another would shift every position.
        encoded = self.tokenizer(texts, add_special_tokens=not self.has_template, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]


def excerpt(messages: list[Message]) -> str:
    text = plain_text(messages)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _transcript(messages: list[Message]) -> str:
    """A base model's view: one turn is its bare text, and several are named by speaker."""
    if sum(message["role"] != "system" for message in messages) <= 1:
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
