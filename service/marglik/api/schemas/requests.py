"""The fields that all operations share: `data`, `model` and `parameters`."""

from typing import Annotated

from pydantic import Field

from marglik.api.schemas.data import Data
from marglik.fields import Number, RequestModel
from marglik.language.spec import ModelSpec

Parameters = Annotated[
    dict[str, Number],
    Field(default_factory=dict, description="Name -> value, with the names that `/v1/model` lists."),
]
Confidence = Annotated[Number, Field(gt=0, lt=1, description="The level of the intervals.")]


class ModelRequest(RequestModel):
    """A table and a model of it."""

    data: Data
    model: ModelSpec


class EvaluationRequest(ModelRequest):
    parameters: Parameters
