"""Conversion of a MarglikError to an HTTP problem document (RFC 9457)."""

from http import HTTPStatus
from typing import Any

import msgspec
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.responses import Response

from marglik.errors import MarglikError

MEDIA_TYPE = "application/problem+json"

_STATUS = {"unauthorized": 401, "not_found": 404, "too_large": 413, "busy": 503, "deadline_exceeded": 503}
_HEADERS = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "busy": {"Retry-After": "1"}}
_MESSAGE_OVERRIDES = {
    "extra_forbidden": "there is no such field; /docs lists them",
    "missing": "this field is needed, and may not be empty",
    "model_type": "this must be an object",
    "dict_type": "this must be an object",
}
_MAX_FIELD_ERRORS = 20


class InvalidFieldsError(MarglikError):
    """A request that fails schema validation, with one entry for each invalid field."""

    def __init__(self, error: ValidationError) -> None:
        self.field_errors = [
            _describe_field_error(details) for details in error.errors(include_url=False)[:_MAX_FIELD_ERRORS]
        ]
        super().__init__("invalid_request", " ".join(field_error["detail"] for field_error in self.field_errors))


def _describe_field_error(error: ErrorDetails) -> dict[str, str]:
    segments = [str(segment) for segment in error["loc"]]
    message = _MESSAGE_OVERRIDES.get(error["type"], error["msg"].removeprefix("Value error, "))
    return {
        "pointer": "".join("/" + segment.replace("~", "~0").replace("/", "~1") for segment in segments),
        "detail": f"{'.'.join(segments) or 'The request'}: {message}.",
    }


def build_problem(status: int, code: str, detail: str, field_errors: list[dict[str, str]]) -> dict[str, Any]:
    title = HTTPStatus(status).phrase
    return dict(type="about:blank", title=title, status=status, code=code, detail=detail, errors=field_errors)


def convert_to_problem(error: MarglikError) -> dict[str, Any]:
    field_error = {"pointer": error.pointer, "detail": error.detail}
    field_errors = error.field_errors if isinstance(error, InvalidFieldsError) else [field_error]
    return build_problem(_STATUS.get(error.code, 422), error.code, error.detail, field_errors)


class ProblemResponse(Response):
    media_type = MEDIA_TYPE

    def __init__(self, problem: dict[str, Any]) -> None:
        super().__init__(msgspec.json.encode(problem), problem["status"], _HEADERS.get(problem["code"]))
