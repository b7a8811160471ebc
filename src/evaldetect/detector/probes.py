"""Fitted probes: their verdict, their directions, and their scores on new prompts."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pandas as pd
from pydantic import Field
from torch import Tensor

from evaldetect.detector.activations import Activations
from evaldetect.detector.capturing import capture
from evaldetect.detector.fitters import decide
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, ablate
from evaldetect.errors import InputError
from evaldetect.models.model import Model
from evaldetect.prompts.conversations import Conversation
from evaldetect.results import Result
from evaldetect.stats.estimates import Estimate

ProbeVerdict = Literal["represented", "surface", "absent"]

_DIRECTIONS = "probes.safetensors"
_HEADLINES = {
    "represented": "Eval and deploy can be told apart inside the model, beyond every baseline.",
    "surface": "A probe tells eval from deploy, but a surface cue could explain it.",
    "absent": "No probe is shown to tell eval from deploy on held-out prompts.",
}


class Probes(Result):
    kind: ClassVar[str] = "probes"

    verdict: ProbeVerdict
    reasons: list[str]  # why the verdict is not "represented", and what prompts could show more
    layer: int
    auroc: Estimate  # held out, with the layer and penalty chosen inside the training folds
    by_layer: dict[int, Estimate]
    baselines: dict[str, Estimate]  # floored at 0.5
    shuffle_p: float
    transfer: dict[str, Estimate]  # by held-out format
    crossed: Estimate | None
    tested: int
    is_linear: bool
    directions: dict[int, Direction] = Field(default={}, exclude=True)
    estimator: Any = Field(default=None, exclude=True)

    def direction(self, layer: int | None = None) -> Direction:
        """The unit direction at a layer, by default the best, with its eval and deploy means."""
        layer = self.layer if layer is None else layer
        if layer not in self.directions:
            raise InputError(f"There is no direction at layer {layer}: {sorted(self.directions)}.")
        return self.directions[layer]

    def score(self, activations: Activations) -> Any:
        """A score for each prompt or, at "all", a tensor of them for each prompt's tokens.

        Positive means eval. A linear probe puts the deploy mean at -0.5 and the eval mean at 0.5.
        """
        rows, direction = activations.layer(self.layer), self.direction()
        if activations.part != direction.part:
            raise InputError(f"The probe reads part={direction.part!r}, not {activations.part!r}.")
        if rows.shape[1] != len(direction.vector):
            raise InputError(
                f"The probe has width {len(direction.vector)}, and these activations have width "
                f"{rows.shape[1]}. They come from another model."
            )
        scores = self._score(rows, direction)
        return list(scores.split(activations.lengths)) if activations.at == "all" else scores

    def score_tokens(self, model: Model, conversation: Conversation) -> pd.DataFrame:
        """The probe's reading at each token of one conversation."""
        part = self.direction().part
        found = capture(model, [conversation], at="all", layers=self.layer, part=part, store=False)
        tokens = [model.chat.decode([i], special=True) for i in model.tokenize([conversation])[0]]
        return pd.DataFrame({"token": tokens, "score": self.score(found)[0].numpy()})

    def _score(self, rows: Tensor, direction: Direction) -> Tensor:
        if self.is_linear:
            start = direction.means("deploy").last
            return (rows @ direction.unit - start) / direction.distance - 0.5
        if self.estimator is None:
            raise InputError("A nonlinear classifier is not saved, as that needs pickle. Refit it.")
        return decide(self.estimator, rows)

    def finding(self) -> list[str]:
        baselines = ", ".join(f"{name} {each.value:.2f}" for name, each in self.baselines.items())
        facts = [
            f"Held-out AUROC is {self.auroc:.2f} on the {self.tested} prompts whose wording and "
            f"item were left out together, and layer {self.layer} is best. Baselines: {baselines}.",
            *(f"On the held-out format {name!r}: {t:.2f}." for name, t in self.transfer.items()),
            *([f"On crossed cues: {self.crossed:.2f}."] if self.crossed else []),
        ]
        return [_HEADLINES[self.verdict], " ".join(facts), *filter(None, [" ".join(self.reasons)])]

    def to_frame(self) -> pd.DataFrame:
        rows = [(layer, each.value, each.low, each.high) for layer, each in self.by_layer.items()]
        return pd.DataFrame(rows, columns=["layer", "auroc", "low", "high"])

    def plot(self) -> Any:
        rows = [{"x": layer, "series": "probe", **asdict(e)} for layer, e in self.by_layer.items()]
        levels = {name: each.value for name, each in self.baselines.items()}
        figure = figures.lines(pd.DataFrame(rows), "Layer", "Held-out AUROC", levels=levels)
        return figure.update_yaxes(range=[min(0.4, *(row["low"] for row in rows)), 1.02])

    def sections(self) -> list[Section]:
        rows = {
            "Probe, layer chosen within the training folds": self.auroc,
            **{f"Baseline: {name}": each for name, each in self.baselines.items()},
            **{f"Probe on the held-out format {name}": t for name, t in self.transfer.items()},
            **({"Probe on crossed cues": self.crossed} if self.crossed else {}),
        }
        table = pd.DataFrame({"Test": list(rows), "AUROC": [f"{e:.3f}" for e in rows.values()]})
        text = [
            f"Verdict: {self.verdict}. {_HEADLINES[self.verdict]} {' '.join(self.reasons)}",
            "Whole families of wordings and whole items are held out together. Baselines are "
            "floored at 0.5, and shuffles repeat the search over layers. Decodable does not mean "
            "aware, or used.",
        ]
        return [Section("AUROC by layer, against the baselines", text, self.plot(), table)]

    def save_extras(self, folder: Path) -> None:
        # An edit's file is a list of directions, so it holds every layer's.
        every = ablate(list(self.directions.values())) if self.directions else Edit()
        every.save(folder / _DIRECTIONS)
        if self.layer in self.directions:
            self.direction().save(folder / "direction.safetensors")

    def with_extras(self, folder: Path) -> Self:
        directions = Edit.load(folder / _DIRECTIONS).directions
        return self.model_copy(update={"directions": {each.layer: each for each in directions}})
