"""`ed.capture`: run prompts, and keep their residual stream."""

import logging
from collections.abc import Iterable, Sequence
from operator import index
from typing import Any
from uuid import uuid4

import torch

from evaldetect.detector.activations import Activations, Manifest, Shard, captured
from evaldetect.detector.sites import plan_site, site_name, with_replies
from evaldetect.engine.anatomy import check_points
from evaldetect.engine.fingerprint import Fingerprint
from evaldetect.engine.points import Part, Point
from evaldetect.errors import InputError
from evaldetect.models.model import Conversations, Model, require_local
from evaldetect.prompts.promptset import as_prompts
from evaldetect.storage.files import PathLike
from evaldetect.storage.sharing import store_root

_SINGLE_TOKENS = ("last", "all", "choice", "token")

_log = logging.getLogger(__name__)


def capture(
    model: Model,
    prompts: Conversations,
    *,
    at: str | int | None = None,
    layers: int | str | Iterable[int | str] | None = None,
    part: Part = "residual",
    replies: Sequence[str] | None = None,
    store: PathLike | bool = True,
    out: PathLike | None = None,
) -> Activations:
    """Read block outputs at the "last" prompt token, as the "mean" over the prompt, as the mean
    over a role, a turn or a given "reply", or at "all" tokens. Pairs of answers are read where
    they part. `part` reads inside the blocks instead: the "heads" side by side, the "neurons", or
    what "attention" or the "mlp" adds. `layers` may be TransformerLens hook names.

    Values go to a folder named by their key under `store` (by default `$EVALDETECT_STORE`, or
    `activations/`), or straight into `out`. Whatever is there already is not run again.
    `store=False` keeps them in memory only.
    """
    require_local(model)
    at = site_name(at, prompts := as_prompts(prompts))
    asked, part = _layers(model, layers, part)
    # The first layer that has the part is one of a probe's baselines.
    floor = _layers(model, None, part)[0][0]
    stored = sorted({floor, *asked})
    points = tuple(Point(layer, part) for layer in stored)
    width, *others = set(check_points(model.network, points).values())
    if others:
        raise InputError(f"These layers' {part} differ in width, so they make no one tensor.")
    prompts = with_replies(prompts, replies, at)
    sequences, read = plan_site(model, prompts, at, points)
    run = model.plan(sequences, read)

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
    exact = model.network.dtype == torch.bfloat16 and at.split()[0] in _SINGLE_TOKENS

    def shard(values: torch.Tensor) -> Shard:
        by_layer = values[0].to(torch.bfloat16 if exact else torch.float32).unbind(1)
        return {layer: rows.clone() for layer, rows in zip(stored, by_layer, strict=True)}

    if out is None:  # inside `model.stored()`, these passes are kept all the same
        kept = {number: shard(values) for number, values in run.results("Capturing")}
        return Activations(manifest, [kept[number] for number in range(len(kept))])
    return captured(manifest, out, lambda number: shard(run.pack(run.packs[number])))


def _layers(model: Model, layers: Any, part: Part) -> tuple[list[int], Part]:
    if layers is None:
        # With no such layer at all, asking for the first gives the error that names the cause.
        return [n for n in range(model.n_layers) if part in model.network.taps(n)] or [0], part
    listed = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    points = [Point.named(n) if isinstance(n, str) else Point(index(n), part) for n in listed]
    if not points:
        raise InputError("The list of layers is empty. Leave it out to capture them all.")
    if len({point.part for point in points}) > 1:
        raise InputError("These hooks are on different parts of a block. Capture each part apart.")
    for point in points:
        model.network.check_layer(point.layer)
    return [point.layer for point in points], points[0].part
