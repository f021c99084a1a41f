"""All the modes of an integrand in one coordinate, from its values alone.

The search keeps a stack of windows, each a set of equally spaced nodes. The first scans the prior. A window pushes a
finer one on each local maximum that it does not resolve, which also separates modes that lie close together, and a
wider one past an end at which g increases. When the stack is empty, the search continues with

1. a finer scan, if the last one showed many local maxima;
2. windows at the surrogate density's mode, if the rows fit badly;
3. windows further out, until the bound of `tail_bound` is within its share of the tolerance.

Unless a comment derives it, a constant is heuristic: it trades evaluations against the risk of missing a mode.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.lanes import LANES, add_lane_indices, store
from marglik.numerics.memory import Floats, allocate_on_stack, get_pointer
from marglik.quadrature.rules.concave_mode import (
    EMPTY_WINDOW_GROWTH,
    MAX_SEARCH_STEP,
    MODE_CENTRE,
    MODE_LOG_VALUE,
    MODE_SIZE,
    MODE_WIDTH,
    RELATIVE_ROUNDING,
    find_mode,
    is_resolved,
    record_mode,
)
from marglik.quadrature.rules.error_budget import LOG_NEGLIGIBLE, MAX_PLANNING_TOLERANCE, compute_log_tolerance
from marglik.quadrature.rules.state import MAX_MODES, QuadratureState, evaluate_log_integrand
from marglik.quadrature.rules.tail_bound import (
    MAX_WINDOW_NODES,
    TAIL_SHARE,
    compute_log_tail,
    compute_search_radius,
    evaluate_log_prior,
    get_saturated,
    is_poor_fit,
)

# A window's kind. _OPEN_LOW, _OPEN_HIGH and _SCAN may be extended past their low end, their high end and both.
_CLOSED, _OPEN_LOW, _OPEN_HIGH, _SCAN, _FINE_SCAN, _TAIL = range(6)
_MAX_WINDOWS = 256
_STACK_SIZE = 3 * _MAX_WINDOWS  # a window is its centre, its step and its kind
_MAX_ITERATIONS = 8000
_WINDOW_NODES = 16  # except in scans and tails
_SCAN_RADIUS = 8.0  # in prior standard deviations
_ZOOM_FACTOR = 0.25
_LOW_SHIFT, _HIGH_SHIFT = 12, 14  # in steps: an extension of twice the step then overlaps the window by two steps
_TAIL_STEP = 1 / 16  # relative to the distance from 0: continues the step of 0.5 that a scan of 32 nodes has at 8
_TAIL_STEP_COUNT = 5  # by which a tail window's interior nodes extend the searched range

# The first scan's size: smaller if the curvature is reliable, and smaller again if the strip of analyticity is wide.
_SCAN_NODES, _SMOOTH_SCAN_NODES, _WIDE_STRIP_SCAN_NODES, _WIDE_STRIP = MAX_WINDOW_NODES, 32, 16, 2

# Finer scans. More than 2 maxima in the first scan can be the aliases of very many.
_MAX_FIRST_SCAN_MAXIMA, _MIN_NODES_PER_MAXIMUM, _FINE_SCAN_GROWTH, _MAX_FINE_WINDOWS = 2, 8, 4, 64
_FINE_HALF_STEPS = (MAX_WINDOW_NODES - 3) / 2  # adjacent fine windows overlap, so that every node is interior to one
_MIN_COUNTED_CURVATURE = 0.5
_GOLDEN_STEP_RATIO = 0.382  # 1 / (the golden ratio)², which is far from every fraction with a small denominator

# Three windows around a mode of the seed or the surrogate density, with steps of 0.4, 2 and 10 times its width.
_MAX_SEEDS, _SEED_WINDOW_COUNT, _SEED_STEP, _SEED_STEP_RATIO = 8, 3, 0.4, 5

_RESOLVED_CURVATURE = 2  # where the curvature is not reliable: a step of 1.4 standard deviations
_SMOOTH_CURVATURE = 8  # below this, a maximum of the likelihood is within a step of one of the integrand
_MIN_RELATIVE_STEP, _MIN_HIDDEN_RELATIVE_STEP = 1e-10, 1e-6  # the finest zooms, relative to 1 + |node|
_UNRESOLVABLE_DROP = 100  # on both sides, at the finest zoom. A jump has one gentle side
_COMPARISON_SLACK = 1e-9  # relative to a log value; covers the rounding error of a sum over many rows
_SAME_MODE_WIDTH = 0.2  # in steps: a known mode within a step is this maximum, unless it is narrower than this
# A maximum is ignored if, raised by 10 times its curvature, it is still 100 below the highest value.
_PEAK_CURVATURE_FACTOR, _IGNORED_DROP = 10, 100
_EVICTED_DROP = 60  # a mode this far below the highest may be replaced when the list is full
_CUTOFF_MARGIN = 3  # a hidden mode is sought down to this far below the tolerance, in the log
_ASSUMED_LOG_WIDTH = -5  # of the highest node's mode, until it is resolved
# An interval over 0.5 wide whose bound is 8 above its end values gets a window of 12 steps across it.
_WIDE_INTERVAL, _HIDDEN_GAIN, _INTERVAL_STEPS = 0.5, 8, 12


def select_scan_count(has_reliable_curvature: bool, strip_half_width: float) -> int:
    if not has_reliable_curvature:
        return _SCAN_NODES
    return _WIDE_STRIP_SCAN_NODES if _WIDE_STRIP < strip_half_width < math.inf else _SMOOTH_SCAN_NODES


@routine
def _find_mode_slot(modes: Floats, mode_count: int, max_log_value: float) -> int:
    """Return the index for a new mode: the end of the list, that of a negligible mode if it is full, or else -1."""
    if mode_count < MAX_MODES:
        return mode_count
    lowest, log_values = 0, get_pointer(modes, MODE_LOG_VALUE)
    for m in range(MAX_MODES):
        lowest = m if log_values[MODE_SIZE * m] < log_values[MODE_SIZE * lowest] else lowest
    return lowest if log_values[MODE_SIZE * lowest] < max_log_value - _EVICTED_DROP else -1


@inline
def _push_window(stack: Floats, size: int, centre: float, step: float, kind: int) -> int:
    """Return the stack's new size, which exceeds _MAX_WINDOWS if it has overflowed."""
    if size < _MAX_WINDOWS:
        stack[3 * size], stack[3 * size + 1], stack[3 * size + 2] = centre, step, kind
    return size + 1


@inline
def _push_seed(stack: Floats, size: int, seed: Floats) -> int:
    """Push windows at several scales around a mode of another density."""
    for zoom in range(_SEED_WINDOW_COUNT):
        step = seed[MODE_WIDTH] * _SEED_STEP * _SEED_STEP_RATIO**zoom
        size = _push_window(stack, size, seed[MODE_CENTRE], step, _CLOSED)
    return size


@routine
def _push_surrogate_mode(state: QuadratureState, modes: Floats, mode_count: int, stack: Floats) -> int:
    """Fill the empty stack with windows around the surrogate's mode, unless that is within 2 widths of a known mode."""
    seed, context = allocate_on_stack(MODE_SIZE), state.workspace.active_context
    state.workspace.active_context = state.problem.surrogate_context
    is_new = find_mode(state, seed) == 1
    state.workspace.active_context = context
    for m in range(mode_count if is_new else 0):
        mode = get_pointer(modes, MODE_SIZE * m)
        width = min(mode[MODE_WIDTH], _SEED_STEP_RATIO * seed[MODE_WIDTH])
        is_new &= abs(mode[MODE_CENTRE] - seed[MODE_CENTRE]) > 2 * width
    return _push_seed(stack, 0, seed) if is_new else 0


@inline
def _is_local_maximum(values: Floats, k: int, count: int) -> bool:
    return 0 < k < count - 1 and values[k - 1] < values[k] >= values[k + 1]


@routine
def _push_hidden_modes(
    state: QuadratureState,
    nodes: Floats,
    values: Floats,
    priors: Floats,
    count: int,
    cutoff: float,
    stack: Floats,
    size: int,
) -> int:
    """Push windows where the prior's slope can hide a mode above `cutoff` between nodes. Return the stack's size.

    Those are the unresolved maxima of the likelihood alone, including the edge of a plateau, and the wide interval
    with the highest bound max(log likelihood) + max(log prior).
    """
    step, best_index, best_bound = nodes[1] - nodes[0], -1, cutoff
    for k in range(1, count):
        likelihood, previous = values[k] - priors[k], values[k - 1] - priors[k - 1]
        bound = max(likelihood, previous) + max(priors[k], priors[k - 1])
        if step > _WIDE_INTERVAL and bound > max(best_bound, max(values[k], values[k - 1]) + _HIDDEN_GAIN):
            best_index, best_bound = k, bound
        if k == count - 1 or step < _MIN_HIDDEN_RELATIVE_STEP * (1 + abs(nodes[k])) or not likelihood > -math.inf:
            continue
        left, right = likelihood - previous, likelihood - (values[k + 1] - priors[k + 1])
        rounding = RELATIVE_ROUNDING * (abs(values[k]) + abs(priors[k]))
        if not (left >= -rounding and right >= -rounding and left + right > _RESOLVED_CURVATURE + 4 * rounding):
            continue
        if get_saturated(state) + max(priors[k - 1], priors[k], priors[k + 1]) < cutoff:
            continue
        is_refined = _is_local_maximum(values, k, count)  # by the caller, as a maximum of the integrand itself
        for j in (k - 1, k + 1):
            is_refined |= _is_local_maximum(values, j, count) and left + right < _SMOOTH_CURVATURE
        if not is_refined:
            size = _push_window(stack, size, nodes[k], _ZOOM_FACTOR * step, _CLOSED)
    if best_index > 0:
        size = _push_window(stack, size, nodes[best_index] - 0.5 * step, step / _INTERVAL_STEPS, _CLOSED)
    return size


@routine
def _tighten_tail_bounds(
    state: QuadratureState, nodes: Floats, values: Floats, priors: Floats, count: int, tails: Floats
) -> None:
    """Lower the bound on the log likelihood l beyond each boundary B that this window ends at. See `_push_tails`.

    If l is concave and decreases outward at B, the bound is l(B). If each row's term is unimodal, only the rows whose
    maximum lies beyond B can rise. They are further below their maxima at any u inside B, so the bound is
    l(B) + S - l(u).
    """
    max_likelihood = -math.inf
    for k in range(1, count - 1):
        max_likelihood = max(max_likelihood, values[k] - priors[k])
    for side in range(2):
        outer, inner = (count - 1, count - 2) if side else (0, 1)
        likelihood = values[inner] - priors[inner]
        if abs(nodes[inner] - tails[side]) > 0.5 * (nodes[1] - nodes[0]) or not likelihood > -math.inf:
            continue
        rounding = _COMPARISON_SLACK * (1 + abs(values[inner]))
        if state.problem.has_concave_likelihood and values[outer] - priors[outer] < likelihood - rounding:
            tails[2 + side] = min(tails[2 + side], likelihood)
        elif state.problem.has_unimodal_rows and likelihood + rounding < max_likelihood:
            tails[2 + side] = min(tails[2 + side], get_saturated(state) - (max_likelihood - likelihood - rounding))


@routine
def _push_tails(state: QuadratureState, log_mass: float, tails: Floats, stack: Floats) -> int:
    """Fill the empty stack with a window on each side whose tail bound is too large, and set `unsearched_mass`.

    `tails` holds the searched range's two boundaries, then an upper bound on the log likelihood beyond each.
    """
    size, state.result.unsearched_mass = 0, 0.0
    limit = TAIL_SHARE * min(state.workspace.tolerance, MAX_PLANNING_TOLERANCE) * math.exp(-state.options.tail_margin)
    for side in range(2):
        bound = math.exp(tails[2 + side] + compute_log_tail(state, tails[side]) - log_mass)
        if bound > limit:
            step = _TAIL_STEP * abs(tails[side])
            # The window's innermost interior node is the old boundary, and its outermost is the new one.
            size = _push_window(stack, size, tails[side] + (3 * step if side else -2 * step), step, _TAIL)
            tails[side] *= 1 + _TAIL_STEP_COUNT * _TAIL_STEP
        else:
            state.result.unsearched_mass += bound
    return size


@routine
def count_local_maxima(values: Floats, count: int) -> int:
    """Count the distinct local maxima, however low. Many show that the nodes are too far apart to see them all."""
    maximum_count = 0
    for k in range(1, count - 1):
        left, right = values[k] - values[k - 1], values[k] - values[k + 1]
        min_curvature = _MIN_COUNTED_CURVATURE + _COMPARISON_SLACK * abs(values[k])
        maximum_count += left > 0 and right >= 0 and min_curvature < left + right < math.inf
    return maximum_count


@inline
def _count_aliased_maxima(state: QuadratureState, nodes: Floats, values: Floats) -> int:
    """Count the extra maxima at an incommensurate step. The first scan misses a period that divides its own step."""
    step = _GOLDEN_STEP_RATIO * 2 * _SCAN_RADIUS / state.options.univariate_scan_count
    for k in range(0, _WINDOW_NODES, LANES):
        store(nodes, k, step * add_lane_indices(k - (_WINDOW_NODES - 1) / 2))
    evaluate_log_integrand(state, nodes, _WINDOW_NODES, _WINDOW_NODES, values)
    return max(count_local_maxima(values, _WINDOW_NODES) - 1, 0)


@inline
def _get_window_node_count(state: QuadratureState, kind: float) -> int:
    if kind == _SCAN:
        return state.options.univariate_scan_count
    return MAX_WINDOW_NODES if kind == _FINE_SCAN else LANES if kind == _TAIL else _WINDOW_NODES


@inline
def _is_known_mode(modes: Floats, mode_count: int, node: float, step: float) -> bool:
    for m in range(mode_count):
        mode = get_pointer(modes, MODE_SIZE * m)
        if abs(mode[MODE_CENTRE] - node) < step and mode[MODE_WIDTH] > _SAME_MODE_WIDTH * step:
            return True
    return False


@routine
def find_modes(state: QuadratureState, modes: Floats, seed_count: int) -> int:
    """Write the modes to `modes` and return their number, or -1 if there are too many or one cannot be resolved.

    On entry `modes` holds `seed_count` modes of the seed density, which are searched around too.
    """
    problem, scan_step = state.problem, 2 * _SCAN_RADIUS / state.options.univariate_scan_count
    nodes, values = allocate_on_stack(MAX_WINDOW_NODES), allocate_on_stack(MAX_WINDOW_NODES)
    priors, stack, tails = allocate_on_stack(MAX_WINDOW_NODES), allocate_on_stack(_STACK_SIZE), allocate_on_stack(4)
    tails[0], tails[1] = -_SCAN_RADIUS + scan_step, _SCAN_RADIUS - 2 * scan_step  # the first scan's interior nodes
    tails[2] = tails[3] = get_saturated(state)
    size, mode_count, has_surrogate = 0, 0, problem.surrogate_context != 0
    max_log_value, log_mass = -math.inf, -math.inf
    log_cutoff_ratio = compute_log_tolerance(state.workspace.tolerance) - state.options.tail_margin - _CUTOFF_MARGIN
    for m in range(min(seed_count, _MAX_SEEDS)):
        size = _push_seed(stack, size, get_pointer(modes, MODE_SIZE * m))
    size = _push_window(stack, size, 0.0, scan_step, _SCAN)
    fine_count, maximum_count = 1, 0 if problem.has_reliable_curvature else _count_aliased_maxima(state, nodes, values)
    for _ in range(_MAX_ITERATIONS):
        limit = _MAX_FIRST_SCAN_MAXIMA if fine_count == 1 else MAX_WINDOW_NODES * fine_count // _MIN_NODES_PER_MAXIMUM
        if size == 0 and maximum_count > limit:
            fine_count, maximum_count = _FINE_SCAN_GROWTH * fine_count, 0
            if fine_count > _MAX_FINE_WINDOWS:
                return -1
            radius = max(_SCAN_RADIUS, compute_search_radius(state, max_log_value, 0.0))
            fine_step = radius / (_FINE_HALF_STEPS * fine_count)
            for w in range(fine_count):
                size = _push_window(stack, size, radius * ((2 * w + 1) / fine_count - 1), fine_step, _FINE_SCAN)
        if size == 0 and has_surrogate and is_poor_fit(state, max_log_value):
            size, has_surrogate = _push_surrogate_mode(state, modes, mode_count, stack), False
        if size == 0 and mode_count:
            size = _push_tails(state, log_mass, tails, stack)
        if not 0 < size <= _MAX_WINDOWS:
            return -1 if size else mode_count

        size -= 1
        centre, step, kind = stack[3 * size], stack[3 * size + 1], stack[3 * size + 2]
        count = _get_window_node_count(state, kind)
        for k in range(0, count, LANES):
            store(nodes, k, centre + step * add_lane_indices(k - count // 2))
        evaluate_log_integrand(state, nodes, count, count, values)
        for k in range(count):
            max_log_value = max(max_log_value, values[k])
        evaluate_log_prior(state, nodes, count, priors)

        has_mass = log_mass > max_log_value + LOG_NEGLIGIBLE
        cutoff = (log_mass if has_mass else max_log_value + _ASSUMED_LOG_WIDTH) + log_cutoff_ratio
        size = _push_hidden_modes(state, nodes, values, priors, count, cutoff, stack, size)
        if kind in (_SCAN, _TAIL):
            _tighten_tail_bounds(state, nodes, values, priors, count, tails)
        if kind in (_SCAN, _FINE_SCAN):
            maximum_count += count_local_maxima(values, count)
        if max_log_value == -math.inf and kind == _SCAN and step < MAX_SEARCH_STEP:
            size = _push_window(stack, size, 0.0, EMPTY_WINDOW_GROWTH * step, _SCAN)
        if kind in (_SCAN, _OPEN_LOW) and values[0] > values[1]:
            size = _push_window(stack, size, nodes[0] - _LOW_SHIFT * step, 2 * step, _OPEN_LOW)
        if kind in (_SCAN, _OPEN_HIGH) and values[count - 1] > values[count - 2]:
            size = _push_window(stack, size, nodes[count - 1] + _HIGH_SHIFT * step, 2 * step, _OPEN_HIGH)

        for k in range(1, count - 1):
            left, right = values[k] - values[k - 1], values[k] - values[k + 1]
            is_ignored = values[k] + _PEAK_CURVATURE_FACTOR * (left + right) < max_log_value - _IGNORED_DROP
            if not (left > 0 and right >= 0) or is_ignored:
                continue
            if problem.has_reliable_curvature:
                needs_zoom = not is_resolved(values, k, count)
            else:
                needs_zoom = not left + right <= _RESOLVED_CURVATURE
            if needs_zoom and step > _MIN_RELATIVE_STEP * (1 + abs(nodes[k])):
                size = _push_window(stack, size, nodes[k], _ZOOM_FACTOR * step, _CLOSED)
            elif needs_zoom and min(left, right) > _UNRESOLVABLE_DROP:
                return -1
            elif not _is_known_mode(modes, mode_count, nodes[k], step):
                slot = _find_mode_slot(modes, mode_count, max_log_value)
                if slot < 0:
                    return -1
                mode = get_pointer(modes, MODE_SIZE * slot)
                record_mode(mode, values, k, nodes[k], step)
                mode_count = max(mode_count, slot + 1)
                log_mass = max(log_mass, values[k] + math.log(2 * mode[MODE_WIDTH]))
    return -1
