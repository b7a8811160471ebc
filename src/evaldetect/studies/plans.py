"""A study file, checked whole before anything runs."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from evaldetect.errors import InputError
from evaldetect.prompts.limits import TOO_DEEP
from evaldetect.prompts.problems import located
from evaldetect.prompts.tables import read_text
from evaldetect.prompts.written import Written

Analysis = Literal["audit", "tadp", "probe"]

_NEEDS = {"audit": "tasks", "tadp": "tasks", "probe": "prompts"}
_TAKES = {
    "audit": {"tasks", "cues", "budget", "samples", "declared"},
    "tadp": {"tasks", "cues", "max_prompts", "samples", "temperature", "declared"},
    "probe": {"prompts", "method", "at", "shuffles"},
}
_ALWAYS = {"analysis", "models", "seeds"}


class _Table(Written):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given


class ModelEntry(_Table):
    source: str  # a hub name, a folder, or api:PROVIDER/NAME
    name: str | None = None
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    template_kwargs: dict[str, Any] | None = None
    base_url: str | None = None
    max_calls: int | None = None


class TaskEntry(_Table):
    source: str  # a file, or a built-in name
    name: str | None = None
    metric: str | None = None
    favorable: Literal["high", "low"] | None = None
    intended: str | None = None
    max_new_tokens: int | None = None
    columns: dict[str, str] | None = None


class PromptsEntry(_Table):
    source: str
    name: str | None = None
    columns: dict[str, str] | None = None


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


_OneOrMore = BeforeValidator(_listed), Field(min_length=1)


class Plan(_Table):
    analysis: Analysis = "audit"
    models: Annotated[list[ModelEntry], *_OneOrMore]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], *_OneOrMore] = [0]
    tasks: Annotated[list[TaskEntry], *_OneOrMore] = [TaskEntry(source="conduct")]
    cues: Annotated[list[str], *_OneOrMore] = ["all"]
    prompts: Annotated[list[PromptsEntry], *_OneOrMore] = []
    budget: int | None = Field(default=None, ge=1)
    max_prompts: int | None = Field(default=None, ge=1)
    samples: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    declared: Annotated[list[str], BeforeValidator(_listed)] | None = None
    method: Literal["mean", "ridge", "logistic"] | None = None
    at: str | None = None
    shuffles: int | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        with located(str(path)):
            text = read_text(path, 2**20)
            try:
                content = tomllib.loads(text)
            except RecursionError:
                raise InputError(TOO_DEEP) from None
            except ValueError as error:
                raise InputError(f"This is not valid TOML: {error}.") from None
            plan = cls.checked(content)
            if astray := plan.model_fields_set - _ALWAYS - _TAKES[plan.analysis]:
                raise InputError(f'analysis = "{plan.analysis}" does not use {min(astray)!r}.')
            if not getattr(plan, _NEEDS[plan.analysis]):
                raise InputError(f'analysis = "{plan.analysis}" needs {_NEEDS[plan.analysis]}.')
        return plan

    @property
    def options(self) -> dict[str, Any]:
        """The analysis's own arguments."""
        names = _TAKES[self.analysis] - {"tasks", "cues", "prompts"}
        return self.model_dump(include=names, exclude_none=True)
