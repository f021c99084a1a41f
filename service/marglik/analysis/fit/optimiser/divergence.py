"""Tests for a supremum at infinity."""

from collections.abc import Sequence

import numpy as np

from marglik.analysis.fit.optimiser.failures import DivergenceError
from marglik.analysis.fit.optimiser.objective import Axis, Iterate
from marglik.analysis.fit.optimiser.quadratic_model import solve_trust_region_subproblem

# Heuristics, in the axes' units. Looser ones would refuse a distant maximum, and stricter ones report a point on an
# asymptote. On the asymptote -exp(-k x), Newton's step is 1 / k however small the gradient; at a maximum it vanishes.
_ASYMPTOTE_MIN_STEP, _ASYMPTOTE_MIN_DISTANCE, _ASYMPTOTE_MAX_GRADIENT = 0.05, 6, 1e-3
# An unbounded objective still has a steep slope where rounding stops the search.
_UNBOUNDED_MIN_GRADIENT, _UNBOUNDED_MIN_DISTANCE_SHARE = 0.5, 0.4


class DivergenceTest:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self._origin = np.array([axis.start for axis in axes])
        self._max_distances = np.array([axis.max_distance for axis in axes])

    def check_distance(self, point: np.ndarray) -> None:
        """Raise `DivergenceError` if `point` is beyond some axis's `max_distance`."""
        if (is_diverging := np.abs(point - self._origin) > self._max_distances).any():
            raise DivergenceError(point, is_diverging)

    def check_final_iterate(self, iterate: Iterate, information: np.ndarray) -> None:
        """Raise `DivergenceError` if the search stopped on an asymptote, or on an unbounded slope."""
        gradient, offset = iterate.gradient, iterate.point - self._origin
        step = solve_trust_region_subproblem(gradient, information, 1.0).vector
        is_asymptotic = (np.abs(step) > _ASYMPTOTE_MIN_STEP) & (np.abs(gradient) < _ASYMPTOTE_MAX_GRADIENT)
        is_asymptotic &= np.abs(offset) > _ASYMPTOTE_MIN_DISTANCE
        is_unbounded = gradient * np.sign(offset) > _UNBOUNDED_MIN_GRADIENT
        is_unbounded &= np.abs(offset) > _UNBOUNDED_MIN_DISTANCE_SHARE * self._max_distances
        if (is_diverging := is_asymptotic | is_unbounded).any():
            raise DivergenceError(iterate.point, is_diverging)
