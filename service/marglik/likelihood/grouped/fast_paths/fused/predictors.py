"""A group's linear predictors at a vector of 8 nodes, with as few exponentials as the nodes allow.

Row j's predictor is eta_j(u) = base_j + slopes_j' u. It is split into a scalar part and a part that varies by lane:

    exp(eta_j) = factors[j] * table[j]    (logit, Poisson, cloglog)
    eta_j      = factors[j] + table[j]    (probit, beta)

With only random intercepts, all rows share one table vector. On a lattice, each row's table vector is the same for all
vectors of nodes. Otherwise each row and node needs its own exponential. Rows are padded to a multiple of 4 with zeros.
"""

import math

from marglik.likelihood.grouped.fast_paths.kernel_codes import CLOGLOG, LOGIT, POISSON, PROBIT
from marglik.numerics import special
from marglik.numerics.compiled import inline, routine
from marglik.numerics.integrand import Query
from marglik.numerics.lanes import (
    LANES,
    Lanes,
    add_lane_indices,
    broadcast,
    load,
    load_masked,
    reduce_any,
    reduce_sum,
    round_up_to_lanes,
    select,
    store,
    vector_max,
    vector_min,
)
from marglik.numerics.memory import Floats, Ints, Record, as_floats, build_record_cast, get_address, get_pointer

# A product of 8 terms 1 + e^80 is about e^640, below the largest float, e^709. Beyond 80, the logit and cloglog log
# probabilities that are capped equal their linear or constant asymptotes to within e^-80.
_MAX_PREDICTOR = 80.0
# The part of _MAX_PREDICTOR that a shared table may use; the rest is for the base. The split affects only speed.
MAX_SHARED_SHIFT = 50.0
# Lattice steps are recovered from differences of nodes, so equal steps differ by rounding.
_STEP_RELATIVE_TOLERANCE = 1e-9


class FusedRows(Record):
    """A block's rows, and the workspace for the group that is being evaluated."""

    kernel_code: int
    use_fast_exp: int  # a relative error of FAST_EXP_ERROR in the odds is acceptable
    eta: Floats
    y: Floats  # logit(y) for the beta kernel
    constants: Floats  # each row's log density terms that do not depend on eta; unset if there are none
    precision: float  # of the beta distribution
    term_count: int
    z: Ints  # the address of each random term's column; 0 for an intercept
    has_only_intercepts: int
    loadings: Floats  # (terms, coordinates + 1): the effects as an affine function of the coordinates

    # The current group. An array by row holds `row_capacity` floats, and a table as many vectors.
    row_capacity: int
    row_count: int
    base: Floats  # the predictors where the varying coordinates are 0
    slopes: Floats  # (varying coordinates, row_capacity)
    factors: Floats  # followed by a second array, of identity factors
    lattice_table: Floats
    table: Floats
    linear_coefficients: Floats  # sum_j y_j slopes_j, by varying coordinate
    constant_term: float  # sum_j (y_j base_j + constants_j); without y_j base_j above POISSON
    has_shared_table: int  # one coordinate varies, and all rows have the same slope in it
    factor_sum: float
    lattice_step: float  # the step in the first coordinate for which `lattice_table` was computed
    max_lattice_shift: float  # the largest change of a predictor within one vector of nodes


as_fused_rows = build_record_cast(FusedRows)


@inline
def _compute_base_effect(rows: FusedRows, query: Query, term: int) -> float:
    """Return the effect of `term` where the varying coordinates are 0."""
    loadings = get_pointer(rows.loadings, term * (query.width + 1))
    effect = loadings[query.width]
    for c in range(query.width):
        effect += loadings[c] * query.point[c]
    return effect


@inline
def _transform_predictor(rows: FusedRows, eta: Lanes) -> Lanes:
    return eta if rows.kernel_code >= PROBIT else special.unchecked_exp(eta)


@routine
def _load_predictors(rows: FusedRows, query: Query) -> None:
    """Compute `base`, `slopes` and `linear_coefficients`."""
    start, stop, dimension, capacity = query.start, query.stop, query.dimension, rows.row_capacity
    base, slopes = rows.base, rows.slopes
    for j in range(0, rows.row_count, LANES):
        store(base, j, load_masked(rows.eta, start + j, stop))
        for i in range(dimension):
            store(slopes, i * capacity + j, broadcast(0.0))
    for term in range(rows.term_count):
        effect, loadings = _compute_base_effect(rows, query, term), get_pointer(rows.loadings, term * (query.width + 1))
        for j in range(0, rows.row_count, LANES):
            z = load_masked(as_floats(rows.z[term]), start + j, stop) if rows.z[term] else broadcast(1.0)
            store(base, j, load(base, j) + effect * z)
            for i in range(dimension):
                store(slopes, i * capacity + j, load(slopes, i * capacity + j) + loadings[query.coordinates[i]] * z)
    for i in range(dimension):
        sums = broadcast(0.0)
        for j in range(0, rows.row_count, LANES):
            sums += load_masked(rows.y, start + j, stop) * load(slopes, i * capacity + j)
        rows.linear_coefficients[i] = reduce_sum(sums)


@inline
def load_group(rows: FusedRows, query: Query) -> None:
    """Compute everything about the group in `query` that does not depend on the nodes."""
    start, stop, base = query.start, query.stop, rows.base
    rows.row_count, rows.lattice_step, query.has_changed = stop - start, math.nan, 0
    for i in range(query.dimension):
        query.point[query.coordinates[i]] = 0.0
    shift, slope, has_shared_slope = 0.0, 0.0, rows.has_only_intercepts and query.dimension == 1
    if has_shared_slope:
        for term in range(rows.term_count):
            shift += _compute_base_effect(rows, query, term)
            slope += rows.loadings[term * (query.width + 1) + query.coordinates[0]]
    else:
        _load_predictors(rows, query)
    constant, y_sum, factor_sum, max_eta = broadcast(0.0), broadcast(0.0), broadcast(0.0), broadcast(0.0)
    for j in range(0, stop - start, LANES):
        y = load_masked(rows.y, start + j, stop)
        if has_shared_slope:
            eta = load_masked(rows.eta, start + j, stop) + shift
            factor = select(add_lane_indices(start + j) < stop, _transform_predictor(rows, eta), 0.0)
            store(base, j, eta)
            store(rows.slopes, j, broadcast(slope))
            store(rows.factors, j, factor)
            y_sum, factor_sum, max_eta = y_sum + y, factor_sum + factor, vector_max(max_eta, abs(eta))
        if rows.kernel_code <= POISSON:
            constant += y * load(base, j)
        if get_address(rows.constants):
            constant += load_masked(rows.constants, start + j, stop)
    rows.constant_term = reduce_sum(constant)
    rows.has_shared_table = has_shared_slope and not reduce_any(max_eta > _MAX_PREDICTOR - MAX_SHARED_SHIFT)
    if has_shared_slope:
        rows.linear_coefficients[0], rows.factor_sum = slope * reduce_sum(y_sum), reduce_sum(factor_sum)


@inline
def _fill_lattice_table(rows: FusedRows, query: Query, nodes: Floats, stride: int) -> bool:
    """Set the factors from the first of 8 evenly spaced nodes. Return False if a predictor may be out of range."""
    row_count, step = rows.row_count, (nodes[7] - nodes[0]) * (1 / 7)
    if not abs(step - rows.lattice_step) <= _STEP_RELATIVE_TOLERANCE * abs(step):
        rows.lattice_step, rows.max_lattice_shift = step, 0.0
        for j in range(round_up_to_lanes(row_count)):
            rows.max_lattice_shift = max(rows.max_lattice_shift, abs(7 * step * rows.slopes[j]))
            store(
                rows.lattice_table, j * LANES, _transform_predictor(rows, rows.slopes[j] * step * add_lane_indices(0))
            )
    max_eta = broadcast(0.0)
    for j in range(0, row_count, LANES):
        eta = load(rows.base, j)
        for i in range(query.dimension):
            eta += nodes[i * stride] * load(rows.slopes, i * rows.row_capacity + j)
        max_eta = vector_max(max_eta, abs(eta))
        store(rows.factors, j, select(add_lane_indices(j) < row_count, _transform_predictor(rows, eta), 0.0))
    return not reduce_any(max_eta > _MAX_PREDICTOR - rows.max_lattice_shift)


@routine
def _fill_full_table(rows: FusedRows, query: Query, nodes: Floats, stride: int, identities: Floats) -> Lanes:
    """Tabulate every row at every node. Return the log density term that compensates for capped predictors."""
    code, row_count, table = rows.kernel_code, rows.row_count, rows.table
    base, slopes, capacity, dimension = rows.base, rows.slopes, rows.row_capacity, query.dimension
    correction, max_eta = broadcast(0.0), broadcast(0.0)
    # Unrolled by four rows, which share each load of a coordinate.
    for j in range(0, row_count, 4):
        a, b, c, d = broadcast(base[j]), broadcast(base[j + 1]), broadcast(base[j + 2]), broadcast(base[j + 3])
        for i in range(dimension):
            u, slope = load(nodes, i * stride), get_pointer(slopes, i * capacity + j)
            a, b, c, d = a + slope[0] * u, b + slope[1] * u, c + slope[2] * u, d + slope[3] * u
        max_eta = vector_max(vector_max(max_eta, vector_max(abs(a), abs(b))), vector_max(abs(c), abs(d)))
        store(table, j * LANES, a)
        store(table, (j + 1) * LANES, b)
        store(table, (j + 2) * LANES, c)
        store(table, (j + 3) * LANES, d)
    for j in range(0, row_count, LANES):
        store(identities, j, select(add_lane_indices(j) < row_count, 1.0 * (code < PROBIT), 0.0))
    if rows.use_fast_exp and not reduce_any(max_eta > _MAX_PREDICTOR):
        for j in range(row_count):
            store(table, j * LANES, special.fast_exp(load(table, j * LANES)))
    elif code < PROBIT and not reduce_any(max_eta > _MAX_PREDICTOR):
        for j in range(row_count):
            store(table, j * LANES, special.unchecked_exp(load(table, j * LANES)))
    elif code < PROBIT:
        for j in range(row_count):
            eta = load(table, j * LANES)
            if code == LOGIT:
                correction -= vector_max(eta - _MAX_PREDICTOR, 0.0)
                eta = vector_min(eta, _MAX_PREDICTOR)
            elif code == CLOGLOG and rows.y[query.start + j]:
                correction += vector_min(eta + _MAX_PREDICTOR, 0.0)
                eta = vector_max(vector_min(eta, _MAX_PREDICTOR), -_MAX_PREDICTOR)
            store(table, j * LANES, special.exp(eta))
    return correction


@inline
def tabulate_predictors(rows: FusedRows, query: Query, nodes: Floats, stride: int) -> tuple[Floats, Floats, int, Lanes]:
    """Return the factors, the table, the table's row stride, and a correction to add to the log density."""
    if rows.has_shared_table:
        shifts = rows.slopes[0] * load(nodes, 0)
        if not reduce_any(abs(shifts) > MAX_SHARED_SHIFT):
            store(rows.table, 0, _transform_predictor(rows, shifts))
            return rows.factors, rows.table, 0, broadcast(0.0)
    elif query.is_evenly_spaced and _fill_lattice_table(rows, query, nodes, stride):
        return rows.factors, rows.lattice_table, LANES, broadcast(0.0)
    identities = get_pointer(rows.factors, rows.row_capacity)
    return identities, rows.table, LANES, _fill_full_table(rows, query, nodes, stride, identities)
