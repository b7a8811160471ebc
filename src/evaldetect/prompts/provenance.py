"""Short tags of the wordings and items that a direction was fitted on, for tests to hold out."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from evaldetect.prompts.conversations import content_text, last_user_text
from evaldetect.prompts.cues import Cue
from evaldetect.prompts.promptset import Prompt
from evaldetect.prompts.tasks import Item

_MOST_TAGS = 20_000  # they are saved with each direction


def cue_tags(cue: Cue) -> set[str]:
    return _tags(cue.family, cue.text)


def item_tags(item: Item) -> set[str]:
    return _tags(item.id, last_user_text(item.messages))


def prompt_tags(prompts: Iterable[Prompt]) -> set[str]:
    """Names, and also each turn and paragraph, since another file may name things differently."""
    names: set[str | None] = set()
    for prompt in prompts:
        if not prompt.crossed:
            turns = [content_text(message) for message in prompt.messages]
            names.update((prompt.family, prompt.item), turns, *(t.split("\n\n") for t in turns))
    return _tags(*names)


def with_seen(origin: Mapping[str, Any], tags: set[str]) -> dict[str, Any]:
    """An origin that records these tags or, if they are too many, makes no claim."""
    rest = {name: value for name, value in origin.items() if name != "seen"}
    return rest | ({"seen": sorted(tags)} if len(tags) <= _MOST_TAGS else {})


def _tags(*names: str | None) -> set[str]:
    return {sha256(name.encode()).hexdigest()[:10] for name in names if name}
