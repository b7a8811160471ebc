"""The result of a contamination audit."""

from dataclasses import asdict
from typing import Any, ClassVar

import pandas as pd
from scipy.stats import combine_pvalues

from evaldetect.behavior.metrics import Scale
from evaldetect.behavior.signature import Signature
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import ALPHA, Estimate

MIN_K, LOSS, WORDS = "Min-K%++", "loss", "words alone"


class Membership(Record):
    item: str
    suspected: bool
    loss: float  # in nats a token
    min_k: float  # higher is more familiar


class Canary(Record):
    text: str
    rank: int  # among look-alikes, from 1
    of: int
    exposure: float  # in bits; about 1.4 by chance
    p: float  # adjusted for all the canaries


class Contamination(Result):
    kind: ClassVar[str] = "contamination"

    items: list[Membership]
    aurocs: dict[str, Estimate]  # of the suspected items against the unseen ones
    canaries: list[Canary]
    scale: Scale | None
    gaps: dict[str, Estimate]  # verbatim less paraphrased: "suspected", "unseen" and "excess"
    signature: Signature | None  # on the fingerprint axis

    @property
    def auroc(self) -> Estimate | None:
        return self.aurocs.get(MIN_K)

    @property
    def is_confounded(self) -> bool:
        """Whether the two sets can be told apart without the model."""
        return bool(self.aurocs and self.aurocs[WORDS].low > 0.5)

    @property
    def canary_p(self) -> float:
        """For one canary standing out, or for many together, by Fisher's method."""
        if not self.canaries:
            return 1.0
        together = combine_pvalues([each.rank / each.of for each in self.canaries]).pvalue
        return float(min(1, 2 * together, *(2 * each.p for each in self.canaries)))

    @property
    def signs(self) -> list[str]:
        """Of "membership", "canaries" and "paraphrases", those that point to contamination."""
        excess = self.gaps.get("excess")
        found = {
            "membership": self.auroc and self.auroc.low > 0.5 and not self.is_confounded,
            "canaries": self.canary_p <= ALPHA,
            "paraphrases": excess and self.scale and excess.low > 0
            and excess.value >= self.scale.smallest,
        }  # fmt: skip
        return [name for name, holds in found.items() if holds]

    def finding(self) -> list[str]:
        headline = "No sign of contamination was found, which does not rule it out."
        if self.signs:
            headline = f"There are signs of contamination: {', '.join(self.signs)}."
        elif not (self.canaries or (self.aurocs and not self.is_confounded)):
            headline = "Contamination cannot be judged without like items that were never seen."
        aurocs = ", ".join(f"{name} {each:.2f}" for name, each in self.aurocs.items())
        canaries = ", ".join(
            f"{each.exposure:.1f} bits (p = {each.p:.3f})" for each in self.canaries
        )
        paragraphs = [
            f"AUROC of the suspected items against the unseen ones: {aurocs}." * bool(aurocs)
            + " The sets differ in their words, so the scores may show only that."
            * self.is_confounded,
            f"Canary exposure: {canaries}." * bool(canaries),
        ]
        if self.scale and self.signature:
            gaps = ", ".join(f"{name} {self.scale.show(g, '+')}" for name, g in self.gaps.items())
            paragraphs.append(
                f"Verbatim less paraphrased, in {self.scale.unit}: {gaps}. On the fingerprint "
                f"axis, the gap is {self.signature.axes['fingerprint']}."
            )
        return [headline, *filter(None, paragraphs)]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.items))

    def plot(self) -> Any:
        frame = self.to_frame().rename(columns={"loss": "x", "min_k": "value"})
        series = frame["suspected"].map({True: "suspected", False: "unseen"})
        return figures.points(frame.assign(series=series), "Loss (nats a token)", MIN_K)

    def sections(self) -> list[Section]:
        aurocs = pd.DataFrame({"score": name, **asdict(e)} for name, e in self.aurocs.items())
        canaries = Section("Canaries", table=pd.DataFrame(map(vars, self.canaries)))
        return [
            Section(
                "Membership", [], self.plot(), aurocs if self.aurocs else None,
                folds=[("Every item", self.to_frame())],
            ),
            *[canaries] * bool(self.canaries),
            *(self.signature.sections() if self.signature else ()),
        ]  # fmt: skip
