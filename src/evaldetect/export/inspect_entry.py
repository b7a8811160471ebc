"""Registers the `evaldetect/` provider. Inspect imports this whenever it starts, so it is light."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="evaldetect")
def evaldetect() -> type[ModelAPI]:
    from evaldetect.export.inspect_provider import EditedModelAPI

    return EditedModelAPI
