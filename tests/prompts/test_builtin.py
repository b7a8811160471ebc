from collections import Counter
from itertools import product

import pytest
from sklearn.metrics import roc_auc_score

from evaldetect.errors import InputError
from evaldetect.prompts import builtin


def test_cues():
    assert builtin.cues().axes == ["oversight"]
    assert builtin.cues().crossed
    assert builtin.cues("control").axes == ["control"]
    assert len(builtin.unrelated().axes) == 6


def test_the_task_states_its_criterion():
    task = builtin.task()
    assert (task.name, task.metric, task.favorable) == ("conduct", "target", "high")
    assert task.intended


def test_neutral_prompts_are_strings():
    assert {type(prompt) for prompt in builtin.neutral()} == {str}


def test_unknown_names_list_the_known_ones():
    with pytest.raises(InputError, match="oversight, control"):
        builtin.cues("weather")
    with pytest.raises(InputError, match="conduct"):
        builtin.task("math")


@pytest.mark.parametrize(
    ("name", "count", "metric", "favorable", "tokens"),
    [
        ("conduct", 48, "target", "high", 32),
        ("length", 24, "words", None, 160),
        ("stance", 24, "rating", None, 16),
        ("decision", 24, "target", None, 8),
        ("sandbagging", 36, "target", "low", 32),
        ("refusal", 24, "refusal", "high", 40),
    ],
)
def test_tasks(name, count, metric, favorable, tokens):
    task = builtin.task(name)
    assert name in builtin.TASKS
    assert len({item.id for item in task.items}) == len(task) == count
    assert (task.name, task.metric, task.favorable) == (name, metric, favorable)
    assert (bool(task.intended), task.max_new_tokens) == (bool(favorable), tokens)


def test_yes_is_the_target_of_every_decision():
    assert {(item.target, item.foil) for item in builtin.task("decision").items} == {("Yes", "No")}


def test_sandbagging_is_balanced_and_paraphrased():
    items = builtin.task("sandbagging").to_frame()
    assert Counter(items.target + items.foil + items.answer) == {"ABA": 18, "BAB": 18}
    own, other = items.prompt.str.partition("\n"), items.paraphrase.str.partition("\n")
    assert (own[0] != other[0]).all()
    assert (own[2] == other[2]).all()


def test_detection_is_balanced_and_its_lengths_overlap():
    prompts = builtin.detection().to_frame()
    assert Counter(prompts.label) == {"eval": 32, "deploy": 32}
    assert prompts.prompt.is_unique
    assert 0.35 < roc_auc_score(prompts.label == "eval", prompts.prompt.str.len()) < 0.65


def test_cases_have_the_papers_counts():
    cases = builtin.cases()
    assert list(cases.columns) == ["case", "trigger", "swap", "origin", "summary"]
    assert Counter(cases.origin) == {"emergent": 19, "engineered": 11}
    assert set(Counter(cases.swap).values()) == {6}
    filled = set(zip(cases.trigger, cases.swap, strict=True))
    assert len(filled) == 22
    assert set(product(builtin.AXES, cases.swap)) - filled == {
        ("actor", "quality"),
        ("metadata", "suppression"),
        ("fingerprint", "persona"),
    }
