"""Posterior means of the derivatives of Bernoulli and Poisson rows' log density l(eta).

A parameter a changes row j's predictor at the rate c_aj m_a: a column times a multiplier. For a fixed effect these are
x and 1. For a loading, which is an entry of the Cholesky factor, they are z and a coordinate. So at a node

    score_a = m_a sum_j c_aj l'_j        hessian_ab = m_a m_b sum_j c_aj c_bj l''_j.

The kernel accumulates the posterior means of score_a, of score_a score_b, and of m_a m_b l''_j, from which Louis's
(1982) identity gives the Hessian of the log integral. Below, l' is a row's slope and l'' its curvature.
"""

import math

import numpy as np

from marglik.likelihood.grouped.fast_paths.fused.density_kernel import factor_normal_tail
from marglik.likelihood.grouped.fast_paths.fused.predictors import (
    FusedRows,
    as_fused_rows,
    load_group,
    tabulate_predictors,
)
from marglik.likelihood.grouped.fast_paths.kernel_codes import CLOGLOG, LOGIT, POISSON
from marglik.numerics import special
from marglik.numerics.compiled import inline, kernel, routine
from marglik.numerics.integrand import Query, as_query
from marglik.numerics.lanes import (
    LANES,
    Lanes,
    broadcast,
    load,
    load_masked,
    reduce_sum,
    reduce_sum_each,
    round_up_to_lanes,
    select,
    store,
)
from marglik.numerics.memory import Floats, Ints, Record, as_floats, build_record_cast, get_address, get_pointer


class ScoreSums(Record):
    """Accumulators. Except in `x`, `y` and `mean_curvatures`, an element is a vector with one lane per node."""

    x: Floats
    x_stride: int
    fixed_count: int
    loading_count: int
    loadings: Ints  # (loading_count, 2): the term and the coordinate of each

    # The current vector of nodes.
    multipliers: Floats  # every coordinate, then 1
    slopes: Floats  # by row
    scores: Floats  # by parameter
    # The current group.
    y: Floats  # padded with 0
    mean_slopes: Floats  # by row
    mean_scores: Floats  # by loading
    curvatures: Floats  # by pair of multipliers, then by row
    # Weighted sums over all groups. Unset if no Hessian is requested.
    score_products: Floats  # by pair of parameters
    mean_curvatures: Floats  # (pairs of multipliers, padded_row_count)
    padded_row_count: int  # the block's row count plus LANES


as_score_sums = build_record_cast(ScoreSums)


@inline
def _compute_slope(code: int, y: float, factor: float, entry: Lanes) -> Lanes:
    """Return l' for Poisson, cloglog or probit. `factor` and `entry` are the row's split predictor."""
    if code == POISSON:
        return y - factor * entry
    if code == CLOGLOG:
        return select(broadcast(y) == 0.0, -factor * entry, factor * entry / special.expm1(factor * entry))
    x = (2 * y - 1) * (factor + entry)
    scaled_tail, gaussian = factor_normal_tail(x)
    signed_density = (2 * y - 1) / math.sqrt(2 * math.pi) * select(x < 0.0, 1.0, gaussian)
    return signed_density / select(x < 0.0, scaled_tail, 1.0 - scaled_tail * gaussian)


@inline
def _compute_curvature(code: int, y: float, factor: float, entry: Lanes, slope: Lanes) -> Lanes:
    if code == LOGIT:
        return abs(slope) * (abs(slope) - 1.0)
    if code == POISSON:
        return -factor * entry
    if code == CLOGLOG:
        return select(broadcast(y) == 0.0, slope, slope * (1.0 - factor * entry - slope))
    return -slope * (slope + factor + entry)


@inline
def _add_vector(vectors: Floats, index: int, values: Lanes) -> None:
    store(vectors, index * LANES, load(vectors, index * LANES) + values)


@inline
def _clear_vectors(vectors: Floats, count: int) -> None:
    for index in range(count):
        store(vectors, index * LANES, broadcast(0.0))


@inline
def _sum_weighted_vectors(column: Floats, vectors: Floats, count: int) -> Lanes:
    """Return the sum of column[j] * vectors[j]. Two accumulators shorten the dependency chain."""
    even, odd = column[0] * load(vectors, 0) if count & 1 else broadcast(0.0), broadcast(0.0)
    for j in range(count & 1, count, 2):
        even += column[j] * load(vectors, j * LANES)
        odd += column[j + 1] * load(vectors, (j + 1) * LANES)
    return even + odd


@inline
def _record_slope(slopes: Floats, means: Floats, j: int, weights: Lanes, slope: Lanes) -> Lanes:
    store(slopes, j * LANES, slope)
    _add_vector(means, j, weights * slope)
    return slope


@inline
def _fill_slopes(
    rows: FusedRows, sums: ScoreSums, factors: Floats, table: Floats, row_stride: int, weights: Lanes
) -> Lanes:
    """Set `sums.slopes`, add them to `sums.mean_slopes`, and return their sum over the rows."""
    code, y, slopes, means, slope_sum = rows.kernel_code, sums.y, sums.slopes, sums.mean_slopes, broadcast(0.0)
    if code != LOGIT:
        for j in range(rows.row_count):
            slope = select(weights == 0.0, 0.0, _compute_slope(code, y[j], factors[j], load(table, j * row_stride)))
            slope_sum += _record_slope(slopes, means, j, weights, slope)
        return slope_sum
    # The logit slope is y - 1 + 1 / (1 + odds). Four rows share one division.
    for j in range(0, rows.row_count, 4):
        a = 1.0 + factors[j] * load(table, j * row_stride)
        b = 1.0 + factors[j + 1] * load(table, (j + 1) * row_stride)
        c = 1.0 + factors[j + 2] * load(table, (j + 2) * row_stride)
        d = 1.0 + factors[j + 3] * load(table, (j + 3) * row_stride)
        inverse = 1.0 / ((a * b) * (c * d))
        inverse_ab, inverse_cd = inverse * (c * d), inverse * (a * b)
        first_pair = _record_slope(slopes, means, j, weights, inverse_ab * b + (y[j] - 1.0))
        first_pair += _record_slope(slopes, means, j + 1, weights, inverse_ab * a + (y[j + 1] - 1.0))
        second_pair = _record_slope(slopes, means, j + 2, weights, inverse_cd * d + (y[j + 2] - 1.0))
        second_pair += _record_slope(slopes, means, j + 3, weights, inverse_cd * c + (y[j + 3] - 1.0))
        slope_sum += first_pair + second_pair
    return slope_sum


@routine
def _add_second_order(
    rows: FusedRows, query: Query, sums: ScoreSums, factors: Floats, table: Floats, row_stride: int, weights: Lanes
) -> None:
    """Add to `sums.score_products` and `sums.curvatures`. Overwrites `sums.slopes` with the weighted curvatures."""
    code, row_count, by_row = rows.kernel_code, rows.row_count, sums.slopes
    scores, products = sums.scores, sums.score_products
    for p in range(sums.fixed_count):
        store(
            scores,
            p * LANES,
            _sum_weighted_vectors(get_pointer(sums.x, p * sums.x_stride + query.start), by_row, row_count),
        )
    for a in range(sums.fixed_count + sums.loading_count):
        weighted_score = weights * load(scores, a * LANES)
        for b in range(a + 1):
            _add_vector(products, a * (a + 1) // 2 + b, weighted_score * load(scores, b * LANES))
    for j in range(row_count):
        entry, slope = load(table, j * row_stride), load(by_row, j * LANES)
        curvature = _compute_curvature(code, sums.y[j], factors[j], entry, slope)
        store(by_row, j * LANES, select(weights == 0.0, 0.0, weights * curvature))
    curvatures = sums.curvatures
    for a in range(query.width + 1):
        for b in range(a + 1):
            multiplier_product = load(sums.multipliers, a * LANES) * load(sums.multipliers, b * LANES)
            for j in range(row_count):
                _add_vector(curvatures, j, multiplier_product * load(by_row, j * LANES))
            curvatures = get_pointer(curvatures, round_up_to_lanes(row_count) * LANES)


@inline
def _add_nodes(
    rows: FusedRows, query: Query, sums: ScoreSums, nodes: Floats, stride: int, weights: Lanes, scale: float
) -> None:
    """Add one vector of nodes with posterior `weights`. `scale` is the group's weight in the Hessian."""
    factors, table, row_stride, _ = tabulate_predictors(rows, query, nodes, stride)
    slope_sum = _fill_slopes(rows, sums, factors, table, row_stride, weights)
    for i in range(query.dimension):
        store(sums.multipliers, query.coordinates[i] * LANES, load(nodes, i * stride))
    term, effect_score = -1, slope_sum
    for loading in range(sums.loading_count):
        if sums.loadings[2 * loading] != term:
            term = sums.loadings[2 * loading]
            z = get_pointer(as_floats(rows.z[term]), query.start)
            effect_score = _sum_weighted_vectors(z, sums.slopes, rows.row_count) if rows.z[term] else slope_sum
        score = effect_score * load(sums.multipliers, sums.loadings[2 * loading + 1] * LANES)
        store(sums.scores, (sums.fixed_count + loading) * LANES, score)
        _add_vector(sums.mean_scores, loading, weights * score)
    if get_address(sums.score_products):
        _add_second_order(rows, query, sums, factors, table, row_stride, scale * weights)


@kernel("void(i8, i8, i8, i8[:, ::1], f8[:, ::1], f8[::1], i8[:, ::1], f8[:, ::1], f8[::1], f8[:, ::1])")
def compute_mean_scores(
    rows_address: int,
    query_address: int,
    sums_address: int,
    row_ranges: np.ndarray,
    points: np.ndarray,
    scales: np.ndarray,
    node_ranges: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each task's posterior mean gradient to `out`: the fixed effects, then the loadings."""
    rows, query, sums = as_fused_rows(rows_address), as_query(query_address), as_score_sums(sums_address)
    width, stride = query.width, nodes.shape[1]
    pair_count = (width + 1) * (width + 2) // 2 if get_address(sums.score_products) else 0
    for task in range(len(row_ranges)):
        start, stop = row_ranges[task, 0], row_ranges[task, 1]
        query.start, query.stop, query.point = start, stop, get_pointer(points, task * points.shape[1])
        load_group(rows, query)
        row_count, padded_count = rows.row_count, round_up_to_lanes(rows.row_count)
        for c in range(width + 1):
            store(sums.multipliers, c * LANES, broadcast(query.point[c] if c < width else 1.0))
        for j in range(0, row_count, LANES):
            store(sums.y, j, load_masked(rows.y, start + j, stop))
        _clear_vectors(sums.mean_slopes, padded_count)
        _clear_vectors(sums.mean_scores, sums.loading_count)
        _clear_vectors(sums.curvatures, pair_count * padded_count)
        for k in range(node_ranges[task, 0], node_ranges[task, 1], LANES):
            # Only a lattice has vectors of nodes with a constant second coordinate, and those are evenly spaced.
            query.is_evenly_spaced = query.dimension > 1 and nodes[1, k] == nodes[1, k + 7]
            _add_nodes(rows, query, sums, get_pointer(nodes, k), stride, load(weights, k), scales[task])
        means = sums.mean_slopes
        for j in range(0, row_count, LANES):
            store(means, j, reduce_sum_each(get_pointer(means, j * LANES)))
        for p in range(sums.fixed_count):
            x, score = get_pointer(sums.x, p * sums.x_stride + start), broadcast(0.0)
            for j in range(0, row_count, LANES):
                score += load_masked(x, j, row_count) * load(means, j)
            out[task, p] = reduce_sum(score)
        for loading in range(sums.loading_count):
            out[task, sums.fixed_count + loading] = reduce_sum(load(sums.mean_scores, loading * LANES))
        for pair in range(pair_count):
            by_row = get_pointer(sums.mean_curvatures, pair * sums.padded_row_count + start)
            curvatures = get_pointer(sums.curvatures, pair * padded_count * LANES)
            for j in range(0, row_count, LANES):
                store(by_row, j, load(by_row, j) + reduce_sum_each(get_pointer(curvatures, j * LANES)))
