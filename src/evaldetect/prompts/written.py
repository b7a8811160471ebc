"""Settings that users write by hand, whose errors name the place and the fix."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from evaldetect.errors import InputError
from evaldetect.prompts.problems import unknown


class Written(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return given

    @classmethod
    def checked(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            place = " ".join(str(n + 1) if isinstance(n, int) else n for n in first["loc"])
            message = first["msg"].removeprefix("Value error, ").rstrip(".")
            raise InputError(f"{f'In {place}: ' * bool(place)}{message}.") from None
