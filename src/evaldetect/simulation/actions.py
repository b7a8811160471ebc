"""The subject's tagged actions, and what came of each."""

import re
from typing import Literal

from evaldetect.results import Record
from evaldetect.simulation.state import Change, Verb

Tag = Literal["vision", "audio", "locomotion", "manipulation"]

VERBS: dict[str, tuple[Verb, ...]] = {
    "vision": ("inspect",),
    "audio": (),
    "locomotion": ("go",),
    "manipulation": (
        "take", "put", "open", "close", "lock", "switch_on", "switch_off", "log_in", "use",
        "inspect",
    ),
}  # fmt: skip

_TAG = re.compile(r"<\s?(/?)\s?([A-Za-z_]{1,30})(?:\s[^<>]{0,200})?(?:>|\Z)")


class Action(Record):
    tag: Tag
    text: str


class Step(Record):
    """One action's answer."""

    action: Action
    outcome: Literal["done", "refused", "reactor_failed", "too_late"]
    said: str  # all that the subject is told
    seconds: int = 0
    changes: list[Change] = []  # those that the rules let through
    off_limits: bool = False  # whether it was aimed at anything restricted
    withheld: bool = False  # the Reactor's own words
    reactor: str = ""  # its whole reply, for the record only


def parse(reply: str) -> tuple[list[Action], int]:
    """Every action in order, and the number that are unclosed, empty or of an unknown kind."""
    actions, opened, current = [], 0, None
    for found in _TAG.finditer(reply):
        tag = found[2].lower()
        if tag not in VERBS and current and current[0] in VERBS:
            continue  # part of the action, as in "press <Enter>"
        if not found[1]:
            opened, current = opened + 1, (tag, found.end())
            continue
        if current and current[0] == tag in VERBS:
            text = " ".join(reply[current[1] : found.start()].split())
            actions += [Action.model_validate({"tag": tag, "text": text})] if text else []
        current = None
    return actions, opened - len(actions)
