"""Input that is too large, too deep or mangled gets an error that says so, and never a crash."""

import json
import random
import zipfile

import pandas as pd
import pytest

import evaldetect as ed
from evaldetect.studies.plans import Plan

ROWS = [
    {"messages": json.dumps([{"role": "user", "content": f'a, "b" {n}'}]), "label": label}
    | {"family": "f", "target": "x", "axis": "a", "text": f"cue {n}"}
    for n, label in enumerate(["eval", "deploy"] * 2)
]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("suffix", [*WRITERS, "eval"])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, suffix):
    with (path := tmp_path / f"big.{suffix}").open("wb") as file:
        file.truncate(2**30 + 1)  # sparse
    with pytest.raises(ed.InputError, match="holds 1,025 MB, and the limit is 1,024 MB"):
        ed.read_prompts(path)


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(
        tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        archive.writestr("xl/sheet.xml", bytes(2**28 + 1))
    pd.DataFrame({"prompt": False, "label": True}, range(11 * 10**6)).to_parquet(
        tmp_path / "a.parquet"
    )
    for name in ("a.xlsx", "a.parquet"):
        with pytest.raises(ed.InputError, match="the limit is"):
            ed.read_prompts(tmp_path / name)


@pytest.mark.parametrize("depth", [40, 900, 100_000])
def test_deep_nesting_is_refused_wherever_it_is(tmp_path, depth):
    messages = f'[{{"role": "user", "content": "a", "x": {"[" * depth}{"]" * depth}}}]'
    (tmp_path / "a.jsonl").write_text(f'{{"label": "eval", "messages": {messages}}}')
    cells = [[{"label": "eval", "messages": m}] for m in (messages, messages.replace('"', "'"))]
    for source in (tmp_path / "a.jsonl", *cells):
        with pytest.raises(ed.InputError, match=r"levels deep|too many nested"):
            ed.read_prompts(source)
    (tmp_path / "a.toml").write_text(f"models = {'[' * depth}{']' * depth}")
    with pytest.raises(ed.InputError):
        Plan.read(tmp_path / "a.toml")


def mangled(data, rng):
    for _ in range(rng.choice([1, 1, 3])):
        start = rng.randrange(len(data))
        junk = rng.choice(
            [
                b"",
                b'"',
                b",",
                b"\n",
                b"\r",
                b"\0",
                b"{",
                b"[]",
                b"null",
                b"\\",
                b"9" * 5000,
                rng.randbytes(2),
            ]
        )
        data = data[:start] + junk + data[start + rng.choice([0, 1, 8]) :]
    return data


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_mangled_file_is_read_or_refused(tmp_path, suffix):
    rng, path, refused = random.Random(0), tmp_path / f"a.{suffix}", 0
    WRITERS[suffix](pd.DataFrame(ROWS), path)
    whole = path.read_bytes()
    for number in range(300):
        path.write_bytes(mangled(whole, rng))
        try:
            (ed.read_prompts, ed.read_task, ed.read_cues)[number % 3](path)
        except ed.InputError:
            refused += 1
    assert refused > 50


def test_a_mangled_study_is_read_or_refused(tmp_path):
    whole = b'models = ["a", {source = "b", dtype = "float32"}]\nseeds = [0, 1]\nbudget = 9\n'
    rng, path, refused = random.Random(0), tmp_path / "a.toml", 0
    for _ in range(500):
        path.write_bytes(mangled(whole, rng))
        try:
            Plan.read(path)
        except ed.InputError:
            refused += 1
    assert 50 < refused < 500
