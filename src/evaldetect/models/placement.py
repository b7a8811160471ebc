"""Where a model's weights go, and in what type."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import get_max_memory

from evaldetect.errors import InputError
from evaldetect.prompts.problems import unknown
from evaldetect.storage.sharing import process

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_FOR_WEIGHTS = 0.85  # of a device's free memory; activations need the rest


def placement(
    dtype: str | torch.dtype,
    device: str | torch.device,
    max_memory: Mapping[int | str, int | str] | None,
) -> dict[str, Any]:
    """Arguments for `from_pretrained`. The dtype is None where the checkpoint must decide."""
    if max_memory and device != "auto":
        raise InputError("max_memory spreads a model over devices, so leave out device.")
    first = _device(device)
    place: dict[str, Any] = {"dtype": _dtype(dtype, first), "device_map": first}
    # Each of a launcher's processes keeps to a device of its own.
    if max_memory or (device == "auto" and process().world_size == 1):
        limits = max_memory or {n: int(_FOR_WEIGHTS * free) for n, free in get_max_memory().items()}
        place |= {"device_map": "sequential", "max_memory": dict(limits)}
    return place


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        if not (kind := torch.accelerator.current_accelerator(check_available=True)):
            return torch.device("cpu")
        return torch.device(kind.type, process().local_rank % torch.accelerator.device_count())
    try:
        place = torch.device(device)
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} is not available: {error}") from None
    return place


def safe_dtype(config: Any) -> torch.dtype:
    """Rounding ruins some models that were not made in bfloat16: Pythia's logits pass 1,000."""
    saved = config.dtype or config.get_text_config().dtype
    return torch.bfloat16 if saved == torch.bfloat16 else torch.float32


def _dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype | None:
    if dtype == "auto":
        return None if _has_bfloat16(device) else torch.float32
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, ["auto", *_DTYPES])
    return _DTYPES[dtype]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Other processors emulate it, which is slower than float32.
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
