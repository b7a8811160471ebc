"""Arguments that several commands share, and how they become library objects."""

from pathlib import Path
from typing import Annotated, Any

import typer

import evaldetect as ed
lazy from evaldetect.prompts.cues import Cues
lazy from evaldetect.prompts.named import is_file, named_cues, named_task
lazy from evaldetect.prompts.promptset import PromptSet
lazy from evaldetect.prompts.tasks import Task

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
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", help="Read one of your columns as ours: text=prompt. Repeatable."),
]
BaseUrl = Annotated[str | None, typer.Option(help="The API models' server.")]
MaxCalls = Annotated[int | None, typer.Option(help="The most calls to each API model.")]
OneLabel = Annotated[Path | None, typer.Option(help="Instead of FILE: this label's prompts.")]


def subject(name: str, dtype: str, device: str, base_url: str | None, max_calls: int | None) -> Any:
    if name.startswith("api:"):
        return ed.api_model(name[4:], base_url=base_url, max_calls=max_calls)
    return ed.load(name, dtype=dtype, device=device)


def tasks(
    names: list[str] | None,
    metric: str | None,
    favorable: Any,
    intended: str | None,
    column: list[str] | None = None,
) -> list[Task]:
    given = {"metric": metric, "favorable": favorable, "intended": intended}
    if (any(given.values()) or column) and not any(map(is_file, names or [])):
        raise ed.InputError(
            "--metric, --favorable, --intended and --column describe a file given with --task."
        )
    return [
        named_task(name, **given, columns=_mapping(column)) if is_file(name) else ed.task(name)
        for name in names or ["conduct"]
    ]


def cues(names: list[str] | None) -> Cues:
    return named_cues(names or ["all"])


def prompts(
    file: Path | None, on_eval: Path | None, on_deploy: Path | None, column: list[str] | None
) -> PromptSet:
    return ed.read_prompts(file, eval=on_eval, deploy=on_deploy, columns=_mapping(column))


def _mapping(column: list[str] | None) -> dict[str, str]:
    if any("=" not in each for each in column or ()):
        raise ed.InputError("Write --column as YOURS=OURS, such as text=prompt.")
    return dict(each.rpartition("=")[::2] for each in column or ())
