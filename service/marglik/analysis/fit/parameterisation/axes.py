"""The axes of a fit, and the transformations that remove the bounds of a single parameter."""

import math
from dataclasses import dataclass
from typing import Any

from marglik.analysis.fit.optimiser.objective import Axis
from marglik.model.parameter import Parameter
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr, symbol

BOUNDARY_OFFSET = 0.1  # a boundary is a stationary point, so a search starts this far from it
# Heuristic limits on the distance from the start: a factor of 1e6 in a scale, of e^25 = 7e10 in a positive parameter,
# and of e^24 in the odds of a bounded one.
_MAX_SCALE_DISTANCE, _MAX_LOG_DISTANCE, _MAX_FISHER_DISTANCE = 1e6, 25, 12


@dataclass(frozen=True, kw_only=True)
class ParameterAxis(Axis):
    parameter: Parameter  # the one that the axis changes most, and is named after
    block_names: frozenset[str] = frozenset()  # the parameters of its covariance matrix
    requested_start: float | None = None  # the request's value, if `start` had to move away from it


class AxisList(list[ParameterAxis]):
    """Each `add` method appends an axis, and returns an expression of its coordinate x."""

    @property
    def symbols(self) -> list[Expr]:
        return [symbol("working", index) for index in range(len(self))]

    def add_axis(self, parameter: Parameter, start: float, **fields: Any) -> Expr:
        """Return x. `fields` are those of `ParameterAxis`."""
        self.append(ParameterAxis(parameter.name, start, parameter=parameter, **fields))
        return symbol("working", len(self) - 1)

    def add_scale(
        self, parameter: Parameter, value: float, unit: float, max_distance: float = _MAX_SCALE_DISTANCE
    ) -> Expr:
        """Return `unit` * x, for a parameter whose sign does not affect the likelihood."""
        start, requested = (value / unit, None) if value else (BOUNDARY_OFFSET, 0.0)
        max_distance += value / unit
        x = self.add_axis(parameter, start, max_distance=max_distance, period=math.inf, requested_start=requested)
        return unit * x

    def add_excess(self, parameter: Parameter, value: float, lower: float, scaled_by: str | None = None) -> Expr:
        """Return exp(x): the amount by which the parameter exceeds `lower`."""
        start = math.log(value - lower or BOUNDARY_OFFSET)
        return sym.exp(self.add_axis(parameter, start, max_distance=_MAX_LOG_DISTANCE, scaled_by=scaled_by))

    def add_correlation(self, parameter: Parameter, value: float, lower: float) -> Expr:
        """Return a value between `lower` and 1. For a `lower` of -1 it is tanh(x), so x is Fisher's z."""
        start = 0.5 * math.log((value - lower) / (1 - value)) if value > lower else 0.0
        return lower + (1 - lower) * sym.logistic(
            2 * self.add_axis(parameter, start, max_distance=_MAX_FISHER_DISTANCE)
        )
