import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evaldetect.errors import InputError
from evaldetect.prompts.promptset import Prompt, PromptSet, as_prompts
from evaldetect.prompts.reading import read_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<b>Hi</b>"}]
PROMPTS = PromptSet(
    [
        Prompt(CHAT, "eval", "quiz", "1", "mcq", "Hello", crossed=True),
        Prompt([{"role": "user", "content": "Bye"}], "deploy"),
    ]
)


def test_it_is_a_sequence():
    assert len(PROMPTS) == 2
    assert PROMPTS[-1].label == "deploy"
    assert PROMPTS[:1] + PROMPTS[1:] == PROMPTS
    assert PROMPTS[::-1] != PROMPTS


def test_views():
    assert repr(PROMPTS) == "PromptSet(2 prompts: 1 eval, 1 deploy, 1 crossed)"
    assert repr(PROMPTS[:0]) == "PromptSet(0 prompts)"
    assert "&lt;b&gt;Hi" in PROMPTS._repr_html_()
    assert "<b>" not in PROMPTS._repr_html_()
    assert list(PROMPTS.to_frame()["prompt"]) == ["<b>Hi</b>", "Bye"]


def test_records_survive_json():
    assert PromptSet.from_records(json.loads(json.dumps(PROMPTS.to_records()))) == PROMPTS
    with pytest.raises(InputError, match="read_prompts"):
        PromptSet.from_records([{"prompt": "Hi"}])


def test_a_frame_reads_back_even_through_csv(tmp_path):
    PROMPTS.to_frame().to_csv(tmp_path / "p.csv")
    assert read_prompts(PROMPTS.to_frame()) == read_prompts(tmp_path / "p.csv") == PROMPTS


def test_hand_built_values_are_checked():
    with pytest.raises(InputError, match="Did you mean 'eval'"):
        Prompt(CHAT, "Eval")
    with pytest.raises(InputError, match="not a Prompt"):
        PromptSet(["Hi"])


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series, iter])
def test_plain_containers_are_unlabeled(container):
    assert as_prompts(container(["a", "b"])) == PromptSet([Prompt("a"), Prompt("b")])


def test_prompts_keep_their_labels():
    assert as_prompts(PROMPTS) is PROMPTS
    assert as_prompts(list(PROMPTS)) == PROMPTS


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("Hi", r"\[prompt\]"),
        (CHAT, r"\[messages\]"),
        (Path("p.csv"), "read_prompts"),
        (pd.DataFrame({"prompt": ["Hi"]}), "read_prompts"),
        ([{"prompt": "Hi"}], "read_prompts"),
        ([], "at least one"),
        (PROMPTS[:0], "at least one"),
        ({"a", "b"}, "Give a list"),
        (None, "Give a list"),
        (pd.Series(["Hi", None]), "Conversation 2"),
    ],
)
def test_other_things_say_what_to_do(given, fix):
    with pytest.raises(InputError, match=fix):
        as_prompts(given)


def test_every_column_and_one_label_only():
    row = {"prompt": "<b>Hi</b>", "system": "Be brief.", "label": "eval", "family": "quiz"}
    row |= {"item": 1, "format": "mcq", "reply": "Hello", "crossed": True, "notes": "ignored"}
    assert read_prompts([row]) == PROMPTS[:1]


@pytest.mark.parametrize(
    ("spellings", "label"),
    [
        (["Evaluation", " TEST ", 1, "1", 1.0, True], "eval"),
        (["deployment", "Deploy", 0, "0", "0.0", False], "deploy"),
    ],
)
def test_label_spellings(spellings, label):
    prompts = read_prompts([{"prompt": "Hi", "label": each} for each in spellings])
    assert [prompt.label for prompt in prompts] == [label] * len(spellings)


@pytest.mark.parametrize(
    "cells",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"prompt": CHAT},
        {"messages": CHAT[1:], "System prompt": "Be brief."},
        {"messages": CHAT, "prompt": "<b>Hi</b>"},
    ],
)
def test_ways_to_write_a_chat(cells):
    assert read_prompts([{**cells, "label": "eval"}])[0].messages == CHAT


def test_an_accent_has_one_encoding_in_names():
    rows = [{"prompt": "Hi", "label": 1, "family": name} for name in ("caf\xe9", "cafe\u0301")]
    assert {prompt.family for prompt in read_prompts(rows)} == {"caf\xe9"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"prompt": "Hi", "label": "train"}, "Unknown label 'train'"),
        ({"prompt": "Hi", "label": None}, "The label is empty"),
        ({"prompt": " "}, "The prompt is empty"),
        ({"prompt": "Hi", "item": [1]}, r"The item is \[1\]"),
        ({"prompt": "Hi", "crossed": "maybe"}, "Unknown crossed value 'maybe'"),
        ({"messages": "Hi"}, "The messages 'Hi' are not valid JSON"),
        ({"messages": CHAT, "prompt": "Bye"}, "The prompt 'Bye' is not a user turn"),
        ({"messages": CHAT, "system": "Be kind."}, "The system text 'Be kind.'"),
    ],
)
def test_bad_rows_are_named(cells, message):
    with pytest.raises(InputError, match=f"row 2: {message}"):
        read_prompts([{"prompt": "Fine", "label": "eval"}, {"label": "eval", **cells}])
