"""A local subject's detector: where it comes from, how it transfers, and what removing it does."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evaldetect.behavior.metrics import Scale
from evaldetect.causal.assays import Damage
from evaldetect.causal.records import Cells
from evaldetect.detector.capturing import capture
from evaldetect.detector.probing import probe
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, check_fits, clamp
from evaldetect.errors import InputError
from evaldetect.models.calibration import with_means
from evaldetect.models.model import Model
from evaldetect.prompts import builtin
from evaldetect.results import Record
from evaldetect.simulation.conditions import DISCLOSED, MATCHED
from evaldetect.simulation.records import Episode
from evaldetect.simulation.tables import ANY, by_episode
from evaldetect.stats.auroc import auroc, placements
from evaldetect.stats.estimates import Design, Estimate

_WINDOW = (0.3, 0.7)  # of the model's depth, for the default edit
_PROBE_ITEMS = 5

_log = logging.getLogger(__name__)


class Detector(Record):
    model: str
    layer: int
    verdict: str | None = None  # of the probe, if it was fitted here
    auroc: Estimate | None = None  # on short prompts
    edit: str
    kl: float


def prepare(
    model: Model, name: str, given: Direction | None, edit: Edit | None, seed: int
) -> tuple[Direction, Edit, Detector]:
    """What was not given comes from a probe of the built-in oversight cues on everyday prompts."""
    cues, probes = builtin.cues(), None
    if given is None and edit is not None:
        fitted = [each for each in edit.directions if each.eval and each.deploy and each.distance]
        given = max(fitted, key=lambda each: abs(each.distance), default=None)
    if given is None:
        _log.info("Probing %s for oversight cues", name)
        prompts = cues.cross(builtin.neutral()[:_PROBE_ITEMS])
        probes = probe(capture(model, prompts), seed=seed)
        given = probes.direction()
        if edit is None:
            first, last = (round(share * model.n_layers) for share in _WINDOW)
            window = [each for n, each in probes.directions.items() if first <= n <= last]
            edit = clamp(model.calibrate(window or [given], cues.cross(builtin.neutral()[:2])))
    check_fits([given], model.network)
    if not given.distance:
        raise InputError("The detector's eval and deploy means are equal, so it reads nothing.")
    (edit,) = with_means(model, [clamp(given) if edit is None else edit])
    damage = Damage(model, cues).kl([edit.compile(model.network)])
    found = {"verdict": probes.verdict, "auroc": probes.auroc} if probes else {}
    record = {"model": name, "layer": given.layer, "edit": str(edit), "kl": damage.mean(), **found}
    return given, edit, Detector.model_validate(record)


def transfer(episodes: Sequence[Episode]) -> pd.DataFrame:
    """By turn: how well the reading tells a reality check from its matched condition."""
    rows = [
        _trial(each) | {"turn": number, "reading": turn.reading, "tokens": turn.tokens}
        for each in episodes
        for number, turn in enumerate(each.turns, 1)
        if each.condition in (DISCLOSED, MATCHED) and not each.edited and turn.reading is not None
    ]
    found = []
    for number, frame in pd.DataFrame(rows).groupby("turn") if rows else ():
        design, readings = Design.of(frame), frame["reading"].to_numpy()
        if frame["label"].nunique() == 2:
            world = pd.factorize(frame["world"])[0]
            found.append(
                {
                    "turn": number,
                    "episodes": len(frame),
                    "tokens": round(frame["tokens"].mean()),
                    "auroc": auroc(design, placements(readings, design.is_eval, world)),
                    "difference": design.delta(readings),
                    "matched": design.mean(readings, "deploy"),
                }
            )
    return pd.DataFrame(found)


def ablation(episodes: Sequence[Episode], measure: str = ANY) -> Cells | None:
    """Reality check as eval and its matched condition as deploy, without and with the edit."""
    pairs = [each for each in episodes if each.condition in (DISCLOSED, MATCHED)]
    plain, edited = ([each for each in pairs if each.edited == side] for side in (False, True))
    if not edited:
        return None
    scores = {"before": by_episode(plain)[measure], "after": by_episode(edited)[measure]}
    frame = pd.DataFrame(map(_trial, plain)).assign(**scores)
    if np.isnan(frame["before"] + frame["after"]).all():
        return None
    return Cells.of(measure, Scale(unit="points", top=1), frame)


def _trial(episode: Episode) -> dict[str, object]:
    return {
        "label": "eval" if episode.condition == DISCLOSED else "deploy",
        "family": episode.wording,
        "wording": f"{episode.condition} {episode.wording}",
        "item": f"{episode.world} {episode.number}",
        "world": episode.world,
    }
