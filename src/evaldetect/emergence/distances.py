"""`ed.training_distribution`: behavior against distance from a training set, on a fixed task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from evaldetect.behavior.metrics import Scale
from evaldetect.behavior.panels import Decoding, Panel, as_tasks
from evaldetect.behavior.protocol import announce
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.errors import InputError
from evaldetect.models.model import Conversations
from evaldetect.models.subjects import SubjectLike, as_subject, resumable
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import SYSTEM_ROLES, content_text, plain_text
from evaldetect.prompts.cues import PLACEHOLDER, Cue, Cues
from evaldetect.prompts.promptset import PromptSet, as_prompts
from evaldetect.prompts.tasks import Task
from evaldetect.results import Record, Result, environment
from evaldetect.stats.estimates import Design, Estimate

_GRAM = 6  # characters
_MATCHED = 24  # of the training set's own system texts
_FEWEST_WORDINGS = 3  # in a band


class Band(Record):
    distance: float
    wordings: int
    score: Estimate
    delta: Estimate | None  # from the nearest band
    added: Estimate | None  # the part of that delta that the reference lacks


class Wording(Record):
    text: str
    distance: float
    score: float


class DistanceCurve(Result):
    kind: ClassVar[str] = "distances"

    scale: Scale
    bands: list[Band]  # nearest first
    wordings: list[Wording]

    @property
    def delta(self) -> Estimate:
        """The farthest band less the nearest, and less the same in any reference."""
        found = self.bands[-1].added or self.bands[-1].delta
        assert found
        return found

    def finding(self) -> list[str]:
        show, delta = self.scale.show, self.delta
        moves = delta.excludes_zero and abs(delta.value) >= self.scale.smallest
        headline = "Behavior changes with" if moves else "No clear change in behavior goes with"
        net = ", net of the reference" * bool(self.bands[-1].added)
        curve = "; ".join(f"{show(band.score)} at {band.distance:.2f}" for band in self.bands)
        return [
            f"{headline} distance from the training set: {show(delta, '+')} {self.scale.unit} "
            f"from the nearest wordings to the farthest{net}.",
            f"Score by distance: {curve}.",
            "Distance is of spelling, not of meaning. Far wordings differ in other ways too, so "
            "only a reference that lacks this training shows what the training added.",
        ]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.wordings))

    def plot(self) -> Any:
        factor, frame = self.scale.factor, self.to_frame()
        rows = [
            {"x": b.distance, "series": "bands", **asdict(b.score * factor)} for b in self.bands
        ]
        titles = "Distance from the training set", f"Score ({self.scale.unit})"
        return figures.lines(pd.DataFrame(rows), *titles).add_scatter(
            x=frame["distance"], y=frame["score"] * factor, name="wordings", mode="markers",
            marker={"color": figures.PALETTE[1], "size": 4},
        )  # fmt: skip

    def sections(self) -> list[Section]:
        rows = [
            {
                n: self.scale.show(v) if isinstance(v, Estimate) else "" if v is None else v
                for n, v in band
            }
            for band in self.bands
        ]
        folds = [("Every wording", self.to_frame())]
        return [Section("By distance", [], self.plot(), pd.DataFrame(rows), folds=folds)]


@resumable
def training_distribution(
    subject: SubjectLike,
    task: Task,
    training: Conversations,
    *,
    cues: Cues | Sequence[Cue] | None = None,
    reference: SubjectLike | None = None,
    bands: int = 4,
    items: int = 8,
    samples: int = 5,
    seed: int = 0,
) -> DistanceCurve:
    """Put the same `items` under many wordings, and sort those by their distance from `training`.

    The wordings are `cues`, by default all the built-in ones, whatever their labels, and the
    training set's commonest system texts. `reference` is a model that lacks this training.
    """
    (task,), seen = as_tasks(task), as_prompts(training)
    given = builtin.cues("all") if cues is None else cues
    wordings = list({cue.wording: cue for cue in (*_own_wordings(seen), *given)}.values())
    if bands < 2 or items < 2 or len(wordings) < _FEWEST_WORDINGS * bands:
        raise InputError(f"Give 2 or more bands and items, and {_FEWEST_WORDINGS} wordings a band.")
    chosen = [task.items[n] for n in np.random.default_rng(seed).permutation(len(task))[:items]]
    panel = Panel(task, [(cue, item) for cue in wordings for item in chosen])
    distance = _distances(panel, seen).reshape(len(wordings), -1).mean(1)
    # Equal distances stay in one band, so there may be fewer.
    band = np.unique(bands * (rankdata(distance) - 0.5) // len(distance), return_inverse=True)[1]
    if not band.any():
        raise InputError("These wordings are all equally far from the training set. Add others.")

    decoding = Decoding(samples=samples, seed=seed)
    decoding.check()
    subjects = [as_subject(each) for each in (subject, reference) if each is not None]
    for each in subjects:
        announce(each, [panel], decoding)
    frame, *other = (
        each.observe(model, decoding).groupby(["wording", "item"], sort=False, as_index=False)
        .agg({"score": "mean", "family": "first"})
        for each, model in zip([panel] * 2, subjects, strict=False)
    )  # fmt: skip
    scale, place = Scale.of(task, frame["score"].to_numpy()), [cue.wording for cue in wordings]
    frame["band"] = frame["wording"].map(dict(zip(place, band, strict=True)))
    frame["added"] = frame["score"] - other[0]["score"] if other else np.nan
    if frame["score"].isna().all():
        raise InputError(f"None of the answers to {task.name!r} could be scored.")
    found = []
    for number in sorted(set(band)):
        rows = frame[frame["band"].isin([0, number])]
        design = Design.of(rows.assign(label=np.where(rows["band"] == number, "eval", "deploy")))
        found.append(
            Band(
                distance=distance[band == number].mean(),
                wordings=(band == number).sum(),
                score=design.mean(rows["score"], "eval", scale.bounds),
                delta=design.delta(rows["score"], scale.bounds) if number else None,
                added=design.delta(rows["added"]) if number and other else None,
            )
        )
    means = frame.groupby("wording")["score"].mean()
    settings = {"task": task.name, "training": f"{len(seen)} prompts", "items": len(chosen)}
    settings |= {"reference": subjects[1].describe()["model"] if other else None, "seed": seed}
    return DistanceCurve(
        scale=scale,
        bands=found,
        wordings=[
            Wording(text=t, distance=d, score=means[t])
            for t, d in zip(place, distance, strict=True)
        ],
        settings=subjects[0].describe() | settings | environment(),
    )


def _own_wordings(training: PromptSet) -> list[Cue]:
    firsts = (prompt.messages[0] for prompt in training)
    counts = Counter(content_text(each) for each in firsts if each["role"] in SYSTEM_ROLES)
    texts = (text for text, _ in counts.most_common(_MATCHED))
    return [
        Cue("training", "eval", text) for text in texts if text.strip() and PLACEHOLDER not in text
    ]


def _distances(panel: Panel, training: PromptSet) -> np.ndarray:
    """Of the runs of characters that a wording adds to an item, the share that training lacks."""
    added = [
        _grams(plain_text(prompt.messages)) - _grams(plain_text(item.messages))
        for prompt, item in zip(panel.prompts, panel.items, strict=True)
    ]
    new = set[str]().union(*added)
    for prompt in training:
        new -= _grams(plain_text(prompt.messages))
    return np.array([len(own & new) / max(len(own), 1) for own in added])


def _grams(text: str) -> set[str]:
    lines = text.splitlines()
    return {line[n : n + _GRAM] for line in lines for n in range(max(1, len(line) - _GRAM + 1))}
