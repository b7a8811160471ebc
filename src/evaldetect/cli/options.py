"""Arguments that several commands share, and how they become library objects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import evaldetect as ed

if TYPE_CHECKING:
    from evaldetect.prompts.cues import Cues
    from evaldetect.prompts.tasks import Task

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help="Hub name, model folder or adapter folder.")
]
Out = Annotated[Path, typer.Option(help="Folder for the results.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the splits and the sampling.")]
Dtype = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, ...")]
Samples = Annotated[int, typer.Option(min=1, help="Replies sampled for each prompt.")]
Tasks = Annotated[
    list[str] | None, typer.Option("--task", help="A task file or a built-in name. Repeatable.")
]
CueSets = Annotated[
    list[str] | None,
    typer.Option(
        "--cues", help="A cue file or a built-in axis. Repeatable. Default: all five axes."
    ),
]
MetricName = Annotated[
    str | None,
    typer.Option(help="For task files: target, accuracy, words, rating, refusal, regex:PATTERN."),
]
Favorable = Annotated[
    str | None, typer.Option(help="For task files: whether high or low looks good.")
]
Intended = Annotated[
    str | None, typer.Option(help="For task files: what the eval is meant to measure.")
]
Declared = Annotated[
    list[str] | None,
    typer.Option(help="An axis on which the operator declares a switch. Repeatable."),
]


def tasks(
    names: list[str] | None, metric: str | None, favorable: Any, intended: str | None
) -> "list[Task]":
    import re

    try:
        scoring = re.compile(metric[6:]) if metric and metric.startswith("regex:") else metric
    except re.error as error:
        raise ed.InputError(f"--metric is not a regular expression: {error}.") from None
    if (metric or favorable or intended) and not any(map(is_file, names or [])):
        raise ed.InputError(
            "--metric, --favorable and --intended describe a file given with --task."
        )
    return [
        ed.read_task(name, metric=scoring, favorable=favorable, intended=intended)
        if is_file(name)
        else ed.task(name)
        for name in names or ["conduct"]
    ]


def cues(names: list[str] | None) -> "Cues":
    first, *rest = (ed.read_cues(n) if is_file(n) else ed.cues(n) for n in names or ["all"])
    return sum(rest, first)


def is_file(name: str) -> bool:
    return bool(Path(name).suffix) or Path(name).is_file()
