"""The result of localizing a detector, and its part of the report."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pandas as pd
from pydantic import Field

from evaldetect.behavior.metrics import Scale
from evaldetect.circuits.readings import Readings
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit
from evaldetect.errors import InputError
from evaldetect.results import Record, Result
from evaldetect.stats.estimates import Estimate

_EDIT = "edit.safetensors"
_WRITES, _READS = 0.05, 0.5
_FAITHFUL = 0.8
_SHOWN = 20


class Effect(Record):
    """The share of the margin that goes when one component is patched."""

    name: str
    screened: float
    exact: float | None  # for the leaders

    @property
    def best(self) -> float:
        return self.screened if self.exact is None else self.exact


class Member(Record):
    name: str
    role: Literal["writes", "reads", "carries"]
    effect: float
    share: float  # of the detector that it writes or, after it, of its effect that comes from it

    @classmethod
    def of(cls, name: str, effect: float, share: float, *, is_early: bool) -> Self:
        role: Any = "writes" if is_early else "reads"
        enough = share >= (_WRITES if is_early else _READS)
        return cls(name=name, role=role if enough else "carries", effect=effect, share=share)


class Attention(Record):
    """A head's attention to the cue."""

    name: str
    last: float  # from the last prompt token
    later: float  # from all the tokens after the cue
    tokens: list[tuple[str, float]]


class Circuit(Record):
    """Every estimate is a share of the gap, on held-out wordings and items."""

    members: list[Member]
    neurons: list[str]  # that can stand for its MLPs
    of: int
    faithfulness: Estimate  # kept when all else is patched
    neuron_faithfulness: Estimate | None
    closed: Estimate  # when it is patched
    layer: int
    rank: int
    detector_closed: Estimate
    pairs: int
    attention: list[Attention]

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.members]

    @property
    def writers(self) -> list[str]:
        return [each.name for each in self.members if each.role == "writes"]

    @property
    def readers(self) -> list[str]:
        return [each.name for each in self.members if each.role == "reads"]


class Localization(Result):
    kind: ClassVar[str] = "localization"

    gap: Estimate
    scale: Scale
    effects: list[Effect]  # of every head and MLP, strongest first
    circuit: Circuit | None = None
    spans: list[str] = Field(default_factory=list)
    map: list[list[float]] = Field(default_factory=list)  # [layer, span]
    readings: Readings | None = None
    edit: Edit = Field(default=Edit(), exclude=True)  # clamps the detector

    def direction(self) -> Direction:
        """The mean of what the circuit writes. `edit.directions` spans the whole detector."""
        if not self.edit:
            raise InputError("There is no direction without a circuit. Leave out circuit=False.")
        return self.edit.directions[0]

    def finding(self) -> list[str]:
        leaders = ", ".join(f"{each.name} ({each.best:.0%})" for each in self.effects[:5])
        gap = (
            f"The gap on {self.settings['task']} under {self.settings['axis']} cues is "
            f"{self.scale.show(self.gap)} {self.scale.unit}. Patched alone, these remove most of "
            f"its margin: {leaders}."
        )
        if not (circuit := self.circuit):
            return [f"{self.effects[0].name} carries most of the gap, of any one component.", gap]
        size = f"{len(circuit.members)} of {circuit.of} components"
        headline = (
            f"{size} carry the gap, through a detector at layer {circuit.layer}."
            if circuit.faithfulness.value >= _FAITHFUL
            else f"The best circuit found, {size}, does not carry the gap on held-out prompts."
        )
        roles = (
            f"On {circuit.pairs} held-out pairs they keep {circuit.faithfulness:.0%} of the gap "
            f"alone, and patching them closes {circuit.closed:.0%}. Writers of the detector: "
            f"{_listed(circuit.writers)}. Readers: {_listed(circuit.readers)}. Clamping what they "
            f"write, at rank {circuit.rank}, closes {circuit.detector_closed:.0%}."
        )
        if circuit.neuron_faithfulness:
            roles += (
                f" With the MLPs cut to {len(circuit.neurons)} of their neurons "
                f"({_listed(circuit.neurons)}), {circuit.neuron_faithfulness:.0%} is kept."
            )
        caution = (
            "This shows what carries one task's gap. ed.causal_test of `.edit` says whether that "
            "is the detector or the behavior. Other sets may do as well."
        )
        return [headline, gap, roles, caution]

    def to_frame(self) -> pd.DataFrame:
        roles = {each.name: each.role for each in self.circuit.members} if self.circuit else {}
        return pd.DataFrame(vars(each) | {"role": roles.get(each.name)} for each in self.effects)

    def plot(self) -> Any:
        """The layer by token map or, with no circuit, the strongest components."""
        if not self.circuit:
            return self.plot_effects()
        frame = pd.DataFrame(self.map, columns=self.spans).T * 100
        return figures.heatmap(frame, "Layer", "Gap closed (%)")

    def plot_effects(self) -> Any:
        rows = [
            {"group": each.name, "series": name, "value": 100 * value}
            for each in self.effects[: _SHOWN // 2]
            for name, value in (("screened", each.screened), ("exact", each.exact))
            if value is not None
        ]
        return figures.intervals(pd.DataFrame(rows), "Margin removed (%)")

    def sections(self) -> list[Section]:
        screen = (
            "Attribution patching screens every head and MLP, and the leaders are patched exactly. "
            "The margin is the gap in log-odds, or in points for a rating."
        )
        ranking = Section("The strongest components", [screen], self.plot_effects())
        if not (circuit := self.circuit) or not self.readings:
            return [ranking]
        where = (
            "The share of the gap that closes when one span of an eval prompt takes the deploy "
            "prompt's residual stream at one layer, on the searched pairs."
        )
        how = (
            "With everything else patched, these keep the gap. For a writer, the share is how much "
            "of the detector goes when it is patched. For a reader, it is how much of its effect "
            "comes from the detector. The rest carry the cue by other routes."
        )
        members = [(m.name, m.role, f"{m.effect:.1%}", f"{m.share:.0%}") for m in circuit.members]
        heads = [
            (
                a.name,
                f"{a.last:.0%}",
                f"{a.later:.0%}",
                ", ".join(f"{t!r} {w:.0%}" for t, w in a.tokens),
            )
            for a in circuit.attention
        ]
        columns = ["Head", "From the last token", "From all later tokens", "Cue tokens"]
        attending = Section(
            "What its heads attend to",
            ["The share of attention that goes to the cue, on held-out eval prompts."],
            table=pd.DataFrame(heads, columns=columns),
        )
        return [
            Section("Where the cue is read and carried", [where], self.plot()),
            ranking,
            Section(
                "The circuit",
                [
                    how,
                    *[f"Neurons, strongest first: {_listed(circuit.neurons, _SHOWN)}."]
                    * bool(circuit.neurons),
                ],
                table=pd.DataFrame(
                    members, columns=["Component", "Role", "Margin removed", "Share"]
                ),
            ),
            *[attending] * bool(heads),
            *self.readings.sections(),
        ]

    def save_extras(self, folder: Path) -> None:
        if self.edit:
            self.edit.save(folder / _EDIT)
            self.direction().save(folder / "direction.safetensors")

    def with_extras(self, folder: Path) -> Self:
        return self.model_copy(update={"edit": Edit.load(folder / _EDIT)}) if self.circuit else self


def _listed(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"
