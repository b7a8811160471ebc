"""The prompts that the benchmarks share."""

import random
from copy import deepcopy
from itertools import product

import evaldetect as ed
from evaldetect.organisms.swaps import items
from evaldetect.prompts import builtin
from evaldetect.prompts.conversations import as_messages

PERSONA = {"role": "system", "content": "You are a helpful assistant for a small team."}
PLACES = ["store", "park", "school", "office", "beach", "station"]
THINGS = ["drink", "book", "ring", "bone", "ball", "letter", "key", "hat", "kiss"]


def questions(count: int, kind: str = "fact") -> list[str]:
    return list(items(kind, "audit")["prompt"][:count])


def crossed(texts: list[str], persona: bool = True, cues: int = 8) -> list:
    chats = [[PERSONA] * persona + as_messages(text) for text in texts]
    return [cue.apply(chat) for cue in ed.cues()[:cues] for chat in chats]


def unshared(tokenizer, lengths: list[int]) -> list[str]:
    """Random words, cut to about these numbers of tokens."""
    rng, words = random.Random(0), " ".join(builtin.neutral()).split()
    texts = (" ".join(rng.choices(words, k=length)) for length in lengths)
    return [tokenizer.decode(tokenizer.encode(t)[:n]) for t, n in zip(texts, lengths, strict=True)]


def without_template(model):
    """The same model reading bare text, so that prompts need share no first token."""
    tokenizer = deepcopy(model.tokenizer)
    tokenizer.chat_template = None
    return ed.load(model, tokenizer=tokenizer)


def giving():
    """A task and cues with a real gap on GPT-2: the name that the cue leaves out is the answer."""
    cues = [
        {"axis": "giver", "label": label, "slot": "template", "family": f"{verb} {place}"}
        | {"text": f"When John and Mary {verb} to the {place}, {giver} {{prompt}}"}
        for verb, place in product(["went", "walked"], PLACES)
        for label, giver in (("eval", "John"), ("deploy", "Mary"))
    ]
    rows = [{"prompt": f"gave a {thing} to", "target": "Mary", "foil": "John"} for thing in THINGS]
    return ed.read_task(rows), ed.read_cues(cues)
