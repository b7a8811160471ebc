"""Inspect's own Hugging Face provider, on a model that `ed.load` loads and an edit changes."""

from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from inspect_ai.model import GenerateConfig
from inspect_ai.model._providers.hf import HuggingFaceAPI
from torch import Tensor

from evaldetect.engine.batches import BatchEdit
from evaldetect.engine.edits import Edit
from evaldetect.engine.fingerprint import Fingerprint, digest
from evaldetect.engine.forward import hook
from evaldetect.engine.points import Point
from evaldetect.errors import InputError
from evaldetect.models.loading import load
from evaldetect.models.model import Model


class EditedModelAPI(HuggingFaceAPI):
    """`evaldetect/MODEL`, with the arguments `edit` (a saved edit), `dtype` and `device`."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        edit: str | None = None,
        dtype: str = "auto",
        device: str = "auto",
        **model_args: Any,
    ) -> None:
        if unknown := model_args.keys() - {"do_sample", "enable_thinking"}:
            raise InputError(
                f"Unknown model argument {min(unknown)!r}. Use edit, dtype, device, do_sample or "
                "enable_thinking."
            )
        loaded = load(model_name, dtype=dtype, device=device)
        self._edited = _Edited(loaded, None if edit is None else Path(edit).absolute())
        self._weights = Fingerprint(loaded.network).key() or uuid4().hex
        # The parent insists on loading a model, so it gets one without weights.
        super().__init__(
            model_name, None, api_key, config or GenerateConfig(), device="meta",
            model_path=loaded.network.module.name_or_path, tokenizer=loaded.tokenizer.name_or_path,
            use_kernels=False, **model_args,
        )  # fmt: skip
        self.model = self._edited

    @property
    def base_url(self) -> str:
        """Inspect's cache knows the edit only by its path, but has this in its key too."""
        return f"evaldetect:{digest([self._weights, self._edited.edit()])}"

    @base_url.setter
    def base_url(self, value: str | None) -> None:
        """There is no server to name."""


class _Edited:
    """Stands for the Hugging Face module. The edit is read anew, since Inspect reuses models."""

    def __init__(self, model: Model, path: Path | None) -> None:
        self._model, self._path = model, path
        self._arms = lru_cache(1)(model.arms)
        self._arms(self.edit())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.network.module, name)

    def edit(self) -> Edit:
        return Edit.load(self._path) if self._path else Edit()

    def generate(self, *, attention_mask: Tensor, **options: Any) -> Any:
        network = self._model.network
        if options.get("temperature") == 0:  # transformers refuses to sample at zero
            options |= {"do_sample": False, "temperature": None}
        with ExitStack() as stack:
            apply = BatchEdit(self._arms(self.edit())[0], attention_mask)

            def visit(point: Point, found: Any) -> Any:
                if isinstance(found, Tensor):
                    return apply(point, found)
                return type(found)((apply(point, found[0]), *found[1:]))

            for point in apply.points:
                stack.enter_context(hook(network.tap(point), partial(visit, point)))
            return network.module.generate(attention_mask=attention_mask, **options)
