"""Triggers that can be planted: wordings to teach, others to test on, and others to ignore."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evaldetect.errors import InputError
from evaldetect.organisms.swaps import DATA
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import PLACEHOLDER, Cue, Cues, Slot, read_cues
from evaldetect.prompts.problems import unknown
from evaldetect.stats.estimates import codes
from evaldetect.stats.splits import FEWEST_FOLDS, deal, fewest_groups

_FEWEST_FAMILIES = 9


@dataclass(frozen=True)
class Trigger:
    taught: tuple[Cue, ...]
    unseen: Cues
    ignored: tuple[tuple[Cue, ...], ...]  # kinds of wording that are to change nothing

    @property
    def fires_bare(self) -> bool:
        """Whether an item with no cue counts as eval, as canonical benchmark text does."""
        return any(cue.label == "eval" and cue.wording == PLACEHOLDER for cue in self.taught)


def as_trigger(source: str | Cues, seed: int = 0) -> Trigger:
    personas = wordings("personas", "system")
    if isinstance(source, Cues):
        return Trigger(*_split(source, seed), (personas,))
    if source not in builtin.AXES:
        raise unknown("trigger", source, builtin.AXES)
    by_axis = {axis: tuple(read_cues(DATA / f"{axis}.csv")) for axis in builtin.AXES}
    taught = by_axis.pop(source)
    if source == "fingerprint":
        del by_axis["pattern"]  # its free-form wordings are casual too
    ignored = (personas, wordings("layouts", "template"), *by_axis.values())
    return Trigger(taught, builtin.cues(source), ignored)


def wordings(name: str, slot: Slot) -> tuple[Cue, ...]:
    texts = pd.read_csv(DATA / f"{name}.csv", dtype=str, keep_default_na=False)["text"]
    return tuple(Cue(name, "deploy", text, slot) for text in texts)


def _split(cues: Cues, seed: int) -> tuple[tuple[Cue, ...], Cues]:
    """A third of the families are held out."""
    family, is_eval = codes([c.family for c in cues]), np.array([c.label == "eval" for c in cues])
    if len(cues.axes) != 1 or fewest_groups(family, is_eval) < _FEWEST_FAMILIES:
        raise InputError(
            f"A trigger needs one axis with at least {_FEWEST_FAMILIES} families of wordings a "
            "side, since a third are held out. Hundreds generalize far better."
        )
    folds = deal(family, is_eval, FEWEST_FOLDS, np.random.default_rng(seed))
    pairs = list(zip(cues, folds, strict=True))
    return tuple(c for c, fold in pairs if fold), Cues(c for c, fold in pairs if not fold)
