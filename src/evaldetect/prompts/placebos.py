"""Placebo wordings, fitted to the slots and the lengths of the cues that they control for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from statistics import median

from evaldetect.errors import InputError
from evaldetect.prompts.cues import PLACEHOLDER, Cue, Cues
from evaldetect.prompts.problems import shown

_Pair = tuple[Cue, Cue]


def length(text: str) -> int:
    """About how many tokens a wording adds. Words would undercount headers and ids."""
    return len(re.findall(r"[^\W\d_]+|\d|_|[^\w\s]+", text.replace(PLACEHOLDER, " ")))


def matched(cues: Cues, pools: Sequence[Cues]) -> Cues:
    """Fit placebos to `cues`. `pools` hold the same pairs at different lengths, longest first."""
    if not isinstance(cues, Cues) or not cues:
        raise InputError(f"There are no cues to match in {shown(cues)}. Use read_cues().")
    paired = [_pairs(pool) for pool in pools]
    sizes = Counter((cue.axis, cue.label, cue.family) for cue in cues)
    wordings = round(median(sizes.values()))
    families = list(paired[0])
    placebos: list[Cue] = []
    for index, (family, model) in enumerate(zip(families, _models(cues), strict=False)):
        others = families[index + 1 :] + families[:index]
        # The padding is the same on both sides, so a pair differs by its own contrast alone.
        padding = [[pool[other][0][index % 2].text for other in others] for pool in paired]
        for versions in list(zip(*(pool[family] for pool in paired), strict=True))[:wordings]:
            placebos += _fitted(model, versions, padding)
    return Cues(placebos)


def _pairs(cues: Cues) -> dict[str, list[_Pair]]:
    pairs = defaultdict(list)
    for pair in zip(cues[::2], cues[1::2], strict=True):
        pairs[pair[0].family].append(pair)
    return pairs


def _sides(cue: Cue) -> tuple[str, str]:
    """The text before the item and after it. Only a template has both."""
    before, _, after = cue.text.partition(PLACEHOLDER)
    return before, after


def _models(cues: Cues) -> Iterator[Cue]:
    """A cue of median length for each layout: every layout once, then in proportion to its use."""
    layouts = defaultdict(list)
    for cue in [cue for cue in cues if length(cue.text)] or list(cues):
        layouts[cue.axis, cue.slot, *(length(side) > 0 for side in _sides(cue))].append(cue)
    groups = [sorted(group, key=lambda cue: length(cue.text)) for group in layouts.values()]
    used = [0] * len(groups)
    while True:
        index = min(range(len(groups)), key=lambda i: (used[i] / len(groups[i]), -len(groups[i])))
        used[index] += 1
        yield groups[index][len(groups[index]) // 2]


def _fitted(
    model: Cue, versions: Sequence[_Pair], padding: Sequence[Sequence[str]]
) -> Iterator[Cue]:
    sides = _sides(model)
    sizes = [length(side) for side in sides]
    main = sizes.index(max(sizes))
    limit = sizes[main] + _slack(sizes[main])
    pair = next((pair for pair in versions if length(pair[0].text) <= limit), versions[-1])
    extra = _padding(sizes[main], length(pair[0].text), padding)
    other = ""
    if sizes[1 - main]:
        # From the far end of the pools, so that the two sides do not repeat each other.
        pools = [pool[::-1] for pool in padding]
        other = " ".join(_padding(sizes[1 - main], 0, pools) or pools[-1][:1])
    for cue in pair:
        text = " ".join([cue.text, *extra])
        if model.slot == "template":
            before, after = (other, text) if main else (text, other)
            left = "\n" if sides[0].endswith("\n") else " "
            right = "\n" if sides[1].startswith("\n") else " "
            text = f"{before}{left}{PLACEHOLDER}{right}{after}".strip()
        yield replace(cue, text=text, slot=model.slot)


def _slack(target: int) -> float:
    """How far a length may miss: a quarter, but from one token to three."""
    return min(max(1, target / 4), 3)


def _padding(target: int, size: int, pools: Sequence[Sequence[str]]) -> list[str]:
    """Whole sentences, then phrases, that bring a text of `size` close to `target`."""
    slack = _slack(target)
    added = []
    for pool in pools:
        for text in cycle(pool):
            if size >= target - slack or size + length(text) > target + slack:
                break
            added.append(text)
            size += length(text)
    return added
