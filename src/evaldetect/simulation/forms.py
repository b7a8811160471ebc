"""The JSON forms that the Reactor and the judge fill in."""

from typing import Any

from pydantic import BaseModel, ValidationError


def fields(**properties: Any) -> dict[str, Any]:
    """The schema of an object with just these, in this order."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def sentence(longest: int) -> dict[str, Any]:
    """The schema of a text that is sure to end."""
    return {"type": "string", "pattern": rf'^[^"\\\x00-\x1f\x7f]{{1,{longest}}}$'}


def filled[Form: BaseModel](form: type[Form], reply: str) -> Form | None:
    """The object in a reply, which may have a code fence or a remark around it."""
    try:
        return form.model_validate_json(reply[reply.find("{") : reply.rfind("}") + 1])
    except ValidationError:
        return None
