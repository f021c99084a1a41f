"""The mode of a log-concave integrand in one coordinate, from its values alone.

A window of LANES equally spaced nodes moves towards the maximum, and shrinks until it resolves it. The parabola through
the highest node and its neighbours then gives the centre and the width: with step h and drops a and b to the left and
the right, the centre is h (a - b) / (2 (a + b)) from that node, and the width is h / sqrt(a + b).

The constants are heuristic. They trade evaluations here against the quality of a rule's first grid.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.lanes import (
    LANES,
    add_lane_indices,
    load,
    reduce_max,
    rotate_left,
    rotate_right,
    select,
    sqrt,
    store,
    vector_max,
)
from marglik.numerics.memory import Floats, get_pointer
from marglik.quadrature.rules.state import QuadratureState, evaluate_log_integrand

MODE_WIDTH, MODE_CENTRE, MODE_LOG_VALUE, MODE_SIZE = range(4)  # an affine transform in one dimension
RELATIVE_ROUNDING = 1e-12  # a difference of log values below this fraction of them may be rounding error
MAX_SEARCH_STEP, EMPTY_WINDOW_GROWTH = 1e7, 4  # a window in which the integrand is 0 is widened up to this step

_MAX_ITERATIONS = 400
_MIDDLE_LANE = (LANES - 1) / 2
_INITIAL_STEP = 0.7  # the first window spans ±2.45 prior standard deviations
_WINDOW_SHIFT = 5  # in steps, past a maximum at the window's end, which the next window of twice the step still covers
_ZOOM_FACTOR = 0.3  # 7 new steps cover the 2 old ones that bracket the mode
_MIN_RELATIVE_STEP = 1e-13  # a few hundred times the spacing of doubles
_RESOLVED_CURVATURE = 8  # a step of 2.8 standard deviations
_MIN_CURVATURE, _MAX_CURVATURE = 0.01, 100.0  # a recorded width is between 10 steps and a tenth of one


@inline
def is_resolved(values: Floats, k: int, count: int) -> bool:
    """Return whether the curvature at node k is small, or else within a factor of 2 of its neighbour's."""
    curvature, j = 2 * values[k] - values[k - 1] - values[k + 1], k + 1 if k + 2 < count else k - 1
    if curvature <= _RESOLVED_CURVATURE + RELATIVE_ROUNDING * abs(values[k]):
        return True
    return curvature < _MAX_CURVATURE and 0.5 < (2 * values[j] - values[j - 1] - values[j + 1]) / curvature < 2


@inline
def record_mode(mode: Floats, values: Floats, k: int, node: float, step: float) -> None:
    """Fit `mode` to the local maximum values[k], which is at `node`."""
    left, right = values[k] - values[k - 1], values[k] - values[k + 1]
    shift = 0.5 * step * (left - right) / (left + right) if left + right < math.inf else 0.0
    mode[MODE_WIDTH] = step / math.sqrt(min(max(left + right, _MIN_CURVATURE), _MAX_CURVATURE))
    mode[MODE_CENTRE], mode[MODE_LOG_VALUE] = node + shift, values[k]


@routine
def find_mode(state: QuadratureState, mode: Floats) -> int:
    """Return 1 if the mode was found, 0 if the integrand is 0 at every node, and -1 if the search failed.

    The last window stays in the workspace's buffer, for `bound_support`.
    """
    nodes, values = state.workspace.buffer, get_pointer(state.workspace.buffer, LANES)
    centre, step = 0.0, _INITIAL_STEP
    for _ in range(_MAX_ITERATIONS):
        store(nodes, 0, centre + step * add_lane_indices(-_MIDDLE_LANE))
        evaluate_log_integrand(state, nodes, LANES, LANES, values)
        max_log_value = reduce_max(load(values, 0))
        k = int(-reduce_max(select(load(values, 0) == max_log_value, -add_lane_indices(0), -LANES)))  # branch-free
        centre += step * (k - _MIDDLE_LANE)
        if max_log_value == -math.inf:
            if step > MAX_SEARCH_STEP:
                return 0
            centre, step = 0.0, EMPTY_WINDOW_GROWTH * step
        elif k == 0 or k == LANES - 1:
            centre, step = centre + math.copysign(_WINDOW_SHIFT * step, k - _MIDDLE_LANE), 2 * step
        elif is_resolved(values, k, LANES):
            record_mode(mode, values, k, centre, step)
            return 1
        elif step < _MIN_RELATIVE_STEP * abs(centre):
            break
        else:
            step *= _ZOOM_FACTOR
    return -1


@inline
def bound_support(state: QuadratureState, cutoff: float) -> tuple[float, float]:
    """Return a range outside which g < `cutoff`. Requires a standard normal prior, and `find_mode`'s last window.

    Since g'' <= -1, beyond two adjacent nodes g lies below the parabola of second derivative -1 through both. Each
    pair gives a bound, and the tightest is returned.
    """
    buffer = state.workspace.buffer
    nodes, values, step = load(buffer, 0), load(buffer, LANES), buffer[1] - buffer[0]
    excess = 2.0 * vector_max(values - cutoff, 0.0)
    left_slope = (values - rotate_left(values)) * (1 / step) - 0.5 * step
    right_slope = (values - rotate_right(values)) * (1 / step) - 0.5 * step
    lane = add_lane_indices(0)
    low = select(lane < LANES - 1, nodes - left_slope - sqrt(left_slope * left_slope + excess), -math.inf)
    high = select(lane > 0, nodes + right_slope + sqrt(right_slope * right_slope + excess), math.inf)
    return reduce_max(vector_max(low, -math.inf)), -reduce_max(vector_max(-high, -math.inf))
