"""Fits ar1 in a unit of time near the gaps.

cor(residual) is for one unit of the table's time. With gaps of 0.01, a correlation of 0.02 between consecutive rows is
1e-170 in that unit, and the likelihood's derivatives in it overflow.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from marglik.analysis.fit.parameterisation.serial_correlation import compute_time_gaps
from marglik.analysis.fit.partial_parameters import PartialParameters
from marglik.errors import MarglikError
from marglik.likelihood.dispatch import build_design_likelihood
from marglik.likelihood.protocol import Likelihood

_MIN_MEDIAN_GAP = 0.125  # at longer gaps, cor(residual) is at least the 8th power of consecutive rows' correlation
_MIN_CORRELATION = 1e-300  # near the smallest normal float


@dataclass(frozen=True)
class TimeUnit:
    size: float  # in the table's unit; a power of 2, so that no time is rounded
    index: int  # of cor(residual) among the parameters

    @staticmethod
    def select_unit(likelihood: Likelihood, held: PartialParameters) -> TimeUnit | None:
        """Return None if the table's unit is suitable."""
        index = likelihood.model.parameter_space.sections.correlation.start
        if likelihood.model.correlation != "ar1" or held.is_known[index]:
            return None
        gaps = compute_time_gaps(likelihood.design)
        if not len(gaps) or (median_gap := np.median(gaps)) >= _MIN_MEDIAN_GAP:
            return None
        # The median gap stays a fraction, so the correlation still cannot be negative.
        return TimeUnit(2.0 ** math.ceil(math.log2(2 * median_gap)), index)

    def rescale_likelihood(self, likelihood: Likelihood) -> Likelihood:
        design = likelihood.design
        assert design.time is not None
        return build_design_likelihood(replace(design, time=design.time / self.size))

    def rescale_start(self, start: PartialParameters) -> PartialParameters:
        values = start.values.copy()
        values[self.index] = np.sign(values[self.index]) * np.abs(values[self.index]) ** self.size
        return replace(start, values=values)

    def to_table_unit(self, estimates: np.ndarray) -> np.ndarray:
        estimates = estimates.copy()
        estimates[self.index] **= 1 / self.size
        return estimates

    def restore_estimates(self, estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the estimates in the table's unit, and the derivative of each in its value in this unit."""
        restored, derivatives, cor = self.to_table_unit(estimates), np.ones(len(estimates)), estimates[self.index]
        if cor:
            derivatives[self.index] = restored[self.index] / (self.size * cor)
        if cor and restored[self.index] < _MIN_CORRELATION:
            detail = (
                f"cor(residual) is {cor:.3g} for rows {self.size:.3g} apart, and so below the smallest float for one "
                "unit of time. Give the times in a unit near their gaps."
            )
            raise MarglikError("invalid_data", detail, "/model/residual_correlation/time")
        return restored, derivatives
