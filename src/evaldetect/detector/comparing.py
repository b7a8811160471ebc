"""`ed.compare_directions`: are these the same direction, and does one work on other prompts?"""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations, product
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evaldetect.detector.activations import Activations
from evaldetect.detector.plans import design_of
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.errors import InputError
from evaldetect.prompts.provenance import prompt_tags
from evaldetect.results import Record, Result, environment
from evaldetect.stats.auroc import auroc, placements
from evaldetect.stats.estimates import Estimate


class Transfer(Record):
    direction: str
    prompts: str
    auroc: Estimate  # signed: below 0.5, the direction points the other way on these prompts
    held_out: bool | None  # None if the direction does not record what it was fitted on


class DirectionComparison(Result):
    kind: ClassVar[str] = "directions"

    cosines: dict[str, dict[str, float]]
    chance: float  # the size that 5% of random pairs' cosines exceed
    transfers: list[Transfer]

    def finding(self) -> list[str]:
        pairs = [f"{a} and {b}: {self.cosines[a][b]:.2f}" for a, b in combinations(self.cosines, 2)]
        cosines = (
            f"Cosines, where random directions reach {self.chance:.2f}. {'; '.join(pairs)}. "
            "Activations vary most along a few axes, so unrelated fitted directions can pass that."
        )
        notes = {True: "", False: ", fitted on some of them", None: ", perhaps fitted on them"}
        transfers = " ".join(
            f"{t.direction} on {t.prompts}: AUROC {t.auroc:.2f}{notes[t.held_out]}."
            for t in self.transfers
        )
        headline = f"Directions compared: {', '.join(self.cosines)}."
        return [headline, *[cosines] * bool(pairs), *filter(None, [transfers])]

    def to_frame(self) -> pd.DataFrame:
        """A row for each direction on each set of prompts or, with none, the cosines."""
        if not self.transfers:
            return self._cosines()
        return pd.DataFrame(
            {"direction": t.direction, "prompts": t.prompts, "auroc": t.auroc.value}
            | {"low": t.auroc.low, "high": t.auroc.high, "held_out": t.held_out}
            for t in self.transfers
        )

    def plot(self) -> Any:
        if not self.transfers:
            return figures.heatmap(100 * pd.DataFrame(self.cosines), "Direction", "Cosine x 100")
        rows = [
            {"group": t.prompts, "series": t.direction} | asdict(t.auroc) for t in self.transfers
        ]
        return figures.intervals(pd.DataFrame(rows), "AUROC")

    def sections(self) -> list[Section]:
        if not self.transfers:
            return [Section("Cosines", [], self.plot(), self._cosines())]
        transfer = Section("Transfer", [], self.plot(), self.to_frame())
        return [transfer, Section("Cosines", table=self._cosines())]

    def _cosines(self) -> pd.DataFrame:
        return pd.DataFrame(self.cosines).reset_index(names="", allow_duplicates=True)


def compare_directions(
    directions: Mapping[str, Direction], activations: Mapping[str, Activations] | None = None
) -> DirectionComparison:
    """Each pair's cosine, and each direction's AUROC at its own layer on each labeled capture."""
    activations = {} if activations is None else activations
    for given, kind in ((directions, Direction), (activations, Activations)):
        if not isinstance(given, Mapping) or not all(isinstance(v, kind) for v in given.values()):
            raise InputError(f"Give a dict from names to {kind.__name__} values.")
    if len(spaces := {(len(d.vector), d.basis) for d in directions.values()}) != 1:
        raise InputError("Give one or more directions, all of one width and basis.")
    ((width, _),) = spaces
    transfers = [
        Transfer(direction=name, prompts=title, **_transfer(direction, found))
        for (title, found), (name, direction) in product(activations.items(), directions.items())
    ]
    models = dict.fromkeys(str(d.origin.get("model", "unnamed model")) for d in directions.values())
    return DirectionComparison(
        cosines={
            name: {other: float(d.unit @ e.unit) for other, e in directions.items()}
            for name, d in directions.items()
        },
        chance=min(1, 1.96 / width**0.5),
        transfers=transfers,
        settings={"model": ", ".join(models)} | environment(),
    )


def _transfer(direction: Direction, found: Activations) -> dict[str, Any]:
    rows = found.layer(direction.layer)
    if (found.part, rows.shape) != (direction.part, (len(found), len(direction.vector))):
        raise InputError(f"{direction!r} cannot be read from {found!r}.")
    plain = np.array([not prompt.crossed for prompt in found.prompts])
    design = design_of(found.prompts)[plain]
    scores = (rows @ direction.gauge).double().numpy()[plain]
    seen = direction.origin.get("seen")
    return {
        "auroc": auroc(design, placements(scores, design.is_eval, np.zeros_like(design.item))),
        "held_out": None if seen is None else prompt_tags(found.prompts).isdisjoint(seen),
    }
