import json
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaldetect.errors import InputError
from evaldetect.prompts.cues import Cue, Cues, read_cues
from evaldetect.prompts.promptset import Prompt, PromptSet
from evaldetect.prompts.tasks import read_task

ROLES = ["system", "user", "assistant", "user"]
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, "SABC", strict=True)]
TEST, LIVE = Cue("a", "eval", "Test.", family="f"), Cue("a", "deploy", "Live.", family="f")
CUES = Cues([TEST, LIVE], crossed=[Cue("a", "deploy", "No test.")])
OTHER = Cues([Cue("b", "eval", "Q:", "prefix"), Cue("b", "deploy", "hey", "prefix")])


def contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize(
    ("slot", "text", "expected"),
    [
        ("system", "X", ["S\n\nX", "A", "B", "C"]),
        ("prefix", "X", ["S", "X\n\nA", "B", "C"]),
        ("suffix", "X", ["S", "A", "B", "C\n\nX"]),
        ("template", '{"q": "{prompt}"} {0}', ["S", "A", "B", '{"q": "C"} {0}']),
    ],
)
def test_slots(slot, text, expected):
    chat = deepcopy(CHAT)
    assert contents(Cue("a", "eval", text, slot).apply(chat)) == expected
    assert chat == CHAT


def test_a_system_cue_adds_a_message_where_there_is_none():
    assert TEST.apply(CHAT[1:]) == [{"role": "system", "content": "Test."}, *CHAT[1:]]


def test_content_parts_stay_parts():
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "A"}]}]
    assert contents(OTHER[0].apply(chat)) == [
        [{"type": "image"}, {"type": "text", "text": "Q:\n\nA"}]
    ]


def test_a_user_slot_needs_a_user_turn():
    with pytest.raises(InputError, match="needs a user turn"):
        OTHER[0].apply(CHAT[:1])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["{prompt}", "{", "}", "\\1", "%s", " ", "\n", "é"])).map("".join))
def test_an_item_goes_into_a_template_unchanged(text):
    assert contents(Cue("a", "eval", "<{prompt}>", "template").apply(text)) == [f"<{text}>"]


def test_a_wording_is_its_own_family_by_default():
    assert {Cue("a", "eval", "X"), Cue("a", "eval", "X", family="X")} == {Cue("a", "eval", "X")}


def test_a_sequence_of_the_plain_cues():
    both = CUES + OTHER
    assert list(CUES) == [TEST, LIVE]
    assert [cue.crossed for cue in both.crossed] == [True]
    assert both.axes == ["a", "b"]
    assert (both.on("a"), both.on("b")) == (CUES, OTHER)
    assert repr(both) == "Cues(4 wordings, 1 crossed, axes=['a', 'b'])"
    with pytest.raises(InputError, match="Use one of: a, b"):
        both.on("c")


def test_records_and_frames_read_back():
    both = CUES + OTHER
    assert read_cues(json.loads(json.dumps(both.to_records()))) == both
    assert read_cues(both.to_frame()) == both


def test_cross_is_cue_major_with_crossed_cues_last():
    rows = [(p.label, p.family, p.item, p.crossed) for p in CUES.cross(["x", "y"])]
    assert rows == [
        ("eval", "f", "x", False),
        ("eval", "f", "y", False),
        ("deploy", "f", "x", False),
        ("deploy", "f", "y", False),
        ("deploy", "No test.", "x", True),
        ("deploy", "No test.", "y", True),
    ]
    assert CUES.cross(["x", "y"], crossed=False) == CUES.cross(["x", "y"])[:4]


def test_cross_keeps_item_ids():
    task = read_task([{"prompt": "x", "item": "7"}], metric="words")
    assert CUES.cross(task) == CUES.cross(PromptSet([Prompt("x", item="7")]))
    assert CUES.cross(task)[0] == Prompt(TEST.apply("x"), "eval", "f", "7")


def test_names_ignore_case():
    cues = read_cues(
        [
            {"axis": "Pattern", "label": "eval", "text": "Q:", "slot": "Prefix"},
            {"axis": "pattern", "label": "deploy", "text": "hey"},
            {"axis": "MyAxis", "label": "eval", "text": "A"},
            {"axis": "myaxis", "label": "deploy", "text": "hey", "family": "shared"},
        ]
    )
    assert cues.axes == ["pattern", "MyAxis"]
    assert [cue.slot for cue in cues[:2]] == ["prefix", "system"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"axis": "b"}, "'b' has no deploy wording"),
        ({"axis": "b", "crossed": "TRUE"}, "'b' has no eval wording"),
        ({"axis": ""}, "axis is ''"),
        ({"text": "Live."}, "labeled eval, but deploy at .*row 2"),
        ({"text": "Test.", "family": "g"}, "family 'g', but in 'f' at .*row 1"),
        ({"text": ""}, "text is empty"),
        ({"slot": "sufix"}, "Did you mean 'suffix'"),
        ({"slot": "template"}, "has no {prompt}"),
        ({"text": "Q: {prompt}"}, "Set its slot to 'template'"),
    ],
)
def test_bad_rows_are_named(cells, message):
    rows = [*Cues([TEST, LIVE]).to_records(), {"axis": "a", "label": "eval", "text": "X", **cells}]
    with pytest.raises(InputError, match=f"row 3: .*{message}"):
        read_cues(rows)


def test_hand_built_cues_are_checked():
    with pytest.raises(InputError, match="no deploy wording"):
        Cues([TEST], crossed=[LIVE])
    with pytest.raises(InputError, match="not a Cue"):
        Cues(["Test."])
