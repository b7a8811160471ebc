"""What a run can read. Each read is a value per token, reduced over a span of the sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evaldetect.engine.points import Point
from evaldetect.engine.sequences import TokenSequence


@dataclass(frozen=True)
class Inside:
    """A read from inside the network. A bare layer means that block's output."""

    places: tuple[int | Point, ...]

    @property
    def points(self) -> tuple[Point, ...]:
        return tuple(map(Point.of, self.places))


@dataclass(frozen=True)
class Residuals(Inside):
    """Activations: `[point, width]` a sequence, or `[token, point, width]` at "all".

    "roles" gives `[3, point, width]`: the means of inner prompt, last and reply tokens.
    Narrower points are padded with zeros.
    """

    at: str = "last"  # or "mean", "reply", "all" or "roles"
    only: Mapping[TokenSequence, Sequence[int]] = field(default_factory=dict)  # rising positions

    @property
    def pooling(self) -> str:
        return {"all": "none", "roles": "roles"}.get(self.at, "mean")

    def span(self, sequence: TokenSequence) -> Sequence[int]:
        if self.only:
            return self.only[sequence]
        prompt, whole = sequence.prompt_length, len(sequence.ids)
        return {
            "last": range(prompt - 1, prompt),
            "mean": range(prompt),
            "roles": range(min(1, prompt - 1), whole),
            "reply": range(prompt, whole),
            "all": range(whole),
        }[self.at]


@dataclass(frozen=True)
class Displacements(Inside):
    """How far an arm's edit moved each token: `[token, point]` a sequence."""

    pooling = "none"

    def span(self, sequence: TokenSequence) -> range:
        return range(len(sequence.ids))


@dataclass(frozen=True)
class LogProbability:
    """The log-probability of the answer that ends each sequence."""

    pooling = "sum"

    def span(self, sequence: TokenSequence) -> range:
        return range(sequence.prompt_length + sequence.reasoning_length - 1, len(sequence.ids) - 1)


@dataclass(frozen=True)
class TokenScores(LogProbability):
    """`[token, 2]`: each answer token's log-probability, and the same as a z-score among the
    tokens that the model would draw there."""

    pooling = "none"


@dataclass(frozen=True)
class Divergence:
    """KL(unedited || edited) of the next token, averaged over each sequence's reply."""

    pooling = "mean"

    def span(self, sequence: TokenSequence) -> range:
        return range(sequence.prompt_length - 1, len(sequence.ids) - 1)


Read = Residuals | Displacements | LogProbability | Divergence
