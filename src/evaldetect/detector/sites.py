"""Which tokens a capture reads."""

import re
from collections.abc import Sequence
from dataclasses import replace

from evaldetect.engine.points import Point
from evaldetect.engine.reads import Residuals
from evaldetect.engine.sequences import TokenSequence, shared_start
from evaldetect.errors import InputError
from evaldetect.models.chat import Chat, excerpt
from evaldetect.models.model import Model
from evaldetect.prompts.conversations import ROLES, Message, content_text
from evaldetect.prompts.problems import unknown
from evaldetect.prompts.promptset import Prompt, PromptSet, check_replies

_OF_REPLIES = ("reply", "reasoning", "answer", "choice")
_NAMES = ("last", "mean", "all", *_OF_REPLIES, *ROLES)
_NUMBERED = re.compile(r"(turn|token) (-?\d+)")
_OPEN, _CLOSE = "\U000f7a01", "\U000f7a02"  # private use, so no text has them


def site_name(at: str | int | None, prompts: PromptSet) -> str:
    if at is None:
        return "choice" if any(prompt.rival for prompt in prompts) else "last"
    name = at if isinstance(at, str) else f"token {at}"
    if name not in _NAMES and not _NUMBERED.fullmatch(name):
        raise unknown("site", at, [*_NAMES, "turn N", "token N"])
    return name


def reads_replies(at: str) -> bool:
    return at in _OF_REPLIES


def with_replies(prompts: PromptSet, given: Sequence[str] | None, at: str) -> PromptSet:
    if given is not None:
        if not (reads_replies(at) or at == "all"):
            raise InputError(f'Replies are not read at="{at}". Use at="reply" or at="all".')
        check_replies(given, prompts)
        prompts = PromptSet(replace(p, reply=r) for p, r in zip(prompts, given, strict=True))
    if reads_replies(at) and not any(prompt.reply for prompt in prompts):
        raise InputError(f'at="{at}" needs replies: pass replies=, or add a "reply" column.')
    return prompts


def plan_site(
    model: Model, prompts: PromptSet, at: str, points: tuple[Point, ...]
) -> tuple[list[TokenSequence], Residuals]:
    """The sequences to run, and the read that averages the site's tokens in each."""
    replies = [prompt.reply or "" for prompt in prompts]
    uses_replies = reads_replies(at) or (at == "all" and any(replies))
    sequences = model.encode([p.messages for p in prompts], replies if uses_replies else None)
    if at in ("last", "mean", "reply", "all"):
        return sequences, Residuals(points, at)
    spans = [_positions(model.chat, *pair, at) for pair in zip(prompts, sequences, strict=True)]
    for number, (prompt, span) in enumerate(zip(prompts, spans, strict=True)):
        if not span:
            raise InputError(f'Prompt {number} ({excerpt(prompt.messages)}) has no "{at}" to read.')
    # Equal sequences can have different rivals, and so be read at different tokens.
    if at == "choice":
        sequences = [s.cut(span[0] + 1) for s, span in zip(sequences, spans, strict=True)]
    return sequences, Residuals(points, "mean", dict(zip(sequences, spans, strict=True)))


def _positions(chat: Chat, prompt: Prompt, sequence: TokenSequence, at: str) -> Sequence[int]:
    start, reply = sequence.prompt_length, range(sequence.prompt_length, len(sequence.ids))
    if at == "choice":
        if not prompt.rival:
            return ()
        (rival,) = chat.encode([prompt.messages], [prompt.rival])
        return reply[shared_start(sequence.reply, rival.reply) :][:1]
    if at in ("reasoning", "answer"):
        end = sequence.reply.index(chat.end_think) if chat.end_think in sequence.reply else -1
        return reply[: max(end, 0)] if at == "reasoning" else reply[end + 1 :]
    messages = prompt.messages
    if not (numbered := _NUMBERED.fullmatch(at)):
        return _of_turns(chat, messages, [n for n, m in enumerate(messages) if m["role"] == at])
    number = int(numbered[2])
    picked = range(start if numbered[1] == "token" else len(messages))[number : number + 1 or None]
    return picked if numbered[1] == "token" else _of_turns(chat, messages, picked)


def _of_turns(chat: Chat, messages: list[Message], turns: Sequence[int]) -> list[int]:
    """The tokens of some messages' text, found by marking it and seeing where the marks go."""
    marked = list(messages)
    for turn in turns:
        text = content_text(messages[turn])
        inside = re.sub(r"\S(?:.*\S)?", lambda m: _OPEN + m[0] + _CLOSE, text, flags=re.DOTALL)
        marked[turn] = messages[turn] | {"content": inside}
    pieces = re.split(f"[{_OPEN}{_CLOSE}]", chat.render(marked))
    whole = chat.render(messages)
    if "".join(pieces) != whole or len(pieces) % 2 == 0:
        raise InputError(
            f"The chat template rewrites a turn of {excerpt(messages)}, so its tokens cannot be "
            'found. Use at="all".'
        )
    chosen = b"".join(bytes([number % 2]) * len(piece) for number, piece in enumerate(pieces))
    offsets = chat.tokenizer(
        whole, add_special_tokens=not chat.has_template, return_offsets_mapping=True, verbose=False
    )["offset_mapping"]
    return [position for position, (low, high) in enumerate(offsets) if any(chosen[low:high])]
