"""Generation of JSON Schema in the subset that every supported client generator accepts."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from marglik.api.schemas.common import ReplyModel

_REFERENCE = "#/components/schemas/{model}"


class _PortableSchemaGenerator(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # an optional field is left out, not null

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        is_scalar = isinstance(schema.get("default"), str | int | float)
        return super().default_schema(schema) if is_scalar else self.generate_inner(schema["schema"])

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return super().float_schema(schema) | {"format": "double"}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return super().int_schema(schema) | {"format": "int64"}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        json_schema = super().model_schema(schema)
        if issubclass(schema["cls"], ReplyModel):
            del json_schema["additionalProperties"]  # replies may gain fields without breaking older clients
        else:
            for field in json_schema["properties"].values():
                _rewrite_typed_map(field.get("items", field))
        return json_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _rewrite_typed_map(schema: JsonSchemaValue) -> None:
    # The generated R client requires strings as the values of `additionalProperties`. `patternProperties` is equivalent
    # for a validator, and generators treat it as a free-form object.
    if isinstance(values := schema.pop("additionalProperties", None), dict):
        schema["patternProperties"] = {"^": values}


def build_component_schemas(models: Iterable[type[BaseModel]]) -> dict[str, Any]:
    """Return the schemas of `models` and of the models that they contain, by name."""
    inputs = [(model, "validation") for model in dict.fromkeys(models)]
    return models_json_schema(inputs, ref_template=_REFERENCE, schema_generator=_PortableSchemaGenerator)[1]["$defs"]  # type: ignore[arg-type]


def build_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}
