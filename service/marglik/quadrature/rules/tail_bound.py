"""An upper bound on the mass outside the searched region.

The conditional log likelihood never exceeds its saturated value S, at which each row has its own best mean. So the
integral over a region A is at most exp(S) P(A), where P is the prior.
"""

import math

from marglik.numerics import special
from marglik.numerics.compiled import inline, routine
from marglik.numerics.constants import HALF_LOG_2PI
from marglik.numerics.lanes import LANES, add_lane_indices, load, store
from marglik.numerics.memory import Floats, allocate_on_stack, call_address, get_address
from marglik.quadrature.rules.state import QuadratureState, sinh

# Share of the tolerance for each unsearched tail. The trapezoid rule plans for 0.9 of it, so two cost no nodes.
TAIL_SHARE = 0.04
MAX_WINDOW_NODES = 64  # the most that `evaluate_log_prior` takes
# Under the model, S minus the log integrand at the mode is about (rows + 3 * dimension) / 2. This constant plus the
# row count is more than 4 standard deviations above that for up to three effects.
_POOR_FIT_DEFICIT = 12.0
_RADIUS_SAFETY = 1.1  # keeps a mode at the bound inside the scan
_RELATIVE_DIFFERENCE_STEP, _MIN_SLOPE = 0.01, 1e-300  # for the slope of the log prior


@inline
def get_saturated(state: QuadratureState) -> float:
    """Return S for the current group, or 0 if the integrand declares none."""
    return state.problem.saturated[state.workspace.group] if get_address(state.problem.saturated) else 0.0


@inline
def is_poor_fit(state: QuadratureState, max_log_value: float) -> bool:
    """Return whether `max_log_value` is further below S than residual noise explains."""
    problem, group = state.problem, state.workspace.group
    if not get_address(problem.saturated):
        return False
    return problem.saturated[group] - max_log_value > _POOR_FIT_DEFICIT + problem.row_counts[group]


@inline
def compute_search_radius(state: QuadratureState, max_log_value: float, min_deficit: float) -> float:
    """Return the radius beyond which g < `max_log_value` under a standard normal prior, since g <= S - radius² / 2.

    Returns 0 for other priors, and if the deficit S - max_log_value is at most `min_deficit`.
    """
    deficit = get_saturated(state) - max_log_value
    is_needed = state.problem.has_normal_prior and min_deficit < deficit < math.inf
    return _RADIUS_SAFETY * math.sqrt(2 * deficit) if is_needed else 0.0


@routine
def evaluate_log_prior(state: QuadratureState, nodes: Floats, count: int, out: Floats) -> None:
    """Write the log prior of one coordinate to `out`, including the Jacobian of a heavy-tailed coordinate."""
    problem, effects = state.problem, allocate_on_stack(MAX_WINDOW_NODES)
    for k in range(0, count, LANES):
        store(effects, k, sinh(load(nodes, k)) if problem.is_heavy_tailed else load(nodes, k))
        store(out, k, -0.5 * load(nodes, k) * load(nodes, k) - HALF_LOG_2PI)
    if problem.prior:
        call_address(problem.prior, (problem.prior_context, get_address(state), effects, count, count, out))
    for k in range(0, count if problem.is_heavy_tailed else 0, LANES):
        store(out, k, load(out, k) + 0.5 * special.log(1.0 + load(effects, k) * load(effects, k)))


@routine
def compute_log_tail(state: QuadratureState, boundary: float) -> float:
    """Bound the log prior probability beyond `boundary` by density / |slope of the log density| (Mills's ratio)."""
    nodes, log_priors, step = allocate_on_stack(LANES), allocate_on_stack(LANES), _RELATIVE_DIFFERENCE_STEP * boundary
    store(nodes, 0, boundary - step * add_lane_indices(0))
    evaluate_log_prior(state, nodes, LANES, log_priors)
    if not log_priors[0] > -math.inf:
        return -math.inf
    return min(log_priors[0] - math.log(max((log_priors[1] - log_priors[0]) / abs(step), _MIN_SLOPE)), 0.0)
