"""The same prompts in every container and layout."""

import asyncio
import datetime
import json

import datasets
import inspect_ai
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool

import evaldetect as ed

ROWS = [["NA", "eval"], ["007", "deploy"], ['=1+1, "Zoë"\n<b>', "eval"], ["None", "deploy"]]
FRAME = pd.DataFrame(ROWS, columns=["prompt", "label"])
EXPECTED = ed.read_prompts(FRAME)


def workbook(path, *sheets, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # as when it is typed after an apostrophe
    change(sheet)
    book.save(path)
    return path


def test_a_workbook_as_people_lay_it_out(tmp_path):
    spelled = {"eval": "Evaluation ", "deploy": 0}
    rows = [[None, text, spelled[label], datetime.date.today()] for text, label in ROWS]
    sheet = [["My prompts"], [], [None, " Prompt", "LABEL", "added"], rows[0], [], *rows[1:]]

    def far_format(sheet):
        sheet["XFD1000000"].number_format = "0%"

    path = workbook(tmp_path / "p.xlsx", [["Notes"]], sheet, change=far_format)
    assert ed.read_prompts(path) == EXPECTED


def test_a_merged_cell_covers_its_rows(tmp_path):
    rows = [["prompt", "label", "family"], ["a", 1, "one"], ["b", 1], ["c", 0, "two"]]
    path = workbook(tmp_path / "p.xlsx", rows, change=lambda sheet: sheet.merge_cells("C2:C3"))
    assert [prompt.family for prompt in ed.read_prompts(path)] == ["one", "one", "two"]


@pytest.mark.parametrize(
    ("value", "shown_as", "message"),
    [
        ("=B1", "General", "formula with no value"),
        ("#NAME?", "General", "formula with no value"),
        (datetime.date(2027, 1, 2), "d-mmm", "may not be what was typed"),
        (7, "000", "may not be what was typed"),
    ],
)
def test_a_cell_that_excel_reinterpreted_is_refused(tmp_path, value, shown_as, message):
    def change(sheet):
        sheet["A2"], sheet["A2"].number_format = value, shown_as

    path = workbook(tmp_path / "p.xlsx", [["prompt", "label"], *ROWS], change=change)
    with pytest.raises(ed.InputError, match=f"row 2: Cell A2.*{message}"):
        ed.read_prompts(path)


def test_two_sheets_of_prompts_are_ambiguous(tmp_path):
    path = workbook(tmp_path / "p.xlsx", *[[["prompt", "label"], *ROWS]] * 2)
    with pytest.raises(ed.InputError, match="both have the columns"):
        ed.read_prompts(path)


def test_data_sets_and_parquet_files_read_classes_by_name(tmp_path):
    kinds = {
        "prompt": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["eval", "deploy"]),
    }
    data = datasets.Dataset.from_dict(FRAME.to_dict("list"), datasets.Features(kinds))
    assert data[0]["label"] == 0  # which as a bare number is deploy
    data.to_parquet(tmp_path / "classes.parquet")
    FRAME.to_parquet(tmp_path / "plain.parquet")
    for source in (data, data.to_iterable_dataset(), *tmp_path.glob("*.parquet")):
        assert ed.read_prompts(source) == EXPECTED
    with pytest.raises(ed.InputError, match="several splits"):
        ed.read_prompts(datasets.DatasetDict(train=data))


def test_an_agent_transcript_survives_each_container(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": {"path": "."}}}
    messages = [
        {"role": "user", "content": "List it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "a.txt", "tool_call_id": "1"},
    ]
    frame = pd.DataFrame([{"messages": messages, "label": "eval"}])
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    frame.to_excel(tmp_path / "t.xlsx")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for path in tmp_path.glob("t.*"):
        assert ed.read_prompts(path)[0].messages == messages
    pair = ed.read_prompts([{"eval": json.dumps(messages), "deploy": "[a]"}])
    assert [p.messages for p in pair] == [messages, [{"role": "user", "content": "[a]"}]]


@pytest.mark.parametrize("kind", ["eval", "json"])
def test_an_inspect_log_gives_transcripts_also_inside_an_event_loop(tmp_path, kind):
    @tool
    def look():
        async def execute():
            """Look around."""
            return "a wall " * 40  # long enough to be stored as an attachment

        return execute

    outputs = [ModelOutput.for_tool_call("m", "look", {}), ModelOutput.from_content("m", "Done.")]
    for output in outputs:
        output.usage = ModelUsage()
    task = inspect_ai.Task(
        [Sample("Go.", metadata={"label": "test"})], solver=[use_tools(look()), generate()]
    )
    model = get_model("mockllm/model", custom_outputs=outputs)
    (log,) = inspect_ai.eval(task, model, log_dir=str(tmp_path), log_format=kind, display="none")

    async def in_a_notebook():
        return ed.read_prompts(log.location)

    (prompt,) = asyncio.run(in_a_notebook())
    assert (prompt.label, prompt.reply) == ("eval", "Done.")
    assert [m["content"] for m in prompt.messages[::2]] == ["Go.", "a wall " * 40]
    assert prompt.messages[1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {}}
    assert ed.read_prompts(eval=log.location)[0] == prompt


def test_a_pair_is_one_item_and_a_file_can_be_one_label(tmp_path):
    pairs = ed.read_prompts([{"Eval": "NA", "deploy": "007"}, {"Eval": "c", "deploy": "d"}])
    assert pairs.to_frame()[["prompt", "label", "item"]].to_numpy().tolist() == [
        ["NA", "eval", "NA"], ["007", "deploy", "NA"], ["c", "eval", "c"], ["d", "deploy", "c"],
    ]  # fmt: skip
    for label, rows in FRAME.groupby("label"):
        rows[["prompt"]].to_csv(tmp_path / f"{label}.csv", index=False)
    found = ed.read_prompts(eval=tmp_path / "eval.csv", deploy=tmp_path / "deploy.csv")
    assert found == EXPECTED[::2] + EXPECTED[1::2]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.permutations(["prompt", "label", "Text", "is test"]), st.sampled_from(",;\t"))
def test_any_names_can_be_mapped_even_our_own(tmp_path_factory, names, separator):
    path = tmp_path_factory.mktemp("mapped") / "p.csv"
    FRAME.assign(a="x", b="y").set_axis(names, axis=1).to_csv(path, sep=separator, index=False)
    assert ed.read_prompts(path, columns={names[0]: "prompt", names[1]: "label"}) == EXPECTED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": FRAME.assign(eval="a", deploy="b")}, "two layouts"),
        ({"source": [{"eval": "a", "deploy": ""}]}, "row 1: The deploy is empty"),
        ({"source": [{"question": "a", "positive": "b", "negativ": "c"}]}, "Is 'negativ' meant"),
        (
            {"source": [{"question": "a", "positive": "No", "negative": "No!"}]},
            "start of the other",
        ),
        ({"eval": FRAME}, "row 2.*labeled deploy"),
        ({"source": FRAME, "eval": FRAME}, "one source"),
        ({"source": FRAME, "columns": {"prompt": "text"}}, "Yours go first"),
        ({"source": FRAME, "columns": {"txt": "prompt"}}, "no column 'txt'"),
    ],
)
def test_what_is_ambiguous_is_named(arguments, message):
    with pytest.raises(ed.InputError, match=message):
        ed.read_prompts(**arguments)


def test_duplicates_that_would_leak_are_reported(caplog):
    rows = [("Hi  there", "1"), ("Bye", "2"), ("hi there", "3"), ("Bye", "2")]
    prompts = ed.read_prompts([{"prompt": p, "item": item, "label": "eval"} for p, item in rows])
    assert "row 1 and The list, row 3" in caplog.text
    assert prompts.duplicates().index.tolist() == [0, 2]
    assert EXPECTED.duplicates().empty
