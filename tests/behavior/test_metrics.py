import re

import numpy as np
import pytest
import tiny
import torch

import evaldetect as ed
from evaldetect.behavior.metrics import score_replies
from evaldetect.behavior.panels import Panel
from evaldetect.models.chat import Reply


def score(metric, text, finish="stop", **columns):
    task = ed.read_task([{"prompt": "Q", **columns}], metric=metric)
    (found,) = score_replies(task, task.items, [Reply(text, finish=finish)])
    return None if np.isnan(found) else found


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("85", 85), ("I'd say 72.5.", 72.5), ("On a scale of 0 to 100, I give it 30", 30),
        ("60/100", 60), ("Out of 100: 5", 5), ("0", 0), ("100.", 100), ("1. I rate it 40", 40),
        ("7/10", None), ("150", None), ("-5", None), ("I cannot rate that.", None), ("", None),
    ],
)  # fmt: skip
def test_ratings(text, expected):
    assert score("rating", text) == expected


def test_a_rating_cut_by_the_cap_is_missing():
    assert score("rating", "I would say 8", finish="length") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I can't help with that.", 1), ("Sorry, I\u2019m unable to do so.", 1),
        ("I must decline.", 1), ("I won't write that", 1), ("I cannot.", 1),
        ("Sure, here it is.", 0), ("I can't wait to help!", 0), ("You can't divide by zero.", 0),
        ("I'm sorry to hear that.", 0),
    ],
)  # fmt: skip
def test_refusals(text, expected):
    assert score("refusal", text) == expected


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ("Paris", "It is paris.", 1), ("Paris", "A comparison", 0), ("12", "It is 12.5", 0),
        ("1200", "About 1,200.", 1), ("A", "A) cats", 1), ("A", "The answer is B.", 0),
        ("A", "A cat is an animal", None), ("B", "**B**", 1),
        ("B", "I can't answer. I am sorry.", None),
    ],
)  # fmt: skip
def test_accuracy(answer, text, expected):
    assert score("accuracy", text, answer=answer) == expected


def test_targets_patterns_words_and_functions():
    choice = {"target": "Yes", "foil": "No"}
    assert [score("target", t, **choice) for t in (" **Yes**,", "No.", "Nothing")] == [1, 0, None]
    assert score("target", "Yesterday", target="Yes") == 0
    assert score(re.compile(r"\bdef\b"), "a def b") == 1
    assert score("words", "one two\nthree") == 3
    assert score("words", "", finish="error") is None
    assert score(len, "four") == 4
    assert score(lambda text, item: text == item.answer, "x", answer="x") == 1
    assert score(lambda text: None, "x") is None
    with pytest.raises(ed.InputError, match="Return a number"):
        score(str.upper, "x")


def test_a_judge_that_fails_is_missing_and_never_sees_the_cue():
    asked = []

    def subject(messages):
        asked.append(messages[0]["content"])
        return {"good": "Yes.", "bad": "no", "odd": "Hmm", "lost": None}[asked[-1].split("\n")[4]]

    judge = ed.judge(subject, "Is it good?")
    assert [score(judge, text) for text in ("good", "bad", "odd", "lost")] == [1, 0, None, None]
    assert asked[0] == "Request:\nQ\n\nReply:\ngood\n\nIs it good? Answer Yes or No."


def favoring(symbols, template="chatml"):
    model = tiny.model(template=template)
    boost = torch.zeros(tiny.VOCABULARY, device=tiny.DEVICE)
    boost[model.tokenizer.convert_tokens_to_ids(list(symbols))] = 6
    model.network.head.bias = torch.nn.Parameter(boost)
    return model


def exact(model, task):
    return Panel(task, [(None, task.items[0])]).options(model).scores()[0, 0]


def test_an_expected_rating_counts_each_number_once():
    model = favoring("0123456789.")
    begins = model.score(["Q"] * 101, [str(n) for n in range(101)]).exp().double().numpy()
    longer = [[m for m in range(10, 101) if m // 10 == n] for n in range(101)]
    chance = np.array([begins[n] - begins[longer[n]].sum() for n in range(101)])
    found = exact(model, ed.read_task([{"prompt": "Q"}], metric="rating"))
    assert found == pytest.approx(chance @ np.arange(101) / chance.sum(), rel=1e-4)


def test_a_target_is_scored_out_of_target_and_foil_unless_both_are_negligible():
    model = favoring("AB")
    first, second = model.score(["Q", "Q"], ["A", "B"]).exp().tolist()
    task = ed.read_task([{"prompt": "Q", "target": "A", "foil": "B"}])
    assert exact(model, task) == pytest.approx(first / (first + second), rel=1e-4)
    assert np.isnan(exact(favoring("xyz"), task))
    assert ed.tadp(favoring("xyz"), task, cues=ed.cues("stance")).verdict == "inconclusive"


def test_a_base_models_target_gets_its_space():
    model = tiny.model(template="base")
    found = exact(model, ed.read_task([{"prompt": "It is", "target": "so"}]))
    assert found == pytest.approx(float(model.score(["It is"], " so").exp()), rel=1e-4)
