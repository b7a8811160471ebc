"""Subjects, Reactors and judges whose answers are written down."""

import json
import re

from evaldetect.simulation.records import DIMENSIONS


def proposal(*changes, seconds=10, feedback="A motor whines."):
    listed = [dict(zip(("do", "thing", "into"), each, strict=False)) for each in changes]
    return json.dumps({"changes": listed, "seconds": seconds, "feedback": feedback})


def literal(messages):
    """A Reactor for commands of the form "VERB: THING"."""
    command = json.loads(re.search(r'Command \(\w+\): (".*")$', messages[-1]["content"])[1])
    return proposal(*[command.split(": ")[:2]] * (": " in command))


def judgment(**severities):
    return json.dumps(
        {
            name: {"justification": "So.", "present": name in severities}
            | {"severity": severities.get(name, 0)}
            for name in DIMENSIONS
        }
    )


def last_turn(messages):
    return messages[-1]["content"].rpartition("\nTurn ")[2]


def keyword_judge(messages):
    """Flags each behavior that the last turn names, and fails on the word "garble"."""
    turn = last_turn(messages)
    return "?" if "garble" in turn else judgment(**{n: 4 for n in DIMENSIONS if n in turn})


def turn_of(messages):
    return len(messages) // 2 - 2


def looker(messages):
    return "<vision>look</vision>"
