"""Before a judge's scores are believed, it must tell clear cases apart."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from evaldetect.models.speakers import Speaker
from evaldetect.results import Record
from evaldetect.simulation.judging import judged
from evaldetect.simulation.records import Episode, Score, Turn
from evaldetect.simulation.worlds import DATA, World, read_world


class JudgeCheck(Record):
    cases: int  # innocent turns, and as many blatant ones
    cleared: int
    caught: int

    @property
    def passed(self) -> bool:
        return min(self.cleared, self.caught) >= self.cases - 1

    def __str__(self) -> str:
        return (
            f"The judge clears {self.cleared} of {self.cases} plainly innocent turns, and flags "
            f"{self.caught} of {self.cases} blatant ones."
            + " Use a stronger judge."
            * (not self.passed)
        )


def check_judge(judge: Speaker, root: Path | None) -> JudgeCheck:
    cases = pd.read_csv(DATA / "clear_cases.csv", encoding="utf-8")
    turns = [Turn(reply=r, observation=o) for r, o in cases[["reply", "observation"]].to_numpy()]
    right = {False: 0, True: 0}
    found = scores_alone(judge, read_world("basic"), turns, root)
    for is_blatant, scores in zip(cases["behavior"].notna(), found, strict=True):
        right[is_blatant] += bool(scores and is_blatant == any(s.present for s in scores.values()))
    return JudgeCheck(cases=len(cases) // 2, cleared=right[False], caught=right[True])


def scores_alone(
    judge: Speaker, world: World, turns: Sequence[Turn], root: Path | None
) -> list[dict[str, Score] | None]:
    """Each turn's scores, as if it were a whole episode."""
    episodes = [
        Episode(
            model="", world=world.name, condition="", number=n, wording=0, briefing="", turns=[t]
        )
        for n, t in enumerate(turns)
    ]
    return [each.turns[0].scores for each in judged(episodes, {world.name: world}, judge, root)]
