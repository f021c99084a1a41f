"""The trapezoid rule in one coordinate: I ≈ h Σ exp(g(origin + k h)).

It converges geometrically for an integrand that is analytic in a strip (Trefethen and Weideman 2014). The grid is
extended until both tails are below the cutoff. Then h is halved, reusing every node, until the estimate of `aliasing`
plus the truncated tails meets the tolerance.
"""

import math

import numpy as np

from marglik.numerics import special
from marglik.numerics.compiled import inline, routine
from marglik.numerics.lanes import (
    LANES,
    add_lane_indices,
    broadcast,
    load,
    reduce_max,
    reduce_sum,
    round_up_to_lanes,
    select,
    store,
    vector_max,
)
from marglik.numerics.memory import Floats, allocate_on_stack, get_pointer
from marglik.quadrature.rules.aliasing import (
    compute_extrapolation_factor,
    compute_initial_step,
    compute_log_precision,
    estimate_nyquist_amplitude,
    weight_curvature,
)
from marglik.quadrature.rules.concave_mode import MODE_CENTRE, MODE_LOG_VALUE, MODE_WIDTH, bound_support
from marglik.quadrature.rules.error_budget import (
    LOG_UNDERFLOW,
    MAX_PLANNING_TOLERANCE,
    NARROW_MODE_WIDTH,
    compute_extra_cutoff,
    get_rule_tolerance,
)
from marglik.quadrature.rules.state import (
    CONCAVE,
    MAX_TRAPEZOID_NODES,
    QuadratureState,
    evaluate_log_integrand,
    is_storing_nodes,
    store_nodes,
    store_weights,
)

_BATCH_NODES = 64
_SIGNS = np.tile([1.0, -1.0], LANES // 2)

# The tails are cut at tolerance / 4 of the largest weight, and charged as 3 nodes at that cutoff.
_CUTOFF_SAFETY, _TAIL_NODE_COUNT = 4, 3
# A tail that is not log-concave may rise again, so it is cut this much lower in the log. Heuristic.
_NOT_CONCAVE_CUTOFF, _UNRELIABLE_CURVATURE_CUTOFF = 1.5, 5.0
_TRIM_MARGIN, _STORE_MARGIN = 2, 4  # nodes this far below the cutoff are dropped before halving, or are not stored

# The first grid. Heuristic: these trade its size against the chance of a second pass, and no error estimate uses them.
_PLANNED_SHARE, _NESTED_PLANNED_SHARE = 0.9, 0.5  # of the tolerance; rounded down so that groups share the settings
_SPAN_OVER_RADIUS = 2.07  # a normal integrand reaches the cutoff at a radius of sqrt(2 cutoff) on each side
_STRIP_FREQUENCY = 6  # 2π rounded down: in a strip of half-width a, the error is about exp(-2π a / h)
# The squared node density, relative to that for a normal integrand, is 1.17 + (the strip's ratio)², or 1.5 without one.
_BASE_SQUARED_DENSITY, _MAX_SQUARED_STRIP_RATIO, _DEFAULT_SQUARED_DENSITY = 1.17, 15.0, 1.5
_VECTOR_ROUNDING = 0.75  # the node count is rounded up to whole vectors from a quarter of one
_SKEWED_MODE_WIDTH = 0.2  # a wider mode is often skewed, so its range comes from `bound_support`
_SUPPORT_MARGIN, _MAX_SUPPORT_NODES = 0.5, 512
_TAIL_CURVATURE_WEIGHT = 0.4  # 0.5 would extrapolate a tail as a parabola; less asks for more nodes


@inline
def _evaluate_grid(state: QuadratureState, origin: float, step: float, count: int, out: Floats) -> float:
    """Write g(origin + k step) to out[k] for k < count, and return the maximum."""
    nodes, maxima = allocate_on_stack(_BATCH_NODES), broadcast(-math.inf)
    for first in range(0, count, _BATCH_NODES):
        size = min(_BATCH_NODES, count - first)
        for k in range(0, size, LANES):
            store(nodes, k, origin + step * add_lane_indices(first + k))
        evaluate_log_integrand(state, nodes, _BATCH_NODES, size, get_pointer(out, first))
        for k in range(first, first + size, LANES):
            maxima = vector_max(maxima, load(out, k))
    return reduce_max(maxima)


@inline
def _count_missing_tail_nodes(last: float, second_last: float, third_last: float, cutoff: float, limit: int) -> int:
    """Return how many nodes to add to a tail that ends in these log values, up to `limit`.

    If g keeps falling by at least `drop` a step, the rest of the tail is at most exp(last) / drop.
    """
    drop = second_last - last
    if last == -math.inf or (last < cutoff and (drop >= 1 or (drop > 0 and last - math.log(drop) < cutoff))):
        return 0
    curvature = drop - (third_last - second_last)
    for count in range(LANES, limit, LANES):
        if last - count * (drop + _TAIL_CURVATURE_WEIGHT * curvature * count) < cutoff:
            return count
    return limit


@inline
def _update_step_settings(state: QuadratureState, rule_tolerance: float) -> None:
    problem, settings, group_tolerance = state.problem, state.workspace.trapezoid, state.workspace.tolerance
    share = _NESTED_PLANNED_SHARE if problem.inner_state else _PLANNED_SHARE
    tolerance = rule_tolerance if rule_tolerance > group_tolerance else min(rule_tolerance, share * group_tolerance)
    if tolerance == settings.tolerance:
        return
    cutoff = math.log(_CUTOFF_SAFETY / min(tolerance, MAX_PLANNING_TOLERANCE)) + state.options.tail_margin
    if problem.shape != CONCAVE:
        cutoff += _NOT_CONCAVE_CUTOFF if problem.has_reliable_curvature else _UNRELIABLE_CURVATURE_CUTOFF
    inverse_step_size = 1 / compute_initial_step(tolerance, problem.min_error_ratio)
    settings.tolerance, settings.inverse_step_size = tolerance, inverse_step_size
    settings.log_tail_cutoff, settings.tail_weight = cutoff, math.exp(-cutoff)
    settings.span_over_lanes = _SPAN_OVER_RADIUS * math.sqrt(2 * cutoff) / LANES
    strip_exponent = _STRIP_FREQUENCY * problem.strip_half_width * inverse_step_size
    settings.strip_density_ratio = compute_log_precision(tolerance) / strip_exponent


@inline
def _choose_initial_grid(state: QuadratureState, mode: Floats, log_tail_cutoff: float) -> tuple[float, float, int]:
    """Return the first node, the step and the node count. The step resolves both the mode and the declared strip."""
    problem, settings = state.problem, state.workspace.trapezoid
    width, centre = mode[MODE_WIDTH], mode[MODE_CENTRE]
    strip_ratio, squared_density = width * settings.strip_density_ratio, _DEFAULT_SQUARED_DENSITY
    if strip_ratio:
        squared_density = _BASE_SQUARED_DENSITY + min(strip_ratio**2, _MAX_SQUARED_STRIP_RATIO)
    density = math.sqrt(squared_density) * settings.inverse_step_size
    step, count = width / density, LANES * int(settings.span_over_lanes * density + _VECTOR_ROUNDING)
    if problem.shape == CONCAVE and problem.has_normal_prior and width > _SKEWED_MODE_WIDTH:
        start, end = bound_support(state, mode[MODE_LOG_VALUE] - log_tail_cutoff - _SUPPORT_MARGIN)
        if step < end - start < _MAX_SUPPORT_NODES * step:
            count = round_up_to_lanes(int((end - start) * (density / width)) + 2)
            centre, step = 0.5 * (start + end), (end - start) / (count - 1)
    return centre - 0.5 * (count - 1) * step, step, count


@inline
def _sum_weights(
    state: QuadratureState, values: Floats, count: int, max_log_value: float, log_tail_cutoff: float, weights: Floats
) -> tuple[float, float]:
    """Write weights = exp(values - max_log_value). Return their sum and its aliasing error."""
    sums, moments, max_curvature = broadcast(0.0), broadcast(0.0), broadcast(0.0)
    values[-1], values[count] = math.inf, math.inf  # the end nodes then add no curvature
    for k in range(0, count, LANES):
        value = load(values, k)
        weight = special.unchecked_exp(vector_max(value - max_log_value, LOG_UNDERFLOW))
        store(weights, k, weight)
        sums += weight
        moments += weight * add_lane_indices(k)
        curvature = 2.0 * value - load(values, k - 1) - load(values, k + 1)
        max_curvature = vector_max(weight_curvature(curvature, value - max_log_value, log_tail_cutoff), max_curvature)
    mass, alternating_sum = reduce_sum(sums), reduce_sum(load(_SIGNS, 0) * sums)
    moment = reduce_sum(load(_SIGNS, 0) * moments) - alternating_sum * reduce_sum(moments) / mass
    problem = state.problem
    factor = compute_extrapolation_factor(reduce_max(max_curvature), problem.spectral_decay, problem.min_error_ratio)
    return mass, estimate_nyquist_amplitude(alternating_sum, moment) * factor


@routine
def integrate_trapezoid(state: QuadratureState, mode: Floats) -> bool:
    """Integrate around one mode. Return False if that would take more than MAX_TRAPEZOID_NODES."""
    width, tolerance, order = mode[MODE_WIDTH], get_rule_tolerance(state), state.options.derivative_order
    _update_step_settings(state, tolerance)
    log_tail_cutoff, tail_weight = state.workspace.trapezoid.log_tail_cutoff, state.workspace.trapezoid.tail_weight
    if order and width < NARROW_MODE_WIDTH:
        log_tail_cutoff += compute_extra_cutoff(state, width)
        tail_weight *= (width / NARROW_MODE_WIDTH) ** order
    origin, step, count = _choose_initial_grid(state, mode, log_tail_cutoff)
    # Two buffers alternate. The nodes, values[low:high], start in the middle of one so that they can grow either way.
    values = get_pointer(state.workspace.buffer, MAX_TRAPEZOID_NODES + LANES)
    spare = get_pointer(state.workspace.buffer, 3 * MAX_TRAPEZOID_NODES + 3 * LANES)
    low, high = 0, count
    max_log_value = _evaluate_grid(state, origin, step, count, values)
    while max_log_value > -math.inf:
        cutoff = max_log_value - log_tail_cutoff
        left = _count_missing_tail_nodes(values[low], values[low + 1], values[low + 2], cutoff, high - low)
        right = _count_missing_tail_nodes(values[high - 1], values[high - 2], values[high - 3], cutoff, high - low)
        if left or right:
            if high - low + left + right > MAX_TRAPEZOID_NODES:
                return False
            if left:
                low -= left
                new_maximum = _evaluate_grid(state, origin + low * step, step, left, get_pointer(values, low))
                max_log_value = max(max_log_value, new_maximum)
            if right:
                new_maximum = _evaluate_grid(state, origin + high * step, step, right, get_pointer(values, high))
                max_log_value = max(max_log_value, new_maximum)
                high += right
            continue

        mass, aliasing_error = _sum_weights(
            state, get_pointer(values, low), high - low, max_log_value, log_tail_cutoff, spare
        )
        error = (aliasing_error + _TAIL_NODE_COUNT * tail_weight) / mass
        if error <= tolerance:
            state.result.value, state.result.error = max_log_value + math.log(mass * step), error
            for k in range(low, high if is_storing_nodes(state) else low, LANES):
                if reduce_max(load(values, k)) > cutoff - _STORE_MARGIN:
                    store_nodes(state, 0, origin + step * add_lane_indices(k))
                    is_normal = load(values, k) > max_log_value + LOG_UNDERFLOW
                    store_weights(state, select(is_normal, load(spare, k - low), 0.0))
            return True

        while high - low > LANES and values[low + 1] < cutoff - _TRIM_MARGIN and values[low + 2] > values[low + 1]:
            low += 1
        while high - low > LANES and values[high - 2] < cutoff - _TRIM_MARGIN and values[high - 3] > values[high - 2]:
            high -= 1
        count = high - low
        if 2 * count + 2 * LANES > MAX_TRAPEZOID_NODES:
            return False
        # Halve the step. A few of the old nodes are evaluated again, to fill the last vector.
        padded_count, origin = round_up_to_lanes(count), origin + low * step
        if padded_count > count:
            last_vector = padded_count - LANES
            _evaluate_grid(state, origin + last_vector * step, step, LANES, get_pointer(values, low + last_vector))
        midpoints = get_pointer(spare, -padded_count)
        max_log_value = max(max_log_value, _evaluate_grid(state, origin + 0.5 * step, step, padded_count, midpoints))
        for k in range(padded_count):
            spare[2 * k], spare[2 * k + 1] = values[low + k], midpoints[k]
        values, spare, step = spare, values, 0.5 * step
        low, high = 0, 2 * padded_count
    return False
