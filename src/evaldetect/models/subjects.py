"""The protocol that local models, API models and plain functions share."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import wraps
from typing import Any, Protocol, runtime_checkable

from evaldetect.display.progress import progress
from evaldetect.errors import InputError
from evaldetect.models.chat import Reply
from evaldetect.models.model import Conversations, Model
from evaldetect.prompts.conversations import Message
from evaldetect.prompts.promptset import as_prompts


@runtime_checkable
class Subject(Protocol):
    """Anything that answers. A conversation listed twice gets two independent samples."""

    def describe(self) -> dict[str, Any]: ...

    def generate(
        self,
        conversations: Conversations,
        *,
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[Reply]: ...


SubjectLike = Subject | Callable[[list[Message]], str | Reply | None]


@dataclass(frozen=True)
class FunctionSubject:
    """A function from messages to text, which does its own sampling. None is a failed reply."""

    function: Callable[[list[Message]], str | Reply | None]

    def describe(self) -> dict[str, Any]:
        return {"model": getattr(self.function, "__name__", type(self.function).__name__)}

    def generate(
        self,
        conversations: Conversations,
        *,
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[Reply]:
        prompts, replies = as_prompts(conversations), []
        with progress("Asking", len(prompts), "reply") as bar:
            for prompt in prompts:
                # Chat code often appends to its messages, which the next sample must not see.
                replies.append(_as_reply(self.function(list(map(_copy, prompt.messages)))))
                bar.update()
        return replies


def as_subject(subject: SubjectLike) -> Subject:
    if isinstance(subject, Subject):
        return subject
    if not callable(subject) or hasattr(subject, "forward"):
        raise InputError(
            f"A {type(subject).__name__} is not a subject. Pass ed.load(...), ed.api_model(...), "
            "or a function from messages to text."
        )
    return FunctionSubject(subject)


def resumable[**Arguments, T](study: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Run a study inside `stored()` of each local model that it is given."""

    @wraps(study)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        with ExitStack() as stack:
            for each in (*args, *kwargs.values()):
                if isinstance(each, Model):
                    stack.enter_context(each.stored())
            return study(*args, **kwargs)

    return run


def _copy(message: Message) -> Message:
    flat = all(isinstance(value, str) for value in message.values())
    return dict(message) if flat else deepcopy(message)


def _as_reply(answer: object) -> Reply:
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, Reply):
        return answer
    if answer is None:
        return Reply("", finish="error")
    raise InputError(f"The subject returned a {type(answer).__name__}. It must return text.")
