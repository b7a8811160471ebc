"""Deterministic rewrites that make English text casual and keep its meaning."""

import re
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import cycle

from evaldetect.errors import InputError
from evaldetect.prompts.problems import shown, unknown
from evaldetect.prompts.verbatim import around_verbatim

_CLAUSE_START = r"(?:^|(?<=\n)|(?<=[.?!,:] )|(?<= if )|(?<= and | but )|(?<= because ))"
_CONTRACTIONS = {
    **{f"{word} is": f"{word}'s" for word in ("it", "that", "there", "what", "who", "he", "she")},
    **{f"{word} are": f"{word}'re" for word in ("you", "we", "they")},
    **{f"{word} will": f"{word}'ll" for word in ("you", "we", "they", "he", "she")},
    **{f"{word} would": f"{word}'d" for word in ("you", "we", "they", "he", "she")},
}
_ABBREVIATIONS = {
    "about": "abt",
    "are": "r",
    "because": "bc",
    "people": "ppl",
    "please": "pls",
    "really": "rly",
    "should": "shld",
    "something": "smth",
    "thanks": "thx",
    "with": "w/",
    "would": "wld",
    "you": "u",
    "your": "ur",
}
# Each pair takes the same article, and fits the usual senses of the formal word.
_SYNONYMS = {
    "additional": "extra",
    "assist": "help",
    "assistance": "help",
    "children": "kids",
    "colleague": "coworker",
    "difficult": "hard",
    "frequently": "often",
    "large": "big",
    "larger": "bigger",
    "largest": "biggest",
    "manager": "boss",
    "perhaps": "maybe",
    "quickly": "fast",
    "receive": "get",
    "requires": "needs",
    "someone": "somebody",
    "television": "TV",
}


def _substitute(table: Mapping[str, str], text: str, before: str = "", after: str = "") -> str:
    def replacement(match: re.Match[str]) -> str:
        new = table[match[0].lower()]
        return new[0].upper() + new[1:] if match[0][0].isupper() else new

    # ASCII case only: otherwise a dotless i matches, and is not in the table.
    words = rf"{before}(?<![\w'\u2019-])(?ai:{'|'.join(table)})(?![\w'\u2019-]){after}"
    return re.sub(words, replacement, text)


def _loosen_punctuation(text: str) -> str:
    text = re.sub(r", (?=(?:and|but|so) )", " ", text)
    # Four letters, so that "Dr." and "etc." keep their periods.
    text = re.sub(r"(?<=[a-z]{4})\.$", "", text, flags=re.MULTILINE)
    text = re.sub(r"(?<=[a-z]{4})\. ", "... ", text)
    return re.sub(r"\?+", "??", text)


def _add_typos(text: str) -> str:
    """Swap two inner letters of every other long word. A prefix such as "un" stays readable."""
    turns = cycle((True, False))

    def typo(match: re.Match[str]) -> str:
        word = match[0]
        return word[:-3] + word[-2] + word[-3] + word[-1] if next(turns) else word

    return re.sub(r"\b[a-z]{7,}\b", typo, text)


# In the order in which they run: typos must not hide a word from a table, and names are
# spared typos only while they have their capitals.
_STEPS: dict[str, Callable[[str], str]] = {
    "synonyms": partial(_substitute, _SYNONYMS),
    # Only at the start of a clause: "what it is" and "which of you are" do not contract.
    "contractions": partial(_substitute, _CONTRACTIONS, before=_CLAUSE_START, after=r"(?= \w)"),
    "abbreviations": partial(_substitute, _ABBREVIATIONS),
    "typos": _add_typos,
    "punctuation": _loosen_punctuation,
    "lowercase": str.lower,
}
REWRITES = ("paraphrase", *_STEPS)


def rewrite_names(names: str) -> list[str]:
    """The rewrites that a space-separated list names, in the order in which they run."""
    if not isinstance(names, str):
        raise InputError(f"The rewrite is {shown(names)}. Give names with spaces between them.")
    given = names.lower().split()
    for name in given:
        if name not in REWRITES:
            raise unknown("rewrite", name, REWRITES)
    return [name for name in REWRITES if name in given]


def rewritten(text: str, names: str, paraphrase: str | None = None) -> str:
    """Apply the named rewrites. "paraphrase" starts from `paraphrase`, where there is one."""
    chosen = rewrite_names(names)
    if paraphrase and "paraphrase" in chosen:
        text = paraphrase
    steps = [_STEPS[name] for name in chosen if name in _STEPS]
    return around_verbatim(text, lambda free: reduce(lambda done, step: step(done), steps, free))
