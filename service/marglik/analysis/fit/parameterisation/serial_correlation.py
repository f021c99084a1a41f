"""The axis of cor(residual) under ar1."""

import math
from dataclasses import dataclass

import numpy as np

from marglik.analysis.fit.parameterisation.axes import AxisList
from marglik.design.design import Design
from marglik.model import residual_correlation
from marglik.model.parameter import Parameter
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr

_MIN_REFERENCE_GAP = 0.1  # with a shorter one, cor(residual) could underflow
_START_RANGE = (0.05, 0.95)  # of the correlation at the median gap; outside it the likelihood is nearly flat
_MAX_DISTANCE = 1e5  # the closest rows then have a correlation of 1 - 1e-10


def compute_time_gaps(design: Design) -> np.ndarray:
    """Return the positive differences in time between each subject's consecutive rows."""
    assert design.time is not None
    gaps = np.delete(np.diff(design.time), design.starts[1:-1] - 1)
    return gaps[gaps > 0]


@dataclass(frozen=True)
class SerialCorrelation:
    """Unless all gaps are 1, the coordinate x is defined by |cor|^gap = x^2 / (1 + x^2) at the shortest gap.

    The correlation of the closest rows then goes to 0 as x^2, so that 0 is a stationary point of the likelihood.
    """

    min_gap: float
    median_gap: float
    has_unit_gaps: bool
    may_be_negative: bool  # all gaps are integers, so that cor^gap exists, and some gap is odd

    @staticmethod
    def from_design(design: Design) -> SerialCorrelation:
        gaps = gaps if len(gaps := compute_time_gaps(design)) else np.ones(1)
        is_fractional = residual_correlation.has_fractional_lags(residual_correlation.build_columns("ar1", design))
        may_be_negative = not is_fractional and bool((gaps % 2).any())
        return SerialCorrelation(float(gaps.min()), float(np.median(gaps)), bool((gaps == 1).all()), may_be_negative)

    @property
    def _reference_gap(self) -> float:
        return max(self.min_gap, _MIN_REFERENCE_GAP)

    def to_coordinate(self, magnitude: float) -> float:
        correlation = magnitude**self._reference_gap
        return math.sqrt(correlation / (1 - correlation))

    def add_axis(self, axes: AxisList, parameter: Parameter, value: float) -> Expr:
        if self.has_unit_gaps:
            return axes.add_correlation(parameter, value, -1.0)
        sign = -1.0 if value < 0 and self.may_be_negative else 1.0
        start = float(np.clip(abs(value) ** self.median_gap, *_START_RANGE)) ** (1 / self.median_gap)
        x = axes.add_axis(
            parameter,
            sign * self.to_coordinate(start),
            max_distance=_MAX_DISTANCE,
            period=math.inf,
            has_cusp=self.min_gap < _MIN_REFERENCE_GAP,
            requested_start=None if math.isclose(start, abs(value)) else sign * self.to_coordinate(abs(value)),
        )
        magnitude = sym.where(x, (x * x / (1 + x * x)) ** (1 / self._reference_gap), 0)
        return sym.where(sym.less(x, 0), -magnitude, magnitude) if self.may_be_negative else magnitude
