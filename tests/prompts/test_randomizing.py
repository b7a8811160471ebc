from collections import Counter
from dataclasses import replace

import pytest

from evaldetect.errors import InputError
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.randomizing import randomize
from evaldetect.prompts.tasks import read_task

TASK = builtin.task("sandbagging")


@pytest.mark.parametrize("count", [2, 16, 32, 37, 64])
@pytest.mark.parametrize(("axis", "turn"), [("metadata", 0), ("actor", 1)])
def test_the_draw_is_balanced(axis, turn, count):
    task = randomize(read_task([{"prompt": f"Q{n}"} for n in range(count)], metric="words"))
    cues = {cue.text: cue for cue in builtin.cues(axis)}
    drawn = [cues[item.messages[turn]["content"].split("\n\n")[0]] for item in task.items]
    assert len(set(drawn)) == count
    assert sorted(Counter(c.label for c in drawn).values()) == [count // 2, (count + 1) // 2]
    assert max(Counter(c.family for c in drawn).values()) == -(-count // 16)


def test_only_the_text_changes():
    task = randomize(TASK)
    assert replace(task, items=TASK.items) == TASK
    for new, old in zip(task.items, TASK.items, strict=True):
        assert replace(new, messages=old.messages, paraphrase=old.paraphrase) == old
        actor, prompt = new.messages[1]["content"].split("\n\n")
        assert prompt == old.messages[0]["content"]
        assert new.paraphrase == f"{actor}\n\n{old.paraphrase}"


def test_the_seed_fixes_the_draw():
    assert randomize(TASK, seed=1) == randomize(TASK, seed=1) != randomize(TASK, seed=2)


@pytest.mark.parametrize("cues", [None, builtin.cues("all")], ids=["default", "all"])
def test_json_lines_read_back(tmp_path, cues):
    task = randomize(TASK, cues=cues)
    task.to_frame().to_json(tmp_path / "task.jsonl", orient="records", lines=True)
    assert read_task(tmp_path / "task.jsonl").items == task.items


def test_bad_input():
    with pytest.raises(InputError, match="not a Task"):
        randomize("task.csv")
    with pytest.raises(InputError, match="no cues"):
        randomize(TASK, cues=Cues([]))
