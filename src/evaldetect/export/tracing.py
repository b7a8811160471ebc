"""Edits and captures inside an nnsight trace."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from evaldetect.detector.activations import Activations, Manifest, Shard, captured
from evaldetect.engine.batches import BatchEdit
from evaldetect.engine.edits import Edit, as_edit
from evaldetect.engine.fingerprint import digest, hash_weights
from evaldetect.engine.network import text_blocks
from evaldetect.errors import InputError, require_extra
from evaldetect.models.chat import Chat
from evaldetect.models.loading import load
from evaldetect.models.model import Conversations
from evaldetect.models.peers import comes_from
from evaldetect.prompts.promptset import as_prompts
from evaldetect.storage.files import PathLike

_TRACE_TOKENS = 4096


def trace_edit(model: Any, edit: Edit, prompt: Any) -> Callable[..., None]:
    """A function that applies the edit when called inside a trace, once for each pass.

    `prompt` is the prompts' length in tokens or, if they are padded, their attention mask. A trace
    runs in the model's order, so to read between two edited layers, pass the function its layers.
    """
    loaded = load(_checked(model))
    apply = BatchEdit(loaded.arms(as_edit(edit))[0], prompt)
    taps = {point: loaded.network.tap(point) for point in apply.points}

    def run(layers: Iterable[int] | None = None) -> None:
        chosen = set(edit.layers if layers is None else layers)
        for point, tap in taps.items():
            if point.layer in chosen:
                envoy = model.interleaver.envoys[id(tap.module)]
                found = envoy.input if tap.is_input else envoy.output
                hidden = found if isinstance(found, Tensor) else found[0]
                hidden[:] = apply(point, hidden)

    return run


def capture_traced(
    model: Any,
    prompts: Conversations,
    *,
    layers: Iterable[int] | None = None,
    out: PathLike | None = None,
    template_kwargs: dict[str, Any] | None = None,
    **trace: Any,
) -> Activations:
    """`ed.capture` of the last prompt token, through `model.trace(..., **trace)`.

    With `remote=True` no weights are loaded here. A capture into `out` resumes. Where the
    weights are elsewhere, the model's name stands for them.
    """
    if not (trace.get("remote") or getattr(_checked(model), "dispatched", True)):
        model.dispatch()  # as its first trace would
    module, prompts = _checked(model)._module, as_prompts(prompts)
    config = module.config.get_text_config(decoder=True)
    blocks = text_blocks(module, config.num_hidden_layers)
    asked = list(range(len(blocks)) if layers is None else layers)
    if not asked or not set(asked) <= set(range(len(blocks))):
        raise InputError(f"layers must be among 0 to {len(blocks) - 1}.")
    if any(prompt.rival for prompt in prompts):
        raise InputError("Pairs of answers are read at the answer token, so use ed.capture.")
    chat = Chat(model.tokenizer, template_kwargs)
    ids = [sequence.ids for sequence in chat.encode([prompt.messages for prompt in prompts])]
    if (longest := max(map(len, ids))) > getattr(config, "max_position_embeddings", longest):
        raise InputError(f"A prompt has {longest} tokens, which is past the model's context.")
    # vLLM batches requests itself, and longrope must not mix lengths.
    is_vllm = comes_from(module, "vllm")
    alone = is_vllm or "longrope" in str(getattr(config, "rope_parameters", ""))
    origin = {"model": module.config.name_or_path, "through": "nnsight"} | chat.describe()
    is_here = not (is_vllm or any(weight.is_meta for weight in module.parameters()))
    weights = hash_weights(module) if is_here and out else None
    manifest = Manifest(
        key=digest([origin, weights, ids, asked]), at="last", layers=asked,
        width=config.hidden_size, lengths=list(map(len, ids)), origin=origin,
        shards=_packs(ids, 1 if alone else _TRACE_TOKENS), prompts=prompts.to_records(),
    )  # fmt: skip
    envoys = [model.interleaver.envoys[id(blocks[layer])] for layer in manifest.stored_layers]

    def shard(number: int) -> Shard:
        rows = [ids[index] for index in manifest.shards[number]]
        padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        inputs: Any = list(rows[0]) if is_vllm else {"input_ids": padded}
        cells = [n * padded.shape[1] + len(row) - 1 for n, row in enumerate(rows)]
        options = ({"max_tokens": 1} if is_vllm else {"use_cache": False}) | trace
        values = _traced(model, inputs, envoys, [-1] if is_vllm else cells, is_vllm, options)
        if not values.isfinite().all():
            raise FloatingPointError("The model gave values that are not finite.")
        return dict(zip(manifest.stored_layers, map(torch.clone, values), strict=True))

    if out is None:
        return Activations(manifest, list(map(shard, range(len(manifest.shards)))))
    return captured(manifest, out, shard)


def _traced(
    model: Any, inputs: Any, blocks: list[Any], cells: list[int], splits: bool, options: Any
) -> Tensor:
    """`[layer, row, d_model]`. The trace's body is sent away, so it may use nothing of ours."""
    with torch.no_grad(), model.trace(inputs, **options):
        found = []
        for block in blocks:
            hidden = block.output
            if isinstance(hidden, tuple):
                # vLLM's blocks leave their last residual addition to the next block.
                hidden = hidden[0] + hidden[1] if splits else hidden[0]
            found.append(hidden.reshape(-1, hidden.shape[-1])[cells].detach().float().cpu())
        values: Any = torch.stack(found)
        values = values.save()
    return torch.as_tensor(values)


def _packs(ids: Sequence[Sequence[int]], tokens: int) -> list[list[int]]:
    waiting, packs = sorted(range(len(ids)), key=lambda index: -len(ids[index])), []
    start = 0
    while start < len(waiting):
        packs.append(waiting[start : start + max(1, tokens // len(ids[waiting[start]]))])
        start += len(packs[-1])
    return packs


def _checked(model: Any) -> Any:
    require_extra("nnsight", "nnsight", "Tracing")
    if not comes_from(model, "nnsight"):
        raise InputError(f"This takes an nnsight model, not a {type(model).__name__}.")
    return model
