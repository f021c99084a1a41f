"""The trapezoid rule in several coordinates: I ≈ det(B) Σ exp(g(centre + B k)) over integer vectors k.

B is the first mode's axes, each scaled by its step. A breadth-first flood fill from the modes evaluates only the
segments (see `lattice_segments`) that are above the tail cutoff or next to one that is, so the lattice follows curved
ridges and skewed tails. `lattice_error` estimates the error along each axis, and the step is refined by axis.
"""

import math

import numpy as np

from marglik.numerics import special
from marglik.numerics.compiled import routine
from marglik.numerics.lanes import LANES, broadcast, load, reduce_max, select, store, vector_max
from marglik.numerics.memory import Floats, Ints, allocate_on_stack, get_pointer
from marglik.quadrature.rules.affine_transforms import (
    apply_inverse,
    estimate_log_mass,
    get_centre,
    get_log_value,
    get_transform,
    get_transform_size,
)
from marglik.quadrature.rules.aliasing import compute_initial_step
from marglik.quadrature.rules.error_budget import LOG_UNDERFLOW, compute_extra_cutoff, compute_log_tolerance
from marglik.quadrature.rules.lattice_error import estimate_lattice_error
from marglik.quadrature.rules.lattice_segments import (
    KEY_BITS,
    compute_segment_key,
    compute_segment_nodes,
    find_slot,
    insert_segment,
    unpack_index,
)
from marglik.quadrature.rules.state import (
    GENERAL,
    QuadratureState,
    evaluate_log_integrand,
    is_cancelled,
    is_storing_nodes,
    store_nodes,
    store_weights,
)
from marglik.quadrature.rules.uncovered_points import mark_covered

MAX_DIMENSIONS = 6
_BATCH_SEGMENTS = 32  # evaluated in one call
_MAX_TRANSFORM_SIZE = 48  # at least get_transform_size(MAX_DIMENSIONS)
_MIN_CAPACITY, _CAPACITY_GROWTH = 512, 4  # in segments
_MAX_ATTEMPTS = 30
_FULL, _FAILED, _OVERLAP = -1, -2, -3  # returned in place of a segment count

# The first lattice. Heuristic: a refinement reuses no node, so these spend some nodes to avoid one.
_STEP_FACTOR, _CONCAVE_STEP_FACTOR = 0.8, 0.9
_CUTOFF_PER_DIMENSION, _NOT_CONCAVE_CUTOFF = 0.9, 1.5  # the mass below a given log value grows with the dimension
_BORDER_LOG_DROP = 1.5  # the border segments reach about this much lower, which counts towards `tail_margin`
# A normal integrand is above the cutoff in a ball of radius r = sqrt(2 cutoff). Its segments, with the border, are
# estimated as those of 3 cubes of side 1.7 r. This sets only the first allocation.
_VOLUME_FACTOR, _SIDE_OVER_RADIUS = 3, 1.7

# Refinement, as shares of the tolerance. Heuristic, with the same trade-off.
_MAX_TAIL_SHARE, _TARGET_TAIL_SHARE, _MAX_CUTOFF_INCREASE = 0.3, 0.15, 3.0
_ALIASING_SHARE = 0.5
# An axis's error is modelled as _ERROR_AMPLITUDE * exp(-constant / step), as for an integrand analytic in a strip.
_ERROR_AMPLITUDE, _SHRINK_SAFETY, _MIN_SHRINK, _MAX_SHRINK = 4, 0.95, 0.3, 0.85
_SEGMENT_GROWTH = 1.5  # the allowance for a lower cutoff, in the next lattice's estimated size


@routine
def _flood_fill(
    state: QuadratureState,
    grid: Floats,
    modes: Floats,
    mode_count: int,
    log_tail_cutoff: float,
    capacity: int,
    index: Ints,
    values: Floats,
) -> int:
    """Evaluate every segment that holds or borders a node within `log_tail_cutoff` of the maximum.

    Returns their number, and leaves the maximum as the log value of `grid`. `index` holds `capacity` keys, a hash table
    of twice that size, and for each segment the positions of its 2d neighbours, or -1 where none is needed.
    """
    d = state.dimension
    bits, mask = KEY_BITS // d, 2 * capacity - 1
    keys, table, neighbours = index, get_pointer(index, capacity), get_pointer(index, 3 * capacity)
    nodes, count, max_log_value = state.workspace.buffer, 0, -math.inf
    for i in range(mask + 1):
        table[i] = 0
    for m in range(mode_count):
        key = compute_segment_key(grid, d, get_centre(get_transform(modes, d, m), d))
        if key < 0:
            return _FAILED
        count = max(count, insert_segment(key, table, mask, keys, count) + 1)
    seed_count, first = count, 0
    state.has_changed, state.is_evenly_spaced = 1, 1
    while first < count and not is_cancelled(state):
        size = min(count - first, _BATCH_SEGMENTS)
        if count + 2 * d * size > capacity:
            count = _FULL
            break
        for c in range(d):
            for i in range(size):
                position = (c * _BATCH_SEGMENTS + i) * LANES
                store(nodes, position, compute_segment_nodes(grid, d, bits, keys[first + i], c))
        evaluate_log_integrand(state, nodes, _BATCH_SEGMENTS * LANES, size * LANES, get_pointer(values, first * LANES))
        maxima = broadcast(max_log_value)
        for segment in range(first, first + size):
            maxima = vector_max(maxima, load(values, segment * LANES))
        max_log_value = reduce_max(maxima)
        cutoff = max_log_value - log_tail_cutoff
        for segment in range(first, first + size):
            key, links = keys[segment], get_pointer(neighbours, 2 * d * segment)
            own_values, is_seed = get_pointer(values, segment * LANES), segment < seed_count
            is_inside = is_seed or reduce_max(load(own_values, 0)) > cutoff
            for side in range(2 * d):  # down and then up, along each axis in turn
                links[side] = -1
                if is_inside and (side > 1 or is_seed or own_values[(LANES - 1) * side] > cutoff):
                    neighbour = key + (2 * (side & 1) - 1 << (side >> 1) * bits)
                    links[side] = insert_segment(neighbour, table, mask, keys, count)
                    count = max(count, links[side] + 1)
            # A thin curved ridge can cross this row beyond the border, so the row is extended while g increases.
            for side in range(2 if state.problem.shape == GENERAL and not is_inside else 0):
                if own_values[(LANES - 1) * side] > own_values[1 + (LANES - 3) * side]:
                    count = max(count, insert_segment(key + 2 * side - 1, table, mask, keys, count) + 1)
            for axis in range(d if d > 3 else 0):  # in fewer dimensions an index has at least 20 bits
                if abs(unpack_index(key, axis, bits)) > (1 << bits - 1) - 3:
                    state.is_evenly_spaced = 0
                    return _FAILED
        first += size
    state.is_evenly_spaced = 0
    grid[d * d + d] = max_log_value
    return _FAILED if is_cancelled(state) or max_log_value == -math.inf else count


@routine
def _build_initial_grid(d: int, modes: Floats, mode_count: int, step: float, grid: Floats) -> None:
    """Scale each axis of the first mode to at most `step` standard deviations of every mode."""
    vector = allocate_on_stack(LANES)
    for i in range(get_transform_size(d)):
        grid[i] = modes[i]
    for axis in range(d):
        length = 1.0
        for m in range(1, mode_count):
            for c in range(d):
                vector[c] = modes[c * d + axis]
            length = max(length, math.sqrt(apply_inverse(get_transform(modes, d, m), d, vector)))
        for c in range(d):
            grid[c * d + axis] *= step / length


@routine
def _evaluate_lattice(
    state: QuadratureState,
    grid: Floats,
    modes: Floats,
    member_count: int,
    mode_count: int,
    log_tail_cutoff: float,
    index: np.ndarray,
    value_buffer: np.ndarray,
    axis_errors: Floats,
) -> tuple[int, float]:
    """Return (segment count, tail error), or (_OVERLAP, the index of the mode reached), or (_FULL or _FAILED, 0)."""
    d, capacity = state.dimension, len(value_buffer) // LANES - 2
    # The values start one vector in, so that a missing neighbour's position of -1 reads +inf and adds no curvature.
    store(value_buffer, 0, broadcast(math.inf))
    keys, values = get_pointer(index, 0), get_pointer(value_buffer, LANES)
    table, mask = get_pointer(index, capacity), 2 * capacity - 1
    count = _flood_fill(state, grid, modes, member_count, log_tail_cutoff, capacity, keys, values)
    for m in range(member_count, mode_count if count != _FAILED else 0):
        key = compute_segment_key(grid, d, get_centre(get_transform(modes, d, m), d))
        if table[find_slot(key, table, mask, keys)]:
            return _OVERLAP, m
    if count < 0:
        return count, 0.0
    mark_covered(state, grid, keys, table, mask)
    neighbours = get_pointer(index, 3 * capacity)
    tail_error = estimate_lattice_error(state, grid, log_tail_cutoff, count, keys, neighbours, values, axis_errors)
    # All the components' weights are relative to `log_scale`, so that they add up.
    scale = math.exp(estimate_log_mass(grid, d) - state.workspace.log_scale)
    for segment in range(count if is_storing_nodes(state) else 0):
        value = load(values, segment * LANES) - get_log_value(grid, d)
        if reduce_max(value) > -log_tail_cutoff - _BORDER_LOG_DROP - 1:
            for c in range(d):
                store_nodes(state, c, compute_segment_nodes(grid, d, KEY_BITS // d, keys[segment], c))
            store_weights(state, select(value > LOG_UNDERFLOW, scale * special.unchecked_exp(value), 0.0))
    return count, tail_error


@routine
def integrate_lattice(
    state: QuadratureState, modes: Floats, member_count: int, mode_count: int, tolerance: float
) -> int:
    """Integrate the component of modes[:member_count], refining until `tolerance` or `max_nodes` is reached.

    Returns -1, or the index of one of the other modes if the lattice reaches it.
    """
    d, is_general = state.dimension, state.problem.shape == GENERAL
    options, result, nodes = state.options, state.result, state.result.nodes
    first_node, grid, axis_errors = nodes.count, allocate_on_stack(_MAX_TRANSFORM_SIZE), allocate_on_stack(LANES)
    step_factor = _STEP_FACTOR if is_general else _CONCAVE_STEP_FACTOR
    step = step_factor * compute_initial_step(tolerance / d, state.problem.min_error_ratio)
    _build_initial_grid(d, modes, member_count, step, grid)
    log_tail_cutoff = -compute_log_tolerance(tolerance) + _CUTOFF_PER_DIMENSION * d
    log_tail_cutoff += _NOT_CONCAVE_CUTOFF if is_general else 0.0
    log_tail_cutoff += max(options.tail_margin - _BORDER_LOG_DROP, 0.0) + compute_extra_cutoff(state, result.min_width)
    result.value, result.error = estimate_log_mass(modes, d), math.inf
    expected_count = _VOLUME_FACTOR * (_SIDE_OVER_RADIUS * math.sqrt(2 * log_tail_cutoff) / step) ** d / LANES
    for _ in range(_MAX_ATTEMPTS):
        capacity = _MIN_CAPACITY
        while capacity < min(expected_count + 2 * d * _BATCH_SEGMENTS, options.max_nodes / LANES):
            capacity *= 2
        index, value_buffer = np.empty((3 + 2 * d) * capacity, np.int64), np.empty((capacity + 2) * LANES)
        previous_node_count, nodes.count = nodes.count, first_node
        count, tail_error = _evaluate_lattice(
            state, grid, modes, member_count, mode_count, log_tail_cutoff, index, value_buffer, axis_errors
        )
        nodes.count = previous_node_count if count < 0 else nodes.count
        if count == _OVERLAP:
            return int(tail_error)
        if count == _FULL and capacity * LANES < options.max_nodes:
            expected_count = _CAPACITY_GROWTH * capacity
            continue
        if count < 0 or result.error <= tolerance:
            break
        expected_count = _SEGMENT_GROWTH * count
        if tail_error > _MAX_TAIL_SHARE * tolerance:
            log_tail_cutoff += min(math.log(tail_error / (_TARGET_TAIL_SHARE * tolerance)), _MAX_CUTOFF_INCREASE)
        axis_tolerance = _ALIASING_SHARE * tolerance / d
        for axis in range(d):
            if axis_errors[axis] > axis_tolerance:
                log_error = math.log(axis_errors[axis] / _ERROR_AMPLITUDE)
                shrink = _SHRINK_SAFETY * log_error / math.log(axis_tolerance / _ERROR_AMPLITUDE)
                shrink = min(max(shrink, _MIN_SHRINK), _MAX_SHRINK)
                expected_count /= shrink
                for c in range(d):
                    grid[c * d + axis] *= shrink
        if expected_count * LANES > 2 * options.max_nodes:
            break
    return -1
