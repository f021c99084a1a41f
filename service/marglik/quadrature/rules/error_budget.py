"""How a group's tolerance is divided, and the thresholds below which mass is neglected."""

import math

from marglik.numerics.compiled import inline
from marglik.quadrature.rules.state import QuadratureState

# The inner layer's integrals share this fraction of a tolerance. Heuristic: it trades inner nodes for outer ones.
INNER_TOLERANCE_SHARE = 0.4
# Steps and cutoffs are never derived from a looser tolerance: the error estimates assume a resolved integrand.
MAX_PLANNING_TOLERANCE = 0.01
LOG_NEGLIGIBLE = -30.0  # exp(-30) is 1e-13, which is near the rounding error of a sum of weights
LOG_UNDERFLOW = -700.0  # exp(-700) is still a normal double; smaller weights are stored as 0
NARROW_MODE_WIDTH = 0.3  # in prior standard deviations; see `compute_extra_cutoff`. Heuristic
_MIN_TOLERANCE_OVER_ROUNDING = 3  # an error estimate is itself rounded, so refining below this would not end


@inline
def compute_log_tolerance(tolerance: float) -> float:
    return math.log(min(tolerance, MAX_PLANNING_TOLERANCE))


@inline
def compute_extra_cutoff(state: QuadratureState, width: float) -> float:
    """Return how much lower, in the log, the tails must be cut for the derivatives under a mode of this `width`.

    A derivative of order k is a posterior mean of terms of size width^-k that nearly cancel, which magnifies the
    truncation error by that factor.
    """
    return state.options.derivative_order * max(math.log(NARROW_MODE_WIDTH / width), 0.0)


@inline
def get_rule_tolerance(state: QuadratureState) -> float:
    """Return what is left of the tolerance after the inner integrals, rounding and the unsearched tails."""
    result, workspace = state.result, state.workspace
    share = workspace.tolerance * (1 - INNER_TOLERANCE_SHARE if state.problem.inner_state else 1.0)
    floor = _MIN_TOLERANCE_OVER_ROUNDING * (result.rounding_error + workspace.inner.rounding_error)
    return max(share - result.rounding_error - result.unsearched_mass, floor)
