"""The declaration of one named parameter."""

import math
from dataclasses import dataclass
from typing import Literal

from marglik.numerics.symbolic import Expr, symbol

ParameterKind = Literal["coefficient", "threshold", "sd", "var", "cor", "cov", "positive"]


@dataclass(frozen=True)
class Parameter:
    name: str
    description: str
    kind: ParameterKind = "coefficient"
    minimum: float = -math.inf
    maximum: float = math.inf
    has_strict_bounds: bool = False  # `minimum` and `maximum` are excluded
    # What it means, and what to do, if a fit finds the likelihood's supremum at infinity, or at 0.
    divergence_advice: str = ""
    zero_advice: str = ""

    @property
    def symbol(self) -> Expr:
        return symbol("parameter", self.name)

    def is_within_bounds(self, value: float) -> bool:
        if self.has_strict_bounds:
            return self.minimum < value < self.maximum
        return self.minimum <= value <= self.maximum

    def describe_bounds(self) -> str:
        """Return a phrase for an error message, such as "at least 0" or "strictly between -1 and 1"."""
        if self.maximum < math.inf:
            return f"{'strictly ' if self.has_strict_bounds else ''}between {self.minimum:g} and {self.maximum:g}"
        return f"{'above' if self.has_strict_bounds else 'at least'} {self.minimum:g}"


def declare_positive(name: str, description: str, divergence_advice: str = "", *, zero_advice: str = "") -> Parameter:
    return Parameter(name, description, "positive", 0.0, math.inf, True, divergence_advice, zero_advice)


def declare_standard_deviation(name: str, description: str, *, strict: bool = False) -> Parameter:
    return Parameter(name, description, "sd", 0.0, has_strict_bounds=strict)


def declare_correlation(name: str, description: str, *, strict: bool = False) -> Parameter:
    return Parameter(name, description, "cor", -1.0, 1.0, has_strict_bounds=strict)
