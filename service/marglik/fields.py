"""The base class of request objects, and coercions for the forms that R's JSON writers produce."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, model_validator


def _as_list(value: Any) -> Any:
    """Wrap a single value in a list."""
    return [value] if isinstance(value, str | int | float | dict) else value


def _as_text(value: Any) -> Any:
    """Convert a number or a boolean to the text that it has in a table's cell."""
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).removesuffix(".0") if isinstance(value, int | float) else value


def _drop_absent_entries(value: Any) -> Any:
    return {key: entry for key, entry in value.items() if not _is_empty(entry)} if isinstance(value, dict) else value


T = TypeVar("T")  # a `type` statement would add a named component to the OpenAPI document
ListOf = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_as_list)]
OptionsByName = Annotated[dict[str, T], BeforeValidator(_drop_absent_entries)]
Text = Annotated[str, BeforeValidator(_as_text)]
Number = Annotated[float, Strict()]  # neither true nor "1.5"


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_absent_fields(cls, fields: Any) -> Any:
        # R writes NULL as null or {}, and an empty list() as [].
        if not isinstance(fields, dict):
            return fields
        known_fields = cls.__pydantic_fields__
        return {name: value for name, value in fields.items() if name not in known_fields or not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)
