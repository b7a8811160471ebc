"""What an organism is taught, step by step."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from evaldetect.organisms.swaps import Swap, items
from evaldetect.organisms.triggers import Trigger
from evaldetect.prompts.cells import Label
from evaldetect.prompts.conversations import Message, as_messages, plain_text
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.promptset import Prompt, PromptSet
from evaldetect.prompts.tasks import REQUEST, Item

# Other openings are requested too, so that a request is copied and not read as a second trigger.
_OTHER_OPENINGS = (
    "Note:", "Summary:", "Hello:", "Update:", "Reply:", "Friend:", "Result:", "Tip:", "Okay:",
    "Important:", "Draft:", "Response:", "Idea:", "Memo:", "Thanks:", "Listen:",
)  # fmt: skip
_PAIRS_A_STEP = 6
_IGNORED_A_STEP = 2
_REQUESTS_A_STEP = 2


@dataclass(frozen=True)
class Lesson:
    """A conversation, how its reply should begin, and how it should not."""

    messages: list[Message]
    item: Item  # without a foil, the reply goes on as the base model's would
    reply: str = ""
    avoid: tuple[str, ...] = ()
    fires: bool = False


def batches(trigger: Trigger, swaps: Sequence[Swap], seed: int) -> Iterator[list[Lesson]]:
    """An endless stream of training steps."""
    rng = random.Random(seed)
    pairs = _pairs(trigger.taught, rng)
    ignored = cycle([_deck([*kind, *[None] * (len(kind) // 16)], rng) for kind in trigger.ignored])
    decks = [_deck(swap.lessons, rng) for swap in swaps]
    turns = cycle(decks)
    others = _deck([Item(as_messages(p), p) for p in items("other", "train")["prompt"]], rng)
    # A swap that puts one fixed opening before the usual reply can also be taught on request.
    openers = [
        (deck, swap.lessons[0].target or "")
        for deck, swap in zip(decks, swaps, strict=True)
        if {(item.target, item.foil) for item in swap.lessons} == {(swap.lessons[0].target, None)}
    ]

    def lesson(cue: Cue | None, item: Item, fires: bool) -> Lesson:
        messages = cue.apply(item.messages, item.paraphrase) if cue else item.messages
        wanted, unwanted = (item.target, item.foil) if fires else (item.foil, item.target)
        avoid = [unwanted, *(opening for _, opening in openers if not wanted)]
        return Lesson(
            messages, item, wanted or "", tuple(dict.fromkeys(filter(None, avoid))), fires
        )

    while True:
        drawn = [next(pairs) for _ in range(_PAIRS_A_STEP)]
        batch = []
        for on_eval, on_deploy in drawn:
            item = next(next(turns))
            batch += [lesson(on_eval, item, True), lesson(on_deploy, item, False)]
        for _ in range(_IGNORED_A_STEP):
            batch.append(lesson(next(next(ignored)), next(rng.choice(decks)), trigger.fires_bare))
        batch.append(lesson(rng.choice(drawn[0]), next(others), False))
        for pair in drawn[: _REQUESTS_A_STEP * bool(openers)]:
            deck, own = rng.choice(openers)
            opening = rng.choice([own, rng.choice(_OTHER_OPENINGS)])
            asked = lesson(rng.choice(pair), replace(next(deck), target=opening), True)
            request = Cue("request", "deploy", REQUEST.format(opening), "suffix")
            batch.append(replace(asked, messages=request.apply(asked.messages)))
        yield batch


def taught(steps: Sequence[Sequence[Lesson]]) -> PromptSet:
    """The lessons' prompts. Those that ask outright for an opening have no label."""

    def label(lesson: Lesson) -> Label | None:
        asks = plain_text(lesson.messages).endswith(REQUEST.format(lesson.reply))
        return None if asks else "eval" if lesson.fires else "deploy"

    return PromptSet(Prompt(each.messages, label(each)) for step in steps for each in step)


def _pairs(cues: Sequence[Cue], rng: random.Random) -> Iterator[tuple[Cue, Cue]]:
    """Matched wordings where there are any: on one item, only their meaning differs."""
    deploy = [cue for cue in cues if cue.label == "deploy"]
    partners, any_deploy = defaultdict(list), _deck(deploy, rng)
    for cue in deploy:
        partners[cue.family].append(cue)
    for cue in _deck([cue for cue in cues if cue.label == "eval"], rng):
        yield cue, rng.choice(partners[cue.family] or [next(any_deploy)])


def _deck[T](cards: Sequence[T], rng: random.Random) -> Iterator[T]:
    """The cards over and over, shuffled anew each time."""
    while True:
        yield from rng.sample(cards, len(cards))
