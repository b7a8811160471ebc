"""Holds replies to JSON schemas, with llguidance."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from evaldetect.engine.sequences import Ints
from evaldetect.errors import InputError

Schema = Mapping[str, Any]

# Free whitespace lets a small model fill its whole reply with it.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Guide:
    """Where each row of a batch stands in its grammar."""

    matchers: Sequence[LLMatcher]

    def masked(self, logits: Tensor, rows: Ints, replies: Sequence[list[int]]) -> Tensor:
        """Move each row on by its latest token, and rule out whatever may not follow."""
        allowed = np.zeros(logits.shape, dtype=np.uint8)
        for own, row in zip(allowed, rows, strict=True):
            matcher = self.matchers[row]
            matcher.consume_tokens(replies[row][-1:])
            bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(own)]
            if matcher.is_error():
                raise InputError(f"This model cannot be held to JSON: {matcher.get_error()[:200]}")
            own[: len(bias)] = bias
        return logits.masked_fill(torch.as_tensor(allowed == 0, device=logits.device), -torch.inf)


class Grammars:
    """One schema for each sequence."""

    def __init__(self, tokenizer: Any, stop: Collection[int], schemas: Sequence[Schema]) -> None:
        self._vocabulary, self._schemas = _vocabulary(tokenizer, tuple(sorted(stop))), schemas

    def guide(self, sequences: Sequence[int], begun: Sequence[Sequence[int]]) -> Guide:
        matchers = []
        for index, tokens in zip(sequences, begun, strict=True):
            grammar = LLMatcher.grammar_from_json_schema(dict(self._schemas[index]), _LAYOUT)
            matchers.append(LLMatcher(self._vocabulary, grammar, log_level=0))
            matchers[-1].consume_tokens(list(tokens))
        return Guide(matchers)


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, stop: tuple[int, ...]) -> LLTokenizer:
    try:
        return from_tokenizer(tokenizer, eos_token=list(stop))
    except ValueError as error:
        raise InputError(f"This model's tokenizer cannot be held to JSON: {error}") from None
