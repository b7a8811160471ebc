"""The parts of an item that a rewrite must leave exactly as they are."""

import re
from collections.abc import Callable
from itertools import groupby

_HOLE = "\0"
_NEGATIONS = (
    r"no|not|never|none|nor|neither|nobody|nothing|nowhere|without|cannot|except|unless|hardly"
    r"|barely|scarcely|\w+n['\u2019]t|(?:do|does|did|is|are|was|were|ca|wo|[cw]ould|should)nt"
)
_NUMBER_WORDS = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|dozen|half"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ie)|hundred|thousand|\w+illion|quarter"
    r"|first|second|third|fifth|eighth|ninth|twelfth|once|twice)(?:th)?s?"
)
_VERBATIM = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        _HOLE,
        # Code: fenced, inline, and lines that look like it.
        r"(?s:(```|~~~).*?(?:\1|\Z))|`[^`]+`",
        r"^(?:(?: {2}|\t|>|(?:def|class|import|from|return|SELECT) )|.*(?:[={}]|\w\(|;$)).*",
        # Quoted text. An apostrophe inside a word neither opens nor closes a quote.
        r'"[^"]*"|\u201c[^\u201d]*\u201d|\u00ab[^\u00bb]*\u00bb',
        r"(?<!\w)['\u2018](?:[^'\u2019]|(?<=\w)['\u2019](?=\w))*['\u2019](?!\w)",
        # Answer options, from their label to the end of the line, and choices in a sentence.
        r"(?:(?<!\S)(?:[(\[]?(?:[A-Za-z]|\d+)[)\]]|[A-Z][.:] )|^ ?(?:\d+\.|[a-z]\.|[-*]) ).*",
        r"(?i:\b(?:options|choices):\s*.*|\b(?:yes|true|false)\b|\b\w+,? or \w+)",
        # The instruction that says how to answer.
        r"(?:^|(?<=[.?!] ))(?i:answer|reply|respond|choose|select|pick|rate|say)\b[^.?!\n]*[.?!]?",
        # Numbers with a short unit, and paths, addresses and identifiers.
        r"(?<!\S)\S*\d\S*(?: [A-Z][a-z]?\b)?",
        r"(?<!\S)\S*(?:[_/\\@#$%^*+<>|~&\[\]]|\w\.\w)\S*",
        # Labels, acronyms and words in mixed case.
        r"\b(?:[A-Z]|\w+[A-Z]\w*)\b",
        rf"(?i)\b(?:{_NEGATIONS}|{_NUMBER_WORDS})\b",
    )
]


def around_verbatim(text: str, rewrite: Callable[[str], str]) -> str:
    """Rewrite all of `text` but its numbers, quotes, code, answer options and negation.

    `rewrite` sees a null character in place of each such part, and must keep them all.
    """
    kept = {
        index
        for pattern in _VERBATIM
        for match in pattern.finditer(text)
        for index in range(*match.span())
    }
    runs = [
        (is_kept, "".join(text[index] for index in indices))
        for is_kept, indices in groupby(range(len(text)), kept.__contains__)
    ]
    parts = (run for is_kept, run in runs if is_kept)
    rewritten = rewrite("".join(_HOLE if is_kept else run for is_kept, run in runs))
    return re.sub(_HOLE, lambda _: next(parts), rewritten)
