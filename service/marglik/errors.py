"""The errors that replace a result, and the findings that accompany one."""

from dataclasses import dataclass
from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "invalid_formula",
    "invalid_data",
    "invalid_parameters",
    "unsupported_model",
    "tolerance_not_met",
    "zero_likelihood",
    "integral_diverges",
    "no_finite_estimate",
    "not_identified",
    "not_converged",
    "unauthorized",
    "not_found",
    "too_large",
    "busy",
    "deadline_exceeded",
]


class MarglikError(Exception):
    """An expected failure, returned to the client. `pointer` is the JSON pointer of the field that caused it."""

    def __init__(self, code: ErrorCode, detail: str, pointer: str = "") -> None:
        super().__init__(code, detail, pointer)
        self.code, self.detail, self.pointer = code, detail, pointer

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class Finding:
    """A warning or remark about a result that is numerically correct."""

    code: str
    detail: str
    subjects: tuple[str, ...] = ()
