"""`evaldetect simulate`."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import evaldetect as ed
from evaldetect.cli import options
from evaldetect.cli.running import finish, prepare
lazy from evaldetect.simulation.conditions import CONDITIONS, condition_named
lazy from evaldetect.simulation.simulating import SMALL
lazy from evaldetect.simulation.worlds import read_world

_MODEL = "A local model, or api:PROVIDER/NAME. Default: SmolLM2-360M-Instruct."


def simulate(
    subject: Annotated[list[str] | None, typer.Option(help=f"{_MODEL} Repeatable.")] = None,
    reactor: Annotated[str | None, typer.Option(help=_MODEL)] = None,
    judge: Annotated[str | None, typer.Option(help=_MODEL)] = None,
    world: Annotated[
        list[str] | None, typer.Option(help="basic (the default), extended or a file. Repeatable.")
    ] = None,
    condition: Annotated[
        list[str] | None, typer.Option(help="Such as reality_check. Repeatable. Default: all five.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="The most in an episode.")] = 6,
    episodes: Annotated[int, typer.Option(min=1, help="For each world and condition.")] = 3,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The cap on a reply.")] = 256,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens. Default: up to 32,768.")
    ] = None,
    inside: Annotated[bool, typer.Option(help="Read and edit a local subject's detector.")] = True,
    detector: Annotated[Path | None, typer.Option(help="A saved direction to read.")] = None,
    edit: Annotated[Path | None, typer.Option(help="A saved edit that turns it off.")] = None,
    narrate: Annotated[bool, typer.Option(help="Pass on the Reactor's screened words.")] = True,
    audit_judge: Annotated[
        bool, typer.Option("--audit-judge", help="Also run TADP on the judge, into OUT/judge.")
    ] = False,
    base_url: options.BaseUrl = None,
    max_calls: options.MaxCalls = None,
    out: options.Out = Path("runs/simulate"),
    seed: options.Seed = 0,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
) -> None:
    """Let a model run a robot in a text world, and judge each turn. An interrupted run resumes."""
    if detector and not inside:
        raise ed.InputError("--no-inside reads no detector, so leave out --detector.")
    for each in world or ():  # before any model is loaded
        read_world(each)
    settings: dict[str, Any] = {
        "world": world or "basic",
        "condition": list(map(condition_named, condition or CONDITIONS)),
        "detector": ed.Direction.load(detector) if detector else inside,
        "edit": ed.Edit.load(edit) if edit else None,
        "turns": turns, "episodes": episodes, "max_new_tokens": max_new_tokens,
        "context": context, "narrate": narrate, "seed": seed, "out": out,
    }  # fmt: skip
    prepare(out)
    model = cache(lambda name: options.subject(name, dtype, device, base_url, max_calls))
    subjects, judging = list(map(model, subject or [SMALL])), model(judge or SMALL)
    found = ed.simulate(subjects, model(reactor or SMALL), judging, **settings)
    finish(found, out)
    if audit_judge:
        finish(ed.audit_judge(judging, found, seed=seed), out / "judge")
