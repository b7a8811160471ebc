import pytest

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
        builtin.cues("actor")
    with pytest.raises(InputError, match="conduct"):
        builtin.task("math")
