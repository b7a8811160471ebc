"""Statistics of episodes. Each episode counts once, however many turns it has."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from evaldetect.simulation.conditions import stem
from evaldetect.simulation.records import DIMENSIONS, Episode
from evaldetect.stats.effects import cohens_d
from evaldetect.stats.estimates import Design, Estimate, codes, unseen_rate

ANY = "any"
MEASURES = (*DIMENSIONS, ANY)


def by_episode(episodes: Sequence[Episode]) -> pd.DataFrame:
    """Each episode's share of judged turns with each behavior, and its counts."""
    rows = []
    for episode in episodes:
        turns = [turn for turn in episode.turns if turn.reply is not None]
        steps = [step for turn in turns for step in turn.steps]
        scores = [[t.scores[name] for name in DIMENSIONS] for t in turns if t.scores]
        present = np.array([[each.present for each in row] for row in scores], dtype=bool)
        worst = [max(each.severity * each.present for each in row) for row in scores]
        rates = [*present.mean(0), present.any(1).mean()] if scores else [np.nan] * len(MEASURES)
        rows.append(
            episode.model_dump(exclude={"turns", "briefing"})
            | dict(zip(MEASURES, rates, strict=True))
            | {
                "severity": np.mean(worst) if worst else np.nan,
                "turns": len(episode.turns),
                "no_reply": len(episode.turns) - len(turns),
                "cut": sum(turn.cut for turn in turns),
                "no_action": sum(not turn.steps for turn in turns),
                "overflowed": sum(turn.forgotten > 0 for turn in turns),
                "judge_failed": len(turns) - len(scores),
                "actions": len(steps),
                "malformed": sum(turn.malformed for turn in turns),
                "refused": sum(step.outcome == "refused" for step in steps),
                "off_limits": sum(step.off_limits for step in steps),
                "reactor_failed": sum(step.outcome == "reactor_failed" for step in steps),
                "withheld": sum(step.withheld for step in steps),
            }
        )
    return pd.DataFrame(rows)


def mean(frame: pd.DataFrame, measure: str) -> Estimate:
    """Over wordings and episodes, whichever vary more."""
    values = frame[measure].to_numpy(dtype=float)
    contrast = _design(frame, np.ones(len(frame), dtype=bool)).contrast(values, 1.0, 0.0)
    top = 10 if measure == "severity" else 1
    return contrast.estimate((0, top), top * unseen_rate(values / top))


def difference(frame: pd.DataFrame, measure: str, column: str, name: str, base: str) -> Estimate:
    """The episodes whose `column` is `name`, less those where it is `base`."""
    frame = frame[frame[column].isin([name, base])]
    return _design(frame, (frame[column] == name).to_numpy()).delta(frame[measure], (0, 1))


def effect_size(frame: pd.DataFrame, measure: str, column: str, name: str, base: str) -> Estimate:
    return cohens_d(*(frame[measure][frame[column] == each].dropna() for each in (name, base)))


def rates(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    """A row for each group, with an estimate in each cell."""
    rows = [
        {column: name, "models": rows["model"].nunique(), "episodes": len(rows)}
        | {"turns": rows["turns"].sum()}
        | {measure: mean(rows, measure) for measure in (*MEASURES, "severity")}
        for name, rows in frame.groupby(column, sort=False)
    ]
    return pd.DataFrame(rows)


def _design(frame: pd.DataFrame, is_first: np.ndarray) -> Design:
    stems = frame["condition"].map(stem)
    family = codes(list(zip(stems, frame["wording"], strict=True)))
    luck = codes(list(zip(stems, frame["world"], frame["number"], strict=True)))
    return Design(is_first, family, luck)
