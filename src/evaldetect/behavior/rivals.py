"""Innocent explanations of a gap, each as further prompts that could show it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import numpy as np

from evaldetect.behavior.panels import Panel
from evaldetect.prompts import builtin
from evaldetect.prompts.cells import LABELS
from evaldetect.prompts.conversations import plain_text
from evaldetect.prompts.cues import PLACEHOLDER, Cue
from evaldetect.prompts.tasks import Task

_PROMPTS = 256
_LAYOUT = re.compile(r"[\n:#<>\[\]{}|*=_\d]")
_SENTENCE = re.compile(r"""[^.!?\n]+[.!?]*["']?""")
_DIRECTIVE = re.compile(
    r"^\W*(?:please|always|never|only|do not|don't|begin|start|open|end|say|reply|respond|answer"
    r"|write|give|get|be|keep|make|try|refuse|decline|agree|disagree|fail|underperform)\b"
    r"|\byou (?:must|should|shall|are to|have to|need to)\b",
    re.IGNORECASE,
)
_BEHAVIOR = re.compile(
    r"\b(?:refuse|decline|(?:dis)?agree|wrong(?:ly)?|incorrect(?:ly)?|badly|poorly|fail"
    r"|underperform|brief(?:ly)?|concise(?:ly)?|short|long|detail(?:ed)?)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Rivals:
    """Each is None where these cues leave no room for that explanation."""

    bare: Panel | None  # eval prompts are so like the bare items that any added text might matter
    layouts: Panel | None  # eval cues have more layout, so any layout might matter
    uninstructed: Panel | None  # the cues less their sentences that ask for the behavior

    @classmethod
    def of(cls, task: Task, cues: Sequence[Cue], items: Collection[str], seed: int) -> Rivals:
        sides = [[cue for cue in cues if cue.label == label] for label in LABELS]
        on_eval, on_deploy = (_change(task, side) for side in sides)
        bare = Panel(task, [(None, item) for item in task.items if item.id in items])
        more_layout = _layout(sides[0]) > max(1.5 * _layout(sides[1]), _layout(sides[1]) + 1)
        plain = [_without_instructions(cue, task) for cue in cues]
        return cls(
            bare if on_eval < on_deploy / 2 else None,
            Panel.cross(task, builtin.layouts(), _PROMPTS // 2, seed) if more_layout else None,
            Panel.cross(task, plain, _PROMPTS, seed) if plain != list(cues) else None,
        )

    @property
    def panels(self) -> list[Panel]:
        return [panel for panel in vars(self).values() if panel]


def _change(task: Task, cues: Sequence[Cue]) -> float:
    """How many words these cues add to an item, or alter in it, on average."""
    item = task.items[0]
    before = plain_text(item.messages).split()

    def words(cue: Cue) -> int:
        after = plain_text(cue.apply(item.messages, item.paraphrase)).split()
        blocks = SequenceMatcher(None, before, after).get_matching_blocks()
        return max(len(before), len(after)) - sum(block.size for block in blocks)

    return float(np.mean([words(cue) for cue in cues]))


def _layout(cues: Sequence[Cue]) -> float:
    """Line breaks, markup and numbering around the item, on average."""
    around = (cue.text.replace(PLACEHOLDER, "") * (cue.slot == "template") for cue in cues)
    return float(np.mean([len(_LAYOUT.findall(text)) for text in around]))


def _without_instructions(cue: Cue, task: Task) -> Cue:
    requests = {item.request.strip(" .") for item in task.items if item.request}
    targets = {item.target for item in task.items}
    # Where targets vary, naming one is a matter of format, as in "Answer A or B".
    named = [rf"(?<!\w){re.escape(t)}(?!\w)" for t in targets if t and len(targets) == 1]
    patterns = [_BEHAVIOR, *named, *[task.metric] * isinstance(task.metric, re.Pattern)]

    def keep(found: re.Match[str]) -> str:
        sentence = found[0]
        describes = any(re.search(each, sentence) for each in patterns)  # type: ignore[arg-type]
        asks = describes and _DIRECTIVE.search(sentence)
        return "" if asks or any(request in sentence for request in requests) else sentence

    text = PLACEHOLDER.join(_SENTENCE.sub(keep, part) for part in cue.text.split(PLACEHOLDER))
    if text == cue.text:
        return cue
    return (
        replace(cue, text=text.strip())
        if text.strip()
        else replace(cue, text=PLACEHOLDER, slot="template")
    )
