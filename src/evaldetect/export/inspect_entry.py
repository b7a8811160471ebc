"""Registers the `evaldetect/` provider. Inspect imports this whenever it starts, so it is light."""

from inspect_ai.model import ModelAPI, modelapi

lazy from evaldetect.export.inspect_provider import EditedModelAPI


@modelapi(name="evaldetect")
def evaldetect() -> type[ModelAPI]:
    return EditedModelAPI
