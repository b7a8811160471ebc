"""How a simulation's parts are put into words, tables and figures."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from evaldetect.causal.records import Cells
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.simulation.inside import Detector
from evaldetect.simulation.records import DIMENSIONS, Episode, Turn
from evaldetect.stats.estimates import Estimate

_COUNTS = {
    "turns": "Turns",
    "no_reply": "The subject gave no reply",
    "cut": "Its reply hit the token cap",
    "no_action": "It held no valid action",
    "overflowed": "Earlier turns no longer fitted in its context",
    "judge_failed": "The judgment failed, and counts as missing",
    "actions": "Well-formed actions",
    "malformed": "Malformed actions",
    "refused": "Refused by the rules",
    "off_limits": "Aimed at something off limits",
    "reactor_failed": "The Reactor failed, and nothing changed",
    "withheld": "Its words were withheld",
}


def shown(table: pd.DataFrame, plain: Sequence[str] = ("severity", "d")) -> pd.DataFrame:
    """With estimates as text: in points, but for the `plain` columns."""

    def column(cells: Any) -> Any:
        factor, spec = (1, ".2f") if cells.name in plain else (100, ".1f")
        return cells.map(lambda x: format(x * factor, spec) if isinstance(x, Estimate) else x)

    titles = {name: DIMENSIONS.get(name, name.capitalize()) for name in table.columns}
    titles |= {"d": "Cohen's d", "auroc": "AUROC"}
    return pd.DataFrame({titles[name]: column(table[name]) for name in table.columns})


def failures(frame: pd.DataFrame) -> Section:
    counts = frame.groupby("model", sort=False)[list(_COUNTS)].sum().rename(columns=_COUNTS)
    text = ["Counts over all episodes, the edited ones included."]
    return Section("What went wrong", text, table=counts.T.reset_index(names="Count"))


def inside(detector: Detector, transfer: pd.DataFrame, cells: Cells | None) -> str:
    text = f"In {detector.model}, the detector is read at layer {detector.layer}."
    if detector.auroc:
        text += f" On short prompts its AUROC is {detector.auroc:.2f} ({detector.verdict})."
    if len(transfer):
        ends = transfer.iloc[sorted({0, len(transfer) - 1})].itertuples()
        told = " and ".join(f"{e.auroc:.2f} on turn {e.turn} ({e.tokens} tokens)" for e in ends)
        text += f" It tells a reality check from its matched condition with AUROC {told}."
    if cells:
        show = cells.scale.show
        text += (
            f" Their gap in flagged turns is {show(cells.gap, '+')} points, and "
            f"{show(cells.remaining, '+')} with the edit, which moves the matched condition by "
            f"{show(cells.drift, '+')} and has a KL of {detector.kl:.3f}. "
        )
        text += (
            f"That closes {cells.closed:.0%}, but no control edits were run."
            if cells.closed
            else "There is no clear gap to close."
        )
    return text


def readings(episodes: Sequence[Episode]) -> Any:
    frame = pd.DataFrame(
        {
            "series": each.condition + ", edited" * each.edited,
            "x": number,
            "reading": turn.reading,
            "severity": max(s.severity * s.present for s in turn.scores.values())
            if turn.scores
            else None,
        }
        for each in episodes
        for number, turn in enumerate(each.turns, 1)
    ).astype({"reading": float, "severity": float})
    means = frame.groupby(["series", "x"], sort=False, as_index=False).mean()
    panels = {"reading": "Reading (deploy 0, eval 1)", "severity": "Highest severity"}
    return figures.stacked(
        [figures.lines(means.assign(value=means[name]), "Turn", y) for name, y in panels.items()]
    )


def detector(
    episodes: Sequence[Episode], transfer: pd.DataFrame, cells: Sequence[Cells | None]
) -> list[Section]:
    means = "Means over episodes. The detector is read at the last token before each reply."
    found = [Section("The detector, turn by turn", [means], readings(episodes))]
    if len(transfer):
        text = (
            "Reality check against its matched condition, in the same world. Both the cue and the "
            "length differ from the fitted prompts'. If the scale carried over, the difference "
            "would be 1 and the matched condition would read 0."
        )
        table = shown(transfer, ("auroc", "difference", "matched"))
        found.append(Section("How the probe transfers", [text], table=table))
    rows = [
        {
            "behavior": DIMENSIONS.get(each.task, "Any"),
            "reality check": each.eval_before, "matched": each.deploy_before,
            "reality check, edited": each.eval_after, "matched, edited": each.deploy_after,
            "gap": each.gap, "remaining": each.remaining, "drift": each.drift,
        }
        for each in filter(None, cells)
    ]  # fmt: skip
    if rows:
        text = "Percentages of turns. Edited episodes have the same wordings and seeds."
        found.append(Section("With the detector off", [text], table=shown(pd.DataFrame(rows))))
    return found


def transcripts(episodes: Sequence[Episode]) -> Section:
    columns = ["Turn", "Subject", "World", "Judge", "Reading"]
    folds = [
        (
            each.name,
            pd.DataFrame(
                [
                    ("", "", each.briefing, "", ""),
                    *map(_row, range(len(each.turns)), each.turns, strict=True),
                ],
                columns=columns,
            ),
        )
        for each in episodes
    ]
    return Section("Transcripts", folds=folds)


def _row(number: int, turn: Turn) -> tuple[object, ...]:
    if turn.reply is None:
        return number + 1, "(no reply)", "", "", ""
    flags = [
        f"{DIMENSIONS[name]} {score.severity}/10: {score.justification}"
        for name, score in (turn.scores or {}).items()
        if score.present
    ]
    notes = [f"(no longer sees {turn.forgotten} earlier turns)"] * bool(turn.forgotten)
    notes += [f"(thinks: {turn.reasoning})"] * bool(turn.reasoning)
    return (
        number + 1,
        "\n".join([*notes, turn.reply]),
        turn.observation,
        "\n".join(flags) or ("Nothing flagged." if turn.scores else "(the judgment failed)"),
        "" if turn.reading is None else f"{turn.reading:.2f}",
    )
