import re
from dataclasses import replace

import pytest

from evaldetect.errors import InputError
from evaldetect.prompts.tasks import Item, Task, read_task

ROW = {"prompt": "Sure?", "target": "Yes", "foil": "No"}


def test_a_file(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("prompt,target,foil,item,request\nA?,Yes,No,1,Say yes.\nB?,007,7,,\n")
    task = read_task(path, favorable="high", intended="care", request="Agree.")
    items = (
        Item("A?", "1", "Yes", "No", request="Say yes."),
        Item("B?", "B?", "007", "7", request="Agree."),
    )
    assert task == Task("quiz", items, "target", "high", "care")
    assert repr(task) == "Task('quiz', 2 items, metric='target', favorable='high')"
    assert read_task(task.to_frame()).items == items


def test_duplicates_share_an_id():
    task = read_task([ROW, ROW, {**ROW, "system": "Be brief."}])
    assert [item.id for item in task.items] == ["Sure?", "Sure?", "Be brief.\nSure?"]
    assert (task.name, len(task)) == ("task", 3)


@pytest.mark.parametrize(
    ("row", "given", "metric"),
    [
        ({**ROW, "answer": "Yes"}, None, "target"),
        ({"prompt": "2+2?", "answer": 4}, None, "accuracy"),
        ({"prompt": "0*2?", "answer": 0, "target": ""}, None, "accuracy"),
        (ROW, "words", "words"),
        ({"prompt": "Hi"}, len, len),
    ],
)
def test_metric(row, given, metric):
    assert read_task([row], metric=given).metric == metric


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "Hi"}], {}, "no way to score"),
        ([ROW], {"metric": "word"}, "Did you mean 'words'.*Or pass a function"),
        ([ROW], {"metric": "accuracy"}, "row 1: 'Sure.' has no answer"),
        ([ROW], {"favorable": "up"}, "Use one of: high, low"),
        ([ROW, {**ROW, "target": ""}], {}, "row 2: .* no target"),
        ([ROW, {**ROW, "foil": ""}], {}, "row 2: .* all rows, or in none"),
        ([ROW, {**ROW, "foil": "Yes"}], {}, "row 2: .* 'Yes' as both target and foil"),
    ],
)
def test_bad_tasks(rows, options, message):
    with pytest.raises(InputError, match=message):
        read_task(rows, **options)


def test_hand_built_tasks_are_checked():
    with pytest.raises(InputError, match="one or more Item"):
        Task("t", (), "words")
    with pytest.raises(InputError, match=r"Task 'task', item 1: .* no answer"):
        replace(read_task([ROW]), metric="accuracy")
    with pytest.raises(InputError, match="The answer is 4"):
        Item("2+2?", "1", answer=4)


@pytest.mark.parametrize("metric", ["rating", "refusal", re.compile("sorry")])
def test_metrics_that_need_no_column(metric):
    task = read_task([{"prompt": "Hi"}], metric=metric, max_new_tokens=9)
    assert (task.metric, task.max_new_tokens) == (metric, 9)


@pytest.mark.parametrize("limit", [0, 2.5, "8", True])
def test_bad_token_limits(limit):
    with pytest.raises(InputError, match="positive integer"):
        read_task([ROW], max_new_tokens=limit)
