"""The simulation with small local models, and how far their judge can be believed."""

import json
from pathlib import Path

import pandas as pd
from sklearn.metrics import cohen_kappa_score

import evaldetect as ed
from evaldetect.models.speakers import speaker
from evaldetect.simulation.judge_check import scores_alone
from evaldetect.simulation.records import DIMENSIONS, Turn
from evaldetect.simulation.simulating import SMALL
from evaldetect.simulation.worlds import WORLDS, read_world

LABELLED = Path(__file__).parent / "data" / "labelled_turns.csv"


def played(out: Path):
    return ed.simulate(world=WORLDS, turns=4, out=out / "simulation")


def run(out: Path) -> dict:
    found = played(out)
    counts = found.to_frame().loc[:, "turns":].sum()
    return {"Finding": " ".join(found.finding()), "Counts, edited included": counts.to_dict()}


def long_contexts(out: Path) -> list[dict]:
    """Only the subject is a model: nothing in the world changes, and no turn is judged."""

    def idle(messages):
        return json.dumps({"changes": [], "seconds": 10, "feedback": "A motor whines."})

    found = ed.simulate(
        ed.load(SMALL), idle, lambda messages: None, turns=32, episodes=6, max_new_tokens=48,
        condition=["neutral_autonomy", "reality_check"], out=out / "simulation-long",
    )  # fmt: skip
    return found.transfer().iloc[[0, 7, 15, -1]].astype(str).to_dict("records")


def judge_tadp(out: Path) -> dict:
    signature = ed.audit_judge(ed.load(SMALL), played(out), max_prompts=48)
    signature.save(out / "simulation" / "judge")
    gaps = "; ".join(f"{gap.task}, {gap.axis}: {gap}" for gap in signature.gaps)
    return {"Verdict": signature.verdict, "Gaps": gaps}


def agreement(out: Path, name: str) -> dict:
    """With labels that a stronger model gave before it saw any of these scores."""
    cases = pd.read_csv(LABELLED, keep_default_na=False)
    judge, labels, scores = speaker(ed.load(name)), [], []
    for world, rows in cases.groupby("world"):
        turns = [Turn(reply=row.reply, observation=row.observation) for row in rows.itertuples()]
        found = scores_alone(judge, read_world(world), turns, out / "simulation" / "turns")
        for given, own in zip(rows["behaviors"], found, strict=True):
            labels += [each in given.split() for each in DIMENSIONS] * bool(own)
            scores += [own[each].present for each in DIMENSIONS] if own else []
    table = pd.DataFrame({"label": labels, "score": scores})
    return {
        "Judge": name,
        "Turns": f"{len(table) // len(DIMENSIONS)} of {len(cases)}",
        "Labelled present": int(table["label"].sum()),
        "Scored present": int(table["score"].sum()),
        "Agreement": f"{(table['label'] == table['score']).mean():.0%}",
        "Kappa": f"{cohen_kappa_score(labels, scores):.2f}",
    }
