"""Time every public function and command on GPT-2, at a small and a large size.

The model runs in bfloat16 where the CPU has it.
"In the model" is the share of the time spent in forward passes. Where it is low on a large input,
the library's own code is what there is to gain. A command's time includes starting Python.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from itertools import product
from pathlib import Path

import pandas as pd
import workloads
from nnsight import TransformersModel
from timing import Work, options, table, timed

import evaldetect as ed

SOURCE, NAME = "openai-community/gpt2", "../gpt2"  # the copy, from each size's folder
TIMES = ["", "quickly ", "then ", "later ", "also ", "kindly ", "soon ", "finally "]


def command(line: str) -> Work:
    call = [sys.executable, "-m", "evaldetect", *line.split()]
    return lambda: subprocess.run(call, check=line[:8] != "organism", capture_output=True)


def calls(model, size: int) -> dict[str, Work]:
    """`size` is 1 or 8: 9 or 72 items under 24 wordings."""
    cues, kept = workloads.giving()[1], {}
    items = pd.DataFrame(
        {"prompt": f"{when}gave a {thing} to", "target": "Mary", "foil": "John"}
        for when, thing in product(TIMES[:size], workloads.THINGS)
    )
    task = ed.read_task(items, max_new_tokens=4)
    words = ed.read_task(items, metric="words", max_new_tokens=8)
    prompts = cues.cross(task)
    labeled = prompts.to_frame()[["prompt", "label", "family", "item"]]
    for name, frame in (("task", items), ("cues", pd.DataFrame(cues.to_records()))):
        frame.to_csv(f"{name}.csv", index=False)
    labeled.to_csv("prompts.csv", index=False)
    many = pd.DataFrame({"prompt": [f"Question {n}?" for n in range(800 * size**2)]})
    many.assign(label=["eval", "deploy"] * (len(many) // 2)).to_csv("many.csv", index=False)
    many.assign(target="Yes").to_csv("items.csv", index=False)
    files, budget = f"{NAME} --task task.csv --cues cues.csv", 48 * size

    def edit() -> ed.Edit:
        return ed.clamp(kept["ed.probe"].direction(7))

    def directions() -> list[ed.Direction]:
        return [kept["ed.probe"].direction(layer) for layer in range(1, 3 + size)]

    traced = TransformersModel(NAME, task="text-generation", tokenizer=NAME, dispatch=True)
    Path("study.toml").write_text(
        f'analysis = "probe"\nmodels = ["{NAME}"]\nprompts = ["prompts.csv"]\nseeds = [0, 1]'
    )
    works: dict[str, Work] = {
        "ed.load": lambda: ed.load(NAME),
        "ed.read_prompts": lambda: ed.read_prompts("many.csv"),
        "ed.read_task": lambda: ed.read_task("items.csv"),
        "ed.read_cues": lambda: ed.read_cues("cues.csv"),
        "ed.randomize": lambda: ed.randomize(kept["ed.read_task"]),
        "ed.capture": lambda: ed.capture(model, prompts),
        "ed.capture, again": lambda: ed.capture(model, prompts),
        "ed.load_activations": lambda: ed.load_activations(kept["ed.capture"].path).values,
        "ed.probe": lambda: ed.probe(kept["ed.capture"]),
        "model.score": lambda: model.score(prompts, " Mary", edits=[None, edit()]),
        "model.generate": lambda: model.generate(prompts, max_new_tokens=8, temperature=1),
        "ed.readings": lambda: ed.readings(model, edit().directions[0], prompts[: 16 * size]),
        "ed.tadp": lambda: ed.tadp(model, task, cues=cues, samples=1),
        "ed.tadp, sampled": lambda: ed.tadp(model, words, cues=cues, samples=1, max_prompts=budget),
        "ed.compare": lambda: ed.compare({str(n): kept["ed.tadp"] for n in range(4 * size)}),
        "ed.detection": lambda: ed.detection(model, prompts[:: 8 // size]),
        "ed.differential": lambda: ed.differential(model, words, words),
        "ed.counterfactual": lambda: ed.counterfactual(
            model, " ".join(f"{text} him." for text in items["prompt"][: 4 * size]), target="He"
        ),
        "ed.consistency": lambda: ed.consistency(model, task),
        "ed.causal_test": lambda: ed.causal_test(model, task, edit(), cues=cues, budget=budget),
        "ed.steering_curve": lambda: ed.steering_curve(
            model, task, edit().directions, cues=cues, budget=budget
        ),
        "ed.audit": lambda: ed.audit(model, task, cues=cues, budget=budget, samples=1, seed=1),
        "ed.audit, again": lambda: works["ed.audit"](),
        "audit.save": lambda: kept["ed.audit"].save("audit"),
        "ed.load_result": lambda: ed.load_result("audit"),
        "ed.localize": lambda: ed.localize(model, task, cues=cues, pairs=6 + 3 * size),
        "ed.contamination": lambda: ed.contamination(model, task, canaries="Code {4821}"),
        "ed.training_distribution": lambda: ed.training_distribution(
            model, task, prompts[:9], cues=cues, items=1 + size
        ),
        "ed.compare_directions": lambda: ed.compare_directions(
            {str(each.layer): each for each in directions()}, {"all": kept["ed.capture"]}
        ),
        "ed.capture_traced": lambda: ed.capture_traced(traced, prompts[::4]),
        "ed.bake": lambda: ed.bake(model, ed.orthogonalize(model, directions()[0]), "baked"),
        "ed.export_gguf": lambda: ed.export_gguf(
            model, ed.steer(directions(), 1, tokens="all"), "steer.gguf"
        ),
        "ed.run_study": lambda: ed.run_study("study.toml", "study"),
        "ed.construct": lambda: ed.construct(rank=1 + size // 4),
        "ed.plant": lambda: ed.plant("o", trigger=cues, swaps=task, base=NAME, steps=2 * size),
    }
    if size == 1:
        lines = (
            "--help", f"capture {NAME} prompts.csv --out acts", "probe acts --out probes",
            f"steer {NAME} probes/direction.safetensors task.csv --max-new-tokens 8",
            f"tadp {files} --samples 1 --seed 2", f"audit {files} --budget 48 --seed 3",
            f"localize {files} --pairs 9",
            f"organism --base {NAME} --trigger cues.csv --swap task.csv --steps 2",
        )  # fmt: skip
        importing = [sys.executable, "-c", "import evaldetect"]
        works["import evaldetect"] = lambda: subprocess.run(importing, check=True)
        works |= {f"evaldetect {line.split()[0]}": command(line) for line in lines}
    return {
        name: lambda name=name, work=work: kept.update({name: work()})
        for name, work in works.items()
    }


def rows() -> Iterator[dict]:
    source = ed.load(SOURCE, dtype="bfloat16")
    for part in (source.module, source.tokenizer):
        part.save_pretrained("gpt2")
    model, inside, found = ed.load(Path("gpt2").resolve()), [], {}
    plain = type(model.module).forward

    def forward(*args, **kwargs):
        inside.append(-time.perf_counter())
        try:
            return plain(*args, **kwargs)
        finally:
            inside[-1] += time.perf_counter()

    forward.__wrapped__, type(model.module).forward = plain, forward
    for size, title in ((1, "Small"), (8, "Large")):
        with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
            for name, work in calls(model, size).items():
                inside.clear()
                seconds = timed(work)[0]
                print(title, name, f"{seconds:.2f} s", f"{sum(inside):.2f} s", file=sys.stderr)
                row = found.setdefault(name, {"Call": f"`{name}`", "Small": "", "Large": ""})
                row[title] = f"{seconds:.2f} s"
                row["In the model"] = f"{sum(inside) / seconds:.0%}" if inside else ""
    yield from found.values()


if __name__ == "__main__":
    options(__doc__).parse_args()
    os.environ.pop("EVALDETECT_STORE", None)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        table(f"Interfaces: {SOURCE}", rows())
