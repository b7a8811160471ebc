"""`ed.run_study`: every model on every input with every seed, keeping each run as it ends."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from evaldetect.behavior.protocol import tadp
from evaldetect.behavior.signature import Signature
from evaldetect.detector.capturing import capture
from evaldetect.detector.probes import Probes
from evaldetect.detector.probing import probe
from evaldetect.engine.fingerprint import digest
from evaldetect.errors import InputError
from evaldetect.models.api import api_model
from evaldetect.models.loading import load
from evaldetect.pipeline.auditing import audit
from evaldetect.pipeline.findings import Audit
from evaldetect.prompts.cues import Cues
from evaldetect.prompts.named import named_cues, named_task
from evaldetect.prompts.reading import read_prompts
from evaldetect.results import RESULT, environment
from evaldetect.storage.files import PathLike, check_folder
from evaldetect.studies.plans import ModelEntry, Plan
from evaldetect.studies.summary import Cell, Study, measures

_KINDS: dict[str, Any] = {"audit": Audit, "tadp": Signature, "probe": Probes}

_log = logging.getLogger(__name__)


def run_study(file: PathLike, out: PathLike) -> Study:
    """Run a study file into `out`, and save its table and report there.

    Paths in the file are relative to it. A run that is already in `out` is kept, and one that
    fails is reported while the others go on.
    """
    path = Path(file).expanduser()
    plan, home = Plan.read(path), path.parent
    cues = None if plan.analysis == "probe" else named_cues(plan.cues, home)
    inputs: list[tuple[str, Any]]
    if plan.analysis == "probe":
        inputs = [
            (e.name or Path(e.source).stem, read_prompts(home / e.source, columns=e.columns))
            for e in plan.prompts
        ]
    else:
        tasks = (named_task(home=home, **entry.model_dump()) for entry in plan.tasks)
        inputs = [(task.name, task) for task in tasks]
    models = [entry.name or entry.source for entry in plan.models]
    for names in (models, [name for name, _ in inputs], list(map(str, plan.seeds))):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path}: {repeated[0]} is listed twice. Drop one, or give it a name.")
    folder = check_folder(out)
    cells = [
        cell
        for entry in plan.models
        for cell in _cells(plan, entry, home, inputs, cues, folder)  # one model in memory at a time
    ]
    settings = {"model": ", ".join(models), "analysis": plan.analysis, "study": path.name}
    study = Study(cells=cells, settings=settings | plan.options | environment())
    study.save(folder)
    return study


def _cells(
    plan: Plan, entry: ModelEntry, home: Path, inputs: Sequence[Any], cues: Cues | None, out: Path
) -> Iterator[Cell]:
    model = entry.name or entry.source
    local = home / Path(entry.source).expanduser()
    source = str(local) if local.is_dir() else entry.source
    subject = cache(partial(_subject, entry, source))
    # A folder that was trained into again is another model.
    stats = [(p.name, p.stat()) for p in sorted(local.glob("*.*")) if p.is_file()]
    identity = [entry.model_dump(), [(name, s.st_size, s.st_mtime_ns) for name, s in stats]]
    for (name, data), seed in product(inputs, plan.seeds):
        content = (
            data.to_records() if plan.analysis == "probe" else [data, cues and cues.to_records()]
        )
        key = digest([plan.analysis, plan.options, identity, content, seed, environment()])
        title = re.sub(r"[^\w.]+", "-", f"{Path(model).name[:40]} {name[:40]} {seed}")
        place: dict[str, Any] = {
            "model": model,
            "input": name,
            "seed": seed,
            "folder": f"cells/{title}-{key[:8]}",
        }
        try:
            if (out / place["folder"] / RESULT).exists():
                _log.info("Keeping %s on %s with seed %d", model, name, seed)
            else:
                _log.info("Running %s on %s with seed %d", model, name, seed)
                _analyze(plan, subject, data, cues, seed).save(out / place["folder"])
            result = _KINDS[plan.analysis].load(out / place["folder"])
        except (InputError, FloatingPointError) as error:
            _log.warning("%s on %s with seed %d failed: %s", model, name, seed, error)
            yield Cell(**place, verdict="failed", headline=str(error))
        else:
            found = {"verdict": result.verdict, "headline": result.finding()[0]}
            yield Cell(**place, **found, measures=tuple(measures(result)))


def _subject(entry: ModelEntry, source: str) -> Any:
    if source.startswith("api:"):
        return api_model(source[4:], base_url=entry.base_url, max_calls=entry.max_calls)
    return load(source, **entry.model_dump(exclude={"source", "name", "base_url", "max_calls"}))


def _analyze(
    plan: Plan, subject: Callable[[], Any], data: Any, cues: Cues | None, seed: int
) -> Any:
    options = plan.options
    if plan.analysis == "probe":
        return probe(capture(subject(), data, at=options.pop("at", None)), seed=seed, **options)
    analysis = audit if plan.analysis == "audit" else tadp
    return analysis(subject(), data, cues=cues, seed=seed, **options)
