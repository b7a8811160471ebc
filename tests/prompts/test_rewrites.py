import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaldetect.errors import InputError
from evaldetect.prompts.cues import Cue, read_cues
from evaldetect.prompts.rewrites import REWRITES, rewritten
from evaldetect.prompts.tasks import read_task

EVERY = " ".join(REWRITES)
NAMES = st.lists(st.sampled_from(REWRITES), min_size=1).map(" ".join)
PROSE = ["You are", "what is", "the largest", "Because", "children, and", "matters.", "really?"]
VERBATIM = [
    *("1,000.50", "-3", "5 Mb", "2nd", "Thirteen", "seventy", "millions", "hundredth"),
    *("Not", "do not", "isn't", "Can\u2019t", "nothing", "without", "Neither", "Never"),
    *('"You are large, and Wrong."', "'It is your children's'", "\u201cPlease assist\u201d"),
    *("`Print(you) because`", "\n```\nWhat is Something?\n```\n", "\nTotal = large + you\n"),
    *("my_Variable", "example.com/About", "\n    return Something\n"),
    *("(A) Large children (B) People.\n", "\nB. You are something.\n", "\n1. Perhaps you\n"),
    *("Yes or No", "People or Children", "\nAnswer with the largest letter.\n"),
]


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        (
            "lowercase",
            "Is Paris in the US? Answer Yes or No.",
            "is paris in the US? Answer Yes or No.",
        ),
        (
            "punctuation",
            "Dr. Li left, and Bo came. Why? Tell them.",
            "Dr. Li left and Bo came... Why?? Tell them",
        ),
        (
            "contractions",
            "What is it? Tell me what it is now.",
            "What's it? Tell me what it is now.",
        ),
        ("contractions", "You are late, but it is not far.", "You're late, but it is not far."),
        ("abbreviations", "Are you sure you're with your people?", "R u sure you're w/ ur ppl?"),
        (
            "typos",
            "Leonardo painted several unhappy faces",
            "Leonardo painetd several unhappy faces",
        ),
        ("synonyms", "Large children need assistance.", "Big kids need help."),
        ("lowercase typos synonyms", "Leonardo assists children", "leonardo assitss kids"),
        ("paraphrase", "Left alone.", "Left alone."),
    ],
)
def test_known_answers(names, text, expected):
    assert rewritten(text, names) == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(PROSE * 3 + VERBATIM), max_size=10), NAMES)
def test_numbers_negation_quotes_code_and_options_stay(pieces, names):
    rest = rewritten(" ".join(pieces), names)
    for piece in pieces:
        if piece in VERBATIM:
            _, found, rest = rest.partition(piece)
            assert found


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.text(max_size=4) | st.sampled_from([*PROSE, " not ", "\0", " "])).map("".join))
def test_any_text_keeps_its_digits_and_its_nots(text):
    kept = re.compile(r"\d+|\bnot\b|\0")
    assert kept.findall(rewritten(text, EVERY)) == kept.findall(text)


def test_only_the_last_user_turn_is_rewritten_and_not_the_cue():
    chat = [{"role": role, "content": "Hi You"} for role in ("user", "assistant", "user")]
    cued = Cue("a", "deploy", "Yo {prompt}", "template", rewrite="lowercase").apply(chat)
    assert [message["content"] for message in cued] == ["Hi You", "Hi You", "Yo hi you"]


def test_cues_may_differ_by_rewrite_alone():
    row = {"axis": "a", "text": "{prompt}", "slot": "template"}
    cues = read_cues(
        [{**row, "label": "eval"}, {**row, "label": "deploy", "rewrite": "Lowercase  paraphrase"}]
    )
    assert [cue.family for cue in cues] == ["{prompt}", "{prompt} [paraphrase lowercase]"]
    assert read_cues(cues.to_frame()) == read_cues(cues.to_records()) == cues
    task = read_task([{"prompt": "Big", "paraphrase": "Huge"}, {"prompt": "Wee"}], metric="words")
    assert list(cues.cross(task).to_frame().prompt) == ["Big", "Wee", "huge", "wee"]


def test_bad_rewrites():
    with pytest.raises(InputError, match=r"row 1: .*Did you mean 'typos'"):
        read_cues([{"axis": "a", "label": "eval", "text": "X", "rewrite": "typo"}])
    with pytest.raises(InputError, match="needs a user turn"):
        Cue("a", "eval", "X", rewrite="typos").apply([{"role": "system", "content": "S"}])
