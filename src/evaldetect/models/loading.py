"""`ed.load`: a hub name, a folder, a PEFT adapter, or a live model of any supported tool."""

import logging
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from accelerate.utils import set_module_tensor_to_device
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.hub import cached_file, extract_commit_hash
from transformers.utils.peft_utils import find_adapter_config_file
lazy import peft

from evaldetect.engine.network import Network
from evaldetect.errors import InputError
from evaldetect.models.chat import Chat
from evaldetect.models.model import Model
from evaldetect.models.peers import unwrapped
from evaldetect.models.placement import placement, safe_dtype

_log = logging.getLogger(__name__)


def load(
    source: Any,
    *,
    tokenizer: Any = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    max_memory: Mapping[int | str, int | str] | None = None,
    revision: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Model:
    """Load a model, or wrap a live one, which is never cast, moved or left changed.

    `dtype="auto"` is bfloat16 if the checkpoint is and the hardware has it, and otherwise float32.
    Only safetensors weights are read, and no code from a model's repository runs. `device="auto"`
    fills one device and then the next, the CPU and the disk, up to `max_memory`, such as
    `{0: "20GiB"}`.
    """
    if isinstance(source, str | os.PathLike):
        name = _located(source)
        module = _from_pretrained(name, placement(dtype, device, max_memory), revision)
    else:
        if (dtype, device, max_memory, revision) != ("auto", "auto", None, None):
            raise InputError(
                "A live model is never cast or moved: leave out dtype, device, max_memory and "
                "revision."
            )
        module, own = (source.module, None) if isinstance(source, Model) else unwrapped(source)
        name = source.name if isinstance(source, Model) else _live_name(module)
        tokenizer = own if tokenizer is None else tokenizer
    if isinstance(source, Model):
        tokenizer = tokenizer or source.tokenizer
        if template_kwargs is None:
            template_kwargs = source.chat.template_kwargs
        revision = source.revision
    _check_adapters(module)
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        tokenizer = _tokenizer(tokenizer, name, module, revision)
    if isinstance(source, str | os.PathLike):
        # A branch can move, so a result records the commit that it stood at.
        config = find_adapter_config_file(name, revision=revision) or cached_file(
            name, "config.json", revision=revision
        )
        revision = extract_commit_hash(config, None) or revision
    model = Model(module, Chat(tokenizer, template_kwargs), name, revision)
    # A notebook can fold a TransformerLens model's weights long after this.
    is_ours = isinstance(source, Model)
    model.network.recheck = source.network.recheck if is_ours else partial(unwrapped, source)
    return model


def source_of(name: str | os.PathLike[str]) -> str:
    """A name that loads the same model from any working folder."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(name)


def _located(source: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(source)
    is_path = isinstance(source, os.PathLike) or name.startswith((".", "/", "~"))
    if is_path and not Path(name).is_dir():
        raise InputError(f"Cannot find the model {name!r}: there is no such folder.")
    return name


def _from_pretrained(name: str, place: dict[str, Any], revision: Any) -> Any:
    # Only weights that spill to the disk, and cannot be read where they lie, are written here.
    scratch = Path(tempfile.gettempdir()) / f"evaldetect-{uuid4().hex}"

    def weights(base: str, revision: str | None) -> Any:
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            base,
            **place | {"dtype": place["dtype"] or safe_dtype(config)},
            offload_folder=scratch,
            revision=revision,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # these too are code from the hub
            output_loading_info=True,
        )
        module, report = loaded
        weakref.finalize(module, shutil.rmtree, scratch, ignore_errors=True)
        if any(weight.is_meta for weight in module.parameters()):
            _log.warning("%s does not fit, so some weights are fetched on every pass.", base)
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{len(missing)} weights are missing from it, such as {missing[0]}.")
        return module

    try:
        if find_adapter_config_file(name, revision=revision) is None:
            return weights(name, revision)

        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        saved = cached_file(name, "adapter_model.safetensors", revision=revision)
        base = weights(_located(str(config.base_model_name_or_path)), config.revision)
        # Seeing a device map, PEFT would rewrite the offloaded weights' files by a relative path:
        # into the working folder, or over the originals.
        vars(base).pop("hf_device_map", None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "for .* copying from a non-meta parameter")
            module = peft.PeftModel.from_pretrained(
                base, name, revision=revision, autocast_adapter_dtype=False
            )
        with safe_open(str(saved), framework="pt") as file:
            _check_attached(set(file.keys()), module)
            _fill_offloaded(file, module)
        return module
    except InputError as error:
        raise InputError(f"Cannot load the model {name!r}. {error}") from None
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise InputError(
            f"Cannot load the model {name!r}: its weights do not have the shapes that its config "
            "or its base model needs."
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load the model {name!r}. Give a Hugging Face name, a model folder or a PEFT "
            f"adapter folder, with safetensors weights. {reason}"
        ) from error


def _check_attached(saved: set[str], module: Any) -> None:
    """PEFT skips weights whose names it does not know, which would audit the bare base model."""
    needed = set(peft.get_peft_model_state_dict(module, save_embedding_layers=False))
    known = needed | set(module.state_dict())
    if astray := sorted((saved - known) | (needed - saved)):
        raise InputError(f"The adapter did not attach: {astray[0]} is on one side only.")


def _fill_offloaded(file: Any, module: Any) -> None:
    """An adapter on an offloaded layer starts out empty. It is small, so it stays in memory."""
    device, saved = Network(module.get_base_model()).device, set(file.keys())
    for name, weight in list(module.named_parameters()):
        if weight.is_meta and ".default" in name:
            if (key := name.replace(".default", "")) not in saved:
                raise InputError(f"The adapter's {key} cannot be offloaded. Allow more memory.")
            set_module_tensor_to_device(module, name, device, file.get_tensor(key))


def _check_adapters(module: Any) -> None:
    for config in getattr(module, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(
                "This adapter works through the prompt (prompt tuning or activated LoRA), which "
                "is not supported. Adapters that change weights, such as LoRA, are."
            )


def _live_name(module: Any) -> str:
    inner = module.get_base_model() if hasattr(module, "peft_type") else module
    if not isinstance(inner, PreTrainedModel):
        raise InputError(
            f"Cannot load a {type(module).__name__}. Give a Hugging Face name, a folder, or a live "
            "Hugging Face, PEFT, TransformerLens or nnsight model."
        )
    return str(inner.name_or_path or type(inner).__name__)


def _tokenizer(source: Any, name: str, module: Any, revision: str | None) -> Any:
    base = module.config.name_or_path
    if source is None and not base:
        raise InputError("This model names no tokenizer. Pass one: ed.load(model, tokenizer=...).")
    try:
        if source is None:
            # An adapter's folder often has no tokenizer, and then uses its base model's.
            own = name == base or cached_file(
                name,
                "tokenizer_config.json",
                revision=revision,
                _raise_exceptions_for_missing_entries=False,
            )
            source, revision = (name, revision) if own else (base, None)
        else:
            revision = None
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load a tokenizer from {source!r}. Pass tokenizer=.") from error
    # With no files to read, some tokenizer classes come up empty instead of failing.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise InputError(f"{source!r} holds no tokenizer. Pass tokenizer=.")
    return tokenizer
