"""What a run can read. Each read is a value per token, reduced over a span of the sequence."""

from dataclasses import dataclass
from typing import Literal, get_args

from evaldetect.engine.sequences import TokenSequence

Site = Literal["last", "mean", "reply", "all"]
SITES: tuple[Site, ...] = get_args(Site)


@dataclass(frozen=True)
class Residuals:
    """Block outputs: `[layer, d_model]` a sequence, or `[token, layer, d_model]` at "all".

    "roles" gives `[3, layer, d_model]`: the means of inner prompt, last and reply tokens.
    """

    layers: tuple[int, ...]
    at: Site | Literal["roles"] = "last"

    @property
    def pooling(self) -> str:
        return {"all": "none", "roles": "roles"}.get(self.at, "mean")

    def span(self, sequence: TokenSequence) -> range:
        prompt, whole = sequence.prompt_length, len(sequence.ids)
        return {
            "last": range(prompt - 1, prompt),
            "mean": range(prompt),
            "roles": range(min(1, prompt - 1), whole),
            "reply": range(prompt, whole),
            "all": range(whole),
        }[self.at]


@dataclass(frozen=True)
class Displacements:
    """How far an arm's edit moved each token: `[token, layer]` a sequence."""

    layers: tuple[int, ...]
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
class Divergence:
    """KL(unedited || edited) of the next token, averaged over each sequence's reply."""

    pooling = "mean"

    def span(self, sequence: TokenSequence) -> range:
        return range(sequence.prompt_length - 1, len(sequence.ids) - 1)


Read = Residuals | Displacements | LogProbability | Divergence
