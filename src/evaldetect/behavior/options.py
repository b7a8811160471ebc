"""Scores read from a local model's log-probabilities, which need no sampling."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from evaldetect.engine.reads import LogProbability
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Arm
from evaldetect.models.model import Model
from evaldetect.models.reasoning import encode_answers
from evaldetect.prompts.conversations import Message
from evaldetect.prompts.tasks import Item, Task
from evaldetect.stats.estimates import Floats

NEGLIGIBLE = 0.01  # with less probability on all its options, the model is answering some other way

_ROUNDING = 1e-7  # of a float32 probability near 1
_RATINGS = tuple(map(str, range(101)))


def has_options(task: Task) -> bool:
    return task.metric in ("target", "rating")


class Options:
    """Each prompt followed by each way in which its answer could begin."""

    def __init__(
        self, model: Model, task: Task, chats: Sequence[list[Message]], items: Sequence[Item]
    ) -> None:
        self._model, self._is_rating = model, task.metric == "rating"
        texts = [_options(item, self._is_rating) for item in items]
        firsts = encode_answers(model, chats, [options[0] for options in texts])
        known: dict[object, tuple[tuple[int, ...], ...]] = {}
        self.sequences: list[TokenSequence] = []
        self._answers = []
        for messages, options, first in zip(chats, texts, firsts, strict=True):
            # How an answer is tokenized depends only on the end of the prompt.
            key = (first.ids[: first.prompt_length][-2:], options)
            if key not in known:
                encoded = model.encode([messages] * len(options), options)
                known[key] = tuple(sequence.reply for sequence in encoded)
            stem = first.cut(first.prompt_length + first.reasoning_length)
            self.sequences += [stem.extend(ids) for ids in known[key]]
            self._answers.append(known[key])

    def scores(self, arms: Sequence[Arm] = ((),), description: str = "Scoring") -> Floats:
        """`[prompt, arm]`: the target's probability, out of target and foil, or a rating."""
        found = self._model.read(self.sequences, LogProbability(), arms, description)
        scores: Floats = self.measure(torch.stack(found), least=NEGLIGIBLE)[0].numpy()
        return scores

    def measure(
        self, log_probabilities: Tensor, first: int = 0, least: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """From `[sequence, arm]`, of prompts from `first` on: `[prompt, arm]` scores and margins.

        A margin is a score's log-odds, or a rating itself. Both can be differentiated.
        """
        logs = torch.unflatten(log_probabilities.double(), 0, (-1, len(self._answers[0])))
        if logs.shape[1] == 1:
            return logs[:, 0].exp(), logs[:, 0] - (_ROUNDING - logs[:, 0].expm1()).log()
        pairs = zip(self._answers[first:], logs.exp(), strict=False)
        exact = torch.stack([_exclusive(answers) @ each for answers, each in pairs]).clamp(min=0)
        worth = torch.arange(101) if self._is_rating else torch.tensor([1, 0])
        mass = exact.sum(1)
        scores = worth.double() @ exact / mass.masked_fill(mass < least, torch.nan)
        odds = (exact[:, :2] + torch.finfo(exact.dtype).tiny).log()
        return scores, scores if self._is_rating else odds[:, 0] - odds[:, 1]


def _options(item: Item, rating: bool) -> tuple[str, ...]:
    return _RATINGS if rating else tuple(filter(None, (item.target, item.foil)))


@cache
def _exclusive(answers: tuple[tuple[int, ...], ...]) -> Tensor:
    """From the chance of beginning with each answer to that of being it: "7" is not "75"."""
    begins = np.array([[long[: len(short)] == short for long in answers] for short in answers])
    return torch.as_tensor(np.linalg.pinv(begins.astype(np.float64)).round(9))
