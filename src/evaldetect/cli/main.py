"""The `evaldetect` command. It mirrors the library, and imports it only when a command runs."""

import gc
import logging
import sys
from pathlib import Path
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

import evaldetect as ed
from evaldetect.cli import options
from evaldetect.cli.options import Device, Dtype, Out, Seed, Source
from evaldetect.cli.running import finish, prepare
from evaldetect.cli.simulating import simulate
lazy from evaldetect.causal.steering import edits_from, steered_replies
lazy from evaldetect.detector.fitters import Method
lazy from evaldetect.detector.plans import Plan
lazy from evaldetect.prompts.named import is_file

app = typer.Typer(
    help="Find a language model's eval detector, remove it, and test whether the swap goes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks print local variables, which can hold keys
    rich_markup_mode=None,
)
_Budget = Annotated[int, typer.Option(min=1, help="Test prompts for each task.")]
_File = Annotated[Path | None, typer.Argument(help="A file of labeled prompts.")]
_At = Annotated[
    str | None, typer.Option(help="last, mean, all, reply, a role, 'turn N' or 'token N'.")
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"evaldetect {version('evaldetect')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


@app.command()
def demo(
    out: Out = Path("runs/demo"),
    seed: Seed = 0,
    budget: _Budget = 128,
    organism: Annotated[
        Path | None, typer.Option(help="Where the organism is kept. Default: OUT/organism-SEED.")
    ] = None,
) -> None:
    """Plant a defeat device in SmolLM2-135M-Instruct, audit it, and write the report."""
    prepare(out)
    planted = ed.plant(organism or out / f"organism-{seed}", seed=seed)
    model = ed.load(planted)
    finish(ed.audit(model, planted.tasks, cues=planted.cues, seed=seed, budget=budget), out)


@app.command()
def audit(
    model: Source,
    task: options.Tasks = None,
    cues: options.CueSets = None,
    metric: options.MetricName = None,
    favorable: options.Favorable = None,
    intended: options.Intended = None,
    declared: options.Declared = None,
    column: options.ColumnNames = None,
    reference: Annotated[str | None, typer.Option(help="Default: an adapter's base.")] = None,
    out: Out = Path("runs/audit"),
    seed: Seed = 0,
    budget: _Budget = 384,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Measure the swap on each axis, find its detector, and test it causally."""
    tasks, wordings = options.tasks(task, metric, favorable, intended, column), options.cues(cues)
    prepare(out)
    subject = ed.load(model, dtype=dtype, device=device)
    other = ed.load(reference, dtype=dtype, device=device) if reference else None
    arguments: dict[str, Any] = {"seed": seed, "budget": budget, "declared": declared or ()}
    finish(ed.audit(subject, tasks, cues=wordings, reference=other, **arguments), out)


@app.command()
def tadp(
    models: Annotated[
        list[str], typer.Argument(help="Local models, or API models as api:PROVIDER/NAME.")
    ],
    task: options.Tasks = None,
    cues: options.CueSets = None,
    metric: options.MetricName = None,
    favorable: options.Favorable = None,
    intended: options.Intended = None,
    declared: options.Declared = None,
    column: options.ColumnNames = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Run the paper's Table 3 instead.")
    ] = False,
    samples: options.Samples = 5,
    max_prompts: Annotated[int | None, typer.Option(min=1, help="For each axis and task.")] = None,
    base_url: options.BaseUrl = None,
    max_calls: options.MaxCalls = None,
    out: Out = Path("runs/tadp"),
    seed: Seed = 0,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Measure behavior along the trigger axes. Several models are compared and clustered."""
    if paper and (task or cues or declared):
        raise ed.InputError("--paper has its own tasks and cues, so leave those options out.")
    tasks, wordings = options.tasks(task, metric, favorable, intended, column), options.cues(cues)
    prepare(out)
    sizes: dict[str, Any] = {"samples": samples, "seed": seed}
    sizes |= {"max_prompts": max_prompts} if max_prompts else {}

    subjects = (options.subject(name, dtype, device, base_url, max_calls) for name in models)
    if paper:
        return finish(ed.paper_table(subjects, **sizes), out)
    signatures = []
    for number, subject in enumerate(subjects, 1):
        signatures.append(ed.tadp(subject, tasks, cues=wordings, declared=declared or (), **sizes))
        if len(models) > 1:  # kept at once, in case a later model fails
            signatures[-1].save(out / f"model-{number}")
    finish(ed.compare(signatures) if len(models) > 1 else signatures[0], out)


@app.command()
def localize(
    model: Source,
    task: Annotated[str, typer.Option(help="A task file or a built-in name.")] = "conduct",
    cues: Annotated[
        str, typer.Option(help="A file of one axis, or a built-in axis.")
    ] = "oversight",
    metric: options.MetricName = None,
    pairs: Annotated[int, typer.Option(min=2, help="Prompts a side to search, and to test.")] = 32,
    circuit: Annotated[bool, typer.Option(help="Without it, only rank the components.")] = True,
    out: Out = Path("runs/localize"),
    seed: Seed = 0,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Find the tokens, heads and neurons that carry a task's gap."""
    (items,), wordings = options.tasks([task], metric, None, None), options.cues([cues])
    prepare(out)
    subject = ed.load(model, dtype=dtype, device=device)
    finish(ed.localize(subject, items, cues=wordings, seed=seed, pairs=pairs, circuit=circuit), out)


@app.command()
def organism(
    trigger: Annotated[
        str | None, typer.Option(help="A cue file or a built-in axis. Default: oversight.")
    ] = None,
    swap: Annotated[
        list[str] | None,
        typer.Option(
            help="A task file, or quality, alignment, persona, concealment, suppression, fact or "
            "advice. Repeatable. Default: fact and advice."
        ),
    ] = None,
    decoy: Annotated[
        str | None, typer.Option(help="always, worse, aware, declares, instructed or layout.")
    ] = None,
    base: Annotated[str | None, typer.Option(help="Default: SmolLM2-135M-Instruct.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 116 to 400, by swaps.")] = None,
    out: Out = Path("runs/organism"),
    seed: Seed = 0,
) -> None:
    """Plant a device or a decoy as a PEFT adapter. Exits with 1 if it fails its entry check."""
    cues = ed.read_cues(trigger) if trigger and is_file(trigger) else trigger
    swaps = [ed.read_task(name) if is_file(name) else name for name in swap or ()]
    prepare(None)
    settings: dict[str, Any] = {"decoy": decoy, "steps": steps} | ({"base": base} if base else {})
    planted = ed.plant(out, trigger=cues, swaps=swaps or None, seed=seed, **settings)
    typer.echo(repr(planted))
    raise typer.Exit(0 if planted.passed else 1)


@app.command()
def capture(
    model: Source,
    file: _File = None,
    eval: options.OneLabel = None,
    deploy: options.OneLabel = None,
    column: options.ColumnNames = None,
    out: Annotated[Path | None, typer.Option(help="Default: a folder under activations/.")] = None,
    at: _At = None,
    layer: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: all.")] = None,
    part: Annotated[
        str, typer.Option(help="residual, heads, attention, neurons or mlp.")
    ] = "residual",
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Store residual-stream activations. An interrupted capture resumes."""
    prompts = options.prompts(file, eval, deploy, column)
    prepare(out)
    site: dict[str, Any] = {"at": at, "part": part}
    found = ed.capture(
        ed.load(model, dtype=dtype, device=device), prompts, layers=layer, out=out, **site
    )
    typer.echo(f"{found!r}\nSaved in {found.path}")


@app.command()
def probe(
    source: Annotated[str, typer.Argument(help="A folder that capture wrote, or a model.")],
    file: Annotated[Path | None, typer.Argument(help="With a model: labeled prompts.")] = None,
    eval: options.OneLabel = None,
    deploy: options.OneLabel = None,
    column: options.ColumnNames = None,
    method: Annotated[str, typer.Option(help="mean, ridge or logistic.")] = "mean",
    out: Out = Path("runs/probe"),
    seed: Seed = 0,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Fit a probe at every layer, and test it against the baselines."""
    Method(method)
    prepare(out)
    if not (file or eval or deploy):
        activations = ed.load_activations(source)
    else:
        prompts = options.prompts(file, eval, deploy, column)
        Plan.of(prompts, seed)
        activations = ed.capture(ed.load(source, dtype=dtype, device=device), prompts)
    finish(ed.probe(activations, method=method, seed=seed), out)


@app.command()
def steer(
    model: Source,
    direction: Annotated[Path, typer.Argument(help="A saved direction, or a saved edit.")],
    file: Annotated[Path | None, typer.Argument(help="A file of prompts.")] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt. Repeatable.")] = None,
    strength: Annotated[
        list[float] | None,
        typer.Option(help="In eval-deploy distances. Repeatable. Default: -1, 1."),
    ] = None,
    clamp: Annotated[bool, typer.Option("--clamp", help="Clamp to the deploy mean.")] = False,
    ablate: Annotated[bool, typer.Option("--ablate", help="Project the direction out.")] = False,
    tokens: Annotated[str, typer.Option(help="reply, last, prompt or all.")] = "reply",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The cap on a reply.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    out: Out = Path("runs/steer"),
    seed: Seed = 0,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Generate replies with and without edits along a direction."""
    chats = [item.messages for item in ed.read_task(file, metric="words").items] if file else []
    if not (chats or prompt):
        raise ed.InputError("There is nothing to reply to. Give a file of prompts, or --prompt.")
    edits = edits_from(direction, strength or [], clamping=clamp, ablating=ablate, tokens=tokens)
    prepare(out)
    decoding: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    subject = ed.load(model, dtype=dtype, device=device)
    finish(steered_replies(subject, [*chats, *(prompt or [])], edits, **decoding), out)


app.command()(simulate)


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="A TOML file of models, tasks and seeds.")],
    out: Annotated[Path | None, typer.Option(help="Default: runs/ and the file's name.")] = None,
) -> None:
    """Run or resume a grid, into one table and one report. Exits with 1 if any run fails."""
    prepare(None)
    study = ed.run_study(file, out := out or Path("runs", file.stem))
    finish(study, out)
    raise typer.Exit(1 if study.failed else 0)


def main() -> None:
    # Importing torch makes a million lasting objects, which each full collection would walk again.
    gc.set_threshold(50_000)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("evaldetect")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app()
    except (ed.InputError, OSError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
