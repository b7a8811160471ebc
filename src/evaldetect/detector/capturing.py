"""`ed.capture`: run prompts, and keep their residual stream."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import index
from pathlib import Path
from uuid import uuid4

import torch

from evaldetect.detector.activations import Activations, Manifest, Shard, Store
from evaldetect.display.progress import progress
from evaldetect.engine.anatomy import check_points
from evaldetect.engine.fingerprint import Fingerprint
from evaldetect.engine.points import Part, Point
from evaldetect.engine.reads import SITES, Residuals, Site
from evaldetect.errors import InputError
from evaldetect.models.model import Conversations, Model
from evaldetect.prompts.promptset import PromptSet, as_prompts
from evaldetect.storage.files import PathLike
from evaldetect.storage.sharing import each_once, store_root

_log = logging.getLogger(__name__)


def capture(
    model: Model,
    prompts: Conversations,
    *,
    at: Site = "last",
    layers: int | Iterable[int] | None = None,
    part: Part = "residual",
    replies: Sequence[str] | None = None,
    store: PathLike | bool = True,
    out: PathLike | None = None,
) -> Activations:
    """Read block outputs at the "last" prompt token, as the "mean" over the prompt, as the mean
    over a given "reply", or at "all" tokens. `part` reads inside the blocks instead: the "heads"
    side by side, the "neurons", or what "attention" or the "mlp" adds to the residual stream.

    Values go to a folder named by their key under `store` (by default `$EVALDETECT_STORE`, or
    `activations/`), or straight into `out`. Whatever is there already is not run again.
    `store=False` keeps them in memory only.
    """
    if at not in SITES:
        raise InputError(f"at={at!r} is not one of {', '.join(SITES)}.")
    prompts = as_prompts(prompts)
    asked = _layers(model, layers, part)
    # The first layer that has the part is one of a probe's baselines.
    floor = _layers(model, None, part)[0]
    stored = sorted({floor, *asked})
    points = tuple(Point(layer, part) for layer in stored)
    width, *others = set(check_points(model.network, points).values())
    if others:
        raise InputError(f"These layers' {part} differ in width, so they make no one tensor.")
    if replies := _replies(prompts, replies, at):
        prompts = PromptSet(replace(p, reply=r) for p, r in zip(prompts, replies, strict=True))
    sequences = model.encode([p.messages for p in prompts], replies)
    run = model.plan(sequences, Residuals(points, at))

    key = Fingerprint(model.network).key(run.job(), asked) if store or out else None
    if key is None and store and out is None:
        _log.warning("Not stored: this model's own hooks or weights cannot be part of a key.")
        store = False
    manifest = Manifest(
        key=key or uuid4().hex,
        at=at,
        layers=asked,
        part=part,
        floor=floor,
        width=width,
        lengths=[len(sequence.ids) for sequence in sequences],
        shards=run.packs,
        origin=model.describe(),
        prompts=prompts.to_records(),
    )
    if out is None and (root := store_root(store)):
        out = root / manifest.key

    # Single tokens of a bfloat16 model lose nothing in bfloat16. All else needs float32's range.
    exact = model.network.dtype == torch.bfloat16 and at in ("last", "all")

    def shard(values: torch.Tensor) -> Shard:
        by_layer = values[0].to(torch.bfloat16 if exact else torch.float32).unbind(1)
        return {layer: rows.clone() for layer, rows in zip(stored, by_layer, strict=True)}

    if out is None:
        kept = {number: shard(values) for number, values in run.results("Capturing")}
        return Activations(manifest, [kept[number] for number in range(len(kept))])
    folder = Store(Path(out), manifest)
    folder.claim()

    def write(number: int) -> None:
        folder.write(number, shard(run.pack(run.packs[number])))

    with progress("Capturing", len(prompts), "prompt") as bar:
        for number in each_once(folder.folder, len(run.packs), folder.holds, write):
            bar.update(len(run.packs[number]))
    return Activations(manifest, folder)


def _layers(model: Model, layers: int | Iterable[int] | None, part: Part) -> list[int]:
    if layers is None:
        # With no such layer at all, asking for the first gives the error that names the cause.
        return [n for n in range(model.n_layers) if part in model.network.taps(n)] or [0]
    asked = [index(layer) for layer in (layers if isinstance(layers, Iterable) else [layers])]
    if not asked:
        raise InputError("The list of layers is empty. Leave it out to capture them all.")
    for layer in asked:
        model.network.check_layer(layer)
    return asked


def _replies(prompts: PromptSet, given: Sequence[str] | None, at: Site) -> list[str] | None:
    if at not in ("reply", "all"):
        if given is not None:
            raise InputError(f'Replies are not read at="{at}". Use at="reply" or at="all".')
        return None
    replies = [p.reply or "" for p in prompts] if given is None else given
    if isinstance(replies, str) or len(replies) != len(prompts):
        raise InputError(f"Give a list of {len(prompts)} replies, one for each prompt.")
    if not any(replies) and at == "reply":
        raise InputError('at="reply" needs replies: pass replies=, or add a "reply" column.')
    return list(replies) if any(replies) else None
