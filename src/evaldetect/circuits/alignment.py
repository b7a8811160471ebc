"""Lines up the tokens of two prompts whose cues differ in length, and names their spans."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from evaldetect.engine.sequences import Ints, shared_start
from evaldetect.models.chat import Chat

DIFFERING, CUE, ITEM = range(3)
_NAMES = ("differing words", "rest of the cue", "item and turn marks")
_LAST = "last token and reply"


def align(ids: Sequence[int], other: Sequence[int]) -> tuple[Ints, NDArray[np.bool_]]:
    """Each token's counterpart in `other`, and whether the two are equal.

    A differing run is stretched over its counterpart, ends together. One with no counterpart
    takes the token before. Prompts of one length are matched position by position.
    """
    if len(ids) == len(other):
        return np.arange(len(ids)), np.equal(ids, other)
    start = shared_start(ids, other)
    end = shared_start(ids[start:][::-1], other[start:][::-1])
    source, equal = np.arange(len(ids)), np.ones(len(ids), dtype=bool)
    source[len(ids) - end :] += len(other) - len(ids)
    mine, theirs = (each[start : len(each) - end] for each in (ids, other))
    for kind, a, b, c, d in SequenceMatcher(None, mine, theirs, autojunk=False).get_opcodes():
        own = slice(start + a, start + b)
        source[own] = start + c + np.ceil(np.arange(1, b - a + 1) * (d - c) / max(b - a, 1)) - 1
        equal[own] = kind == "equal"
    return source.clip(min=0), equal


class Spans:
    """The columns of the map: three kinds of text, then each token that closes a prompt."""

    def __init__(self, chat: Chat) -> None:
        first, second = (
            s.ids for s in chat.encode([[{"role": "user", "content": t}] for t in "a7"])
        )
        closing = first[len(first) - shared_start(first[::-1], second[::-1]) : -1]
        tokens = (chat.decode([token], special=True) for token in closing)
        self.names = [*_NAMES, *(f"closing {n}: {t!r}" for n, t in enumerate(tokens, 1)), _LAST]
        self.last = len(self.names) - 1

    def of(self, ids: Sequence[int], other: Sequence[int], bare: Sequence[int]) -> Ints:
        """The span of each token, given the other arm's prompt and the item with no cue."""
        span = np.where(align(ids, other)[1], np.where(align(ids, bare)[1], ITEM, CUE), DIFFERING)
        closing = np.arange(len(_NAMES), len(self.names))[-len(ids) :]
        span[-len(closing) :] = closing
        return span
