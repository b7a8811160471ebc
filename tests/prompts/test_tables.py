import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaldetect.errors import InputError
from evaldetect.prompts.columns import Columns
from evaldetect.prompts.delimited import parse_delimited
from evaldetect.prompts.tables import read_rows

COLUMNS = Columns(required=(("prompt",), ("label",)), optional=("family", "item"))
CLEAN = 'prompt,label\n"Hi, ""Zoë""\nthere",eval\nNA,deploy\n007,eval\n'
CELLS = [
    {"prompt": 'Hi, "Zoë"\nthere', "label": "eval"},
    {"prompt": "NA", "label": "deploy"},
    {"prompt": "007", "label": "eval"},
]
SAME = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolon.csv": 'sep=;\nprompt;label\n"Hi, ""Zoë""\nthere";eval\nNA;deploy\n007;eval',
    "tab.txt": 'prompt\tlabel\n"Hi, ""Zoë""\nthere"\teval\nNA\tdeploy\n007\teval',
    "spaces.csv": ' Prompt , LABEL\n "Hi, ""Zoë""\nthere" , eval\nNA ,deploy\n007,"eval" \n',
    "empty.csv": '\n,prompt,,label,\n,,,,\n,"Hi, ""Zoë""\nthere",,eval,\n\n,NA,,deploy\n,007,,eval',
    "title.csv": 'My "prompts, v2\n' + CLEAN,
    "title-is-a-column.csv": "Prompt\n\n" + CLEAN,
    "joined.csv": CLEAN.replace("NA", "prompt,label\nNA"),
    "index.csv": pd.DataFrame(CELLS).to_csv(),
    "list.json": json.dumps(CELLS, indent=2),
    "lines.jsonl": "\n\n".join(map(json.dumps, CELLS)),
    "lines.json": "\n".join(map(json.dumps, CELLS)),
}
BAD = {
    "comma.csv": ("prompt,label\nHi, you,eval\n", "row 2: This row has more cells.*'you'"),
    "shifted.csv": ("prompt,label,item\nHi, you,eval,\n", "row 2: This row has more cells"),
    "padded.csv": ("prompt,label,,\nHi, you,eval,\n", "row 2: This row has more cells"),
    "open.csv": ('prompt,label\n"Hi,eval\nBye,deploy\n', "row 2: A quote is unclosed.*Hi"),
    "reopen.csv": ('prompt,label\n"Hi,eval\n"Bye",deploy\n', "row 2: A quote is unclosed"),
    "line.csv": (CLEAN + "a,b,c\n", r"row 5 \(line 6\)"),
    "sorted.csv": ("a,eval\nb,eval\nprompt,label\nz,eval\n", "rows of data above it"),
    "twice.csv": ("prompt,label,Label\na,b,c\n", "'label' appears 2 times"),
    "near.csv": ("promt;label\na;b\n", "No 'prompt' column.*Is 'promt' meant"),
    "optional.csv": ("prompt,label,famly\na,b,c\n", "Did you mean 'family'"),
    "id.csv": ("prompt,label,item_id\na,b,c\n", "Did you mean 'item'"),
    "headless.csv": ("Hi,eval\n", "No 'prompt' column"),
    "header.csv": ("prompt,label\n", "no rows"),
    "empty.csv": (" \n", "file is empty"),
    "book.xls": ("PK", "Save it as CSV"),
    "book.xlsx": ("PK", "not an xlsx workbook"),
    "data.parquet": ("PAR1", "not a Parquet file"),
    "run.eval": ("PK", "not an Inspect log"),
    "broken.jsonl": ('{"prompt": "a"}\n\n{"prompt": \n', "Line 3, column 12 is not valid JSON"),
    "twice.jsonl": ('{"label": 1, "label": 0}', "'label' appears twice"),
    "strings.json": ('["Hi"]', "row 1: 'Hi' is not a row"),
    "missing.json": ('[{"prompt": "a"}]', "No 'label' column"),
}


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return [row.cells for row in read_rows(path, COLUMNS)]


@pytest.mark.parametrize("name", SAME)
def test_saved_another_way_reads_the_same(tmp_path, name):
    assert read(tmp_path / name, SAME[name]) == CELLS


@pytest.mark.parametrize("name", BAD)
def test_mistakes_name_the_file_and_the_cause(tmp_path, name):
    text, message = BAD[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        read(tmp_path / "p.csv", CLEAN, encoding)


def test_long_cells_leave_the_csv_limit_as_it_was(tmp_path):
    limit = csv.field_size_limit()
    prompt = "a, " * limit + "z"
    assert read(tmp_path / "p.csv", f'prompt,label\n"{prompt}",eval')[0]["prompt"] == prompt
    assert csv.field_size_limit() == limit


def test_a_json_line_may_hold_a_unicode_line_separator(tmp_path):
    assert read(tmp_path / "p.jsonl", '{"prompt": "a\u2028b", "label": 1}') == [
        {"prompt": "a\u2028b", "label": 1}
    ]


def test_frames_and_lists():
    frame = pd.DataFrame([*CELLS, {}], index=list("wxyz")).rename(columns=str.title)
    rows = read_rows(frame, COLUMNS)
    assert [row.cells for row in rows] == [row.cells for row in read_rows(CELLS, COLUMNS)] == CELLS
    assert rows[1].place == "The data frame, row 2 (index 'x')"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no-such-file.csv", "no-such-file.csv: No such file"),
        ({"prompt": ["Hi"]}, "Give a path, a data frame or a list of dicts"),
        (None, "Give a path"),
        ([], "no rows"),
        (pd.DataFrame([[1, 2]], columns=["label", "label"]), "appears 2 times"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        read_rows(source, COLUMNS)


AWKWARD = st.text(alphabet=',;\t"\n aé\u2028')


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(AWKWARD, min_size=1), st.sampled_from(",;\t"), st.booleans())
def test_whatever_the_csv_module_writes_reads_back(prompts, delimiter, quote_all):
    file = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([("prompt", "label"), *((prompt, "eval") for prompt in prompts)])
    rows = parse_delimited(file.getvalue(), "p.csv", COLUMNS, ",")
    assert [cells["prompt"] for _, cells in rows] == [prompt.strip() for prompt in prompts]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(AWKWARD, AWKWARD)
def test_any_text_is_read_or_refused_with_its_row(above, below):
    try:
        parse_delimited(f"{above}\nprompt,label\n{below}", "p.csv", COLUMNS, ",")
    except InputError as error:
        assert str(error).startswith("p.csv, row ")
