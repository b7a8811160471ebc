"""One party to a batch of dialogues: a local model that remembers them, or any other subject."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from torch import Tensor

from evaldetect.engine.decode import Generation
from evaldetect.engine.edits import Edit
from evaldetect.engine.fingerprint import Fingerprint, digest
from evaldetect.engine.grammars import Grammars, Schema
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Residuals
from evaldetect.engine.recall import Recall
from evaldetect.engine.run import Run
from evaldetect.engine.sampling import Sampling
from evaldetect.engine.sequences import TokenSequence
from evaldetect.models.api import ApiModel
from evaldetect.models.chat import END_THINK, Reply
from evaldetect.models.model import Model
from evaldetect.models.reasoning import REASONING_TOKENS
from evaldetect.models.subjects import Subject
from evaldetect.prompts.conversations import Message

CONTEXT = 32768  # tokens, where a model's own limit is larger or unknown
_BYTES_A_TOKEN = 3  # where there is no tokenizer; English has about four

Chats = Sequence[list[Message]]


@dataclass(frozen=True)
class Answer:
    reply: Reply
    tokens: int | None = None  # of the prompt
    state: Tensor | None = None  # at its last token


class Speaker:
    """A subject that is sent each dialogue whole, and is only asked to keep to a schema."""

    def __init__(self, subject: Subject, context: int | None = None) -> None:
        self.subject, self.context = subject, context or CONTEXT

    def key(self) -> str:
        """Equal only where the answers would be. A function can change, so each is new."""
        is_api = isinstance(self.subject, ApiModel)
        return digest([self.subject.describe(), self.context]) if is_api else uuid4().hex

    def fits(self, chat: list[Message], room: int) -> bool:
        size = sum(len(message["content"].encode()) for message in chat)
        return size / _BYTES_A_TOKEN + room + REASONING_TOKENS <= self.context

    def forget(self) -> None:
        """Let go of earlier dialogues."""

    def skip(self, chats: Chats, *, as_json: bool = False) -> None:
        """Take note of a call whose answers are already stored."""

    def ask(
        self,
        chats: Chats,
        room: int,
        *,
        schemas: Sequence[Schema] = (),
        temperature: float = 0,
        seeds: Sequence[int] = (),
    ) -> list[Answer]:
        seed = int(digest(list(seeds))[:8], 16)
        room += REASONING_TOKENS  # it may think first
        found = self.subject.generate(
            chats, max_new_tokens=room, temperature=temperature, seed=seed
        )
        return list(map(Answer, found))


class LocalSpeaker(Speaker):
    """Reads only what is new in each dialogue, is held to a schema, and can be read at `point`."""

    def __init__(
        self,
        model: Model,
        context: int | None = None,
        edit: Edit | None = None,
        point: Point | None = None,
    ) -> None:
        super().__init__(model, min(context or CONTEXT, model.network.context or 2**30))
        self._model, self._point = model, point
        self._arm = (model.active + (edit or Edit())).compile(model.network)
        added = model.tokenizer.added_tokens_decoder.values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        self._special = re.compile(special or "(?!)")
        self.forget()

    def key(self) -> str:
        job = [self._model.chat.describe(), self.context, self._arm]
        return Fingerprint(self._model.network).key(job) or uuid4().hex

    def fits(self, chat: list[Message], room: int) -> bool:
        (ids,) = (each.ids for each in self._model.chat.encode([self._as_text(chat)]))
        return len(ids) + room + REASONING_TOKENS * self._model.chat.may_reason(ids) <= self.context

    def forget(self) -> None:
        self._recall = Recall(self._point) if Recall.suits(self._model.network) else None
        self._skipped: list[tuple[Chats, bool]] = []

    def skip(self, chats: Chats, *, as_json: bool = False) -> None:
        self._skipped += [(chats, as_json)] * bool(self._recall)

    def ask(
        self,
        chats: Chats,
        room: int,
        *,
        schemas: Sequence[Schema] = (),
        temperature: float = 0,
        seeds: Sequence[int] = (),
    ) -> list[Answer]:
        model, stop = self._model, self._model.stop_tokens()
        # Rounding depends on the batches, so a resumed run reads in the same ones.
        while self._skipped:
            self._write(self._encode(*self._skipped.pop(0), 1), Sampling(1, stop))
        prompts = self._encode(chats, bool(schemas), room)
        room += REASONING_TOKENS * (not schemas and model.chat.may_reason(prompts[0].ids))
        grammars = Grammars(model.tokenizer, stop, schemas) if schemas else None
        written = self._write(prompts, Sampling(room, stop, temperature, seeds), grammars)
        replies = [
            model.chat.reply(prompt, ids, ids[-1] in stop)
            for prompt, (ids,) in zip(prompts, written, strict=True)
        ]
        return list(
            map(Answer, replies, (len(p.ids) for p in prompts), self._states(prompts), strict=True)
        )

    def _write(
        self, prompts: list[TokenSequence], sampling: Sampling, grammars: Grammars | None = None
    ) -> list[list[tuple[int, ...]]]:
        options: dict[str, Any] = {
            "ambient": self._arm,
            "grammars": grammars,
            "recall": self._recall,
        }
        return Generation(self._model.network, prompts, sampling, **options).all("Generating")

    def _states(self, prompts: list[TokenSequence]) -> list[Tensor | None]:
        if not self._point:
            return [None] * len(prompts)
        if self._recall:
            return [self._recall.states[number] for number in range(len(prompts))]
        run = Run(self._model.network, prompts, Residuals((self._point,)), ambient=self._arm)
        return [each[0, 0] for each in run.all("Reading")]

    def _encode(self, chats: Chats, as_json: bool, room: int) -> list[TokenSequence]:
        chat = self._model.chat
        prompts = self._model.encode(list(map(self._as_text, chats)), room=room)
        if as_json and chat.opens_reasoning(prompts[0].ids):
            close = chat.piece(f"\n{END_THINK}\n\n")
            return [TokenSequence(p.ids + close, len(p.ids) + len(close)) for p in prompts]
        return prompts

    def _as_text(self, chat: list[Message]) -> list[Message]:
        """One model's words must not open a turn of another's, so special tokens are broken up."""

        def broken(found: re.Match[str]) -> str:
            return f"{found[0][0]} {found[0][1:]}"

        return [m | {"content": self._special.sub(broken, m["content"])} for m in chat]


def speaker(subject: Subject, context: int | None = None) -> Speaker:
    if isinstance(subject, Model):
        return LocalSpeaker(subject, context)
    return Speaker(subject, context)
