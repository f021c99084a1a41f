"""A lattice's value and error: the estimate of `aliasing`, summed over every non-empty set S of axes.

The alternating sum for S is Σ (-1)^(Σ_{i in S} k_i) f_k. The nodes are first summed by the parities of their indices,
and a Walsh-Hadamard transform of those 2^d sums gives all the alternating sums at once.
"""

import math

from marglik.numerics import special
from marglik.numerics.compiled import routine
from marglik.numerics.lanes import (
    LANES,
    add_lane_indices,
    broadcast,
    load,
    reduce_max,
    reduce_sum,
    select,
    store,
    vector_max,
)
from marglik.numerics.memory import Floats, Ints, get_pointer
from marglik.quadrature.rules.affine_transforms import compute_log_determinant, get_log_value
from marglik.quadrature.rules.aliasing import compute_extrapolation_factor, estimate_nyquist_amplitude, weight_curvature
from marglik.quadrature.rules.error_budget import LOG_UNDERFLOW
from marglik.quadrature.rules.lattice_segments import KEY_BITS, unpack_index
from marglik.quadrature.rules.state import QuadratureState

_MIN_TAIL_RATIO = 0.3  # heuristic: a lower bound on (the mass beyond the border) / (the border's mass)


@routine
def estimate_lattice_error(
    state: QuadratureState,
    grid: Floats,
    log_tail_cutoff: float,
    count: int,
    keys: Ints,
    neighbours: Ints,
    values: Floats,
    axis_errors: Floats,
) -> float:
    """Set the result's value and error, and return the part of the error that is due to the truncated tails.

    axis_errors[axis] is the part that a smaller step along that axis would reduce.
    """
    d, problem = state.dimension, state.problem
    bits, max_log_value, class_count = KEY_BITS // d, get_log_value(grid, d), 1 << d
    # For each parity of axes 1 to d - 1: the weights' first moment along each axis, then the weights.
    sums, lane = state.workspace.buffer, add_lane_indices(0)
    for k in range(0, class_count // 2 * (d + 1) * LANES, LANES):
        store(sums, k, broadcast(0.0))
    max_curvature, border_mass, max_index = broadcast(0.0), broadcast(0.0), 1
    for segment in range(count):
        key, links, value = keys[segment], get_pointer(neighbours, 2 * d * segment), load(values, segment * LANES)
        weights = special.unchecked_exp(vector_max(value - max_log_value, LOG_UNDERFLOW))
        border_mass += select(value > max_log_value - log_tail_cutoff, 0.0, weights)
        parity = 0
        for axis in range(1, d):
            parity |= (key >> axis * bits & 1) << axis - 1
        row = get_pointer(sums, parity * (d + 1) * LANES)
        store(row, d * LANES, load(row, d * LANES) + weights)
        store(row, 0, load(row, 0) + weights * add_lane_indices(LANES * unpack_index(key, 0, bits)))
        for axis in range(1, d):
            store(row, axis * LANES, load(row, axis * LANES) + weights * unpack_index(key, axis, bits))
            max_index = max(max_index, abs(unpack_index(key, axis, bits)))
        if links[2] >= 0:  # the segment is not on the border
            max_index = max(max_index, abs(LANES * unpack_index(key, 0, bits) + LANES // 2))
            before = select(lane == 0.0, values[links[0] * LANES + LANES - 1], load(values, segment * LANES - 1))
            after = select(lane == LANES - 1.0, values[links[1] * LANES], load(values, segment * LANES + 1))
            min_pair = before + after
            for axis in range(1, d):
                pair = load(values, links[2 * axis] * LANES) + load(values, links[2 * axis + 1] * LANES)
                min_pair = select(pair < min_pair, pair, min_pair)
            curvature = weight_curvature(2.0 * value - min_pair, value - max_log_value, log_tail_cutoff)
            max_curvature = vector_max(curvature, max_curvature)

    # The lanes give the parity of axis 0. After the transform, bit i of a column says whether axis i is in S.
    spectrum = get_pointer(sums, class_count // 2 * (d + 1) * LANES)
    for parity in range(class_count // 2):
        for j in range(d + 1):
            row = get_pointer(sums, (parity * (d + 1) + j) * LANES)
            even, odd = row[0] + row[2] + row[4] + row[6], row[1] + row[3] + row[5] + row[7]
            spectrum[j * class_count + 2 * parity], spectrum[j * class_count + 2 * parity + 1] = even, odd
    for axis in range(d):
        for i in range((d + 1) * class_count):
            if not i >> axis & 1:
                even, odd = spectrum[i], spectrum[i + (1 << axis)]
                spectrum[i], spectrum[i + (1 << axis)] = even + odd, even - odd
    mass, aliasing_error = spectrum[d * class_count], 0.0
    factor = compute_extrapolation_factor(reduce_max(max_curvature), problem.spectral_decay, problem.min_error_ratio)
    for axis in range(d):
        axis_errors[axis] = 0.0
    for axes in range(1, class_count):
        alternating_sum, moment = spectrum[d * class_count + axes], 0.0
        for axis in range(d):
            if axes >> axis & 1:
                moments = get_pointer(spectrum, axis * class_count)
                moment = max(moment, abs(moments[axes] - alternating_sum * moments[0] / mass))
        error = factor / mass * estimate_nyquist_amplitude(alternating_sum, moment)
        aliasing_error += error
        for axis in range(d):
            axis_errors[axis] += error if axes >> axis & 1 else 0.0
    # A geometric series: beyond the border, g is taken to keep falling at its mean rate per step from the maximum.
    tail_error = reduce_sum(border_mass) / mass * max(1 / math.expm1(log_tail_cutoff / max_index), _MIN_TAIL_RATIO)
    state.result.value = max_log_value + math.log(mass) + compute_log_determinant(grid, d)
    state.result.error = aliasing_error + tail_error
    return tail_error
