"""Each subject's normal log density and its derivatives, by the Woodbury identity (Hager 1989).

With n rows, r = y - eta, V = sd^2 I + Z L L' Z' and W = Z'Z / sd^2, the posterior of u has covariance
C = (I + L'WL)^-1 and mean u = C L'Z'r / sd^2. Then

    -2 log p(y) = n log(2 pi sd^2) - log det C + u'u + |r - Z L u|^2 / sd^2.

Eight subjects are solved together, one in each lane, so each entry of these small matrices is a vector.
"""

import math

import numpy as np

from marglik.numerics import special
from marglik.numerics.compiled import inline, kernel, routine
from marglik.numerics.constants import EPSILON, HALF_LOG_2PI
from marglik.numerics.lanes import (
    LANES,
    Lanes,
    broadcast,
    load,
    load_masked,
    reduce_any,
    reduce_max,
    reduce_sum,
    reduce_sum_each,
    select,
    sqrt,
    store,
    store_masked,
    vector_max,
)
from marglik.numerics.memory import Floats, Ints, Record, allocate_on_stack, as_floats, build_record_cast, get_pointer

# The largest allowed sum, over a subject's pivots, of each one's size before cancellation relative to its size after.
# The rounding error is about 4 EPSILON times this, 9e-11, which is 1% of the tightest default tolerance.
MAX_CANCELLATION = 1e5


class WoodburyWorkspace(Record):
    p: int  # the number of fixed effects; 0 if no derivatives are requested
    q: int  # the number of random effects
    sd: float
    factor: Floats  # L
    columns: Ints  # the addresses of Z's columns, then of X's
    y: Floats
    eta: Floats
    # The current 8 subjects. The matrices are in row-major order.
    starts: Ints  # 9 row indices; a lane after the last subject has no rows
    residuals: Floats  # by row, from starts[0]
    row_counts: Floats
    w: Floats
    wl: Floats  # W L
    c: Floats
    wlc: Floats  # W L C
    zr: Floats  # Z'r / sd^2; from `_compute_scores` on, Z' V^-1 r
    u: Floats
    scratch: Floats  # 2 q vectors
    xzl: Floats  # X' V^-1 Z L
    scores: Floats


as_woodbury_workspace = build_record_cast(WoodburyWorkspace)


def allocate_workspace(x: np.ndarray, z: np.ndarray, factor: np.ndarray, sd: float) -> WoodburyWorkspace:
    """The caller sets `y` and `eta`, and keeps `x` and `z` alive."""
    p, q = len(x), len(z)
    state = WoodburyWorkspace(p=p, q=q, sd=sd, factor=factor, starts=np.empty(LANES + 1, np.int64))
    state.columns = np.concatenate([each.ctypes.data + each.strides[0] * np.arange(len(each)) for each in (z, x)])
    vector_counts = dict.fromkeys(("w", "wl", "c", "wlc"), q * q)
    vector_counts |= {"row_counts": 1, "zr": q, "u": q, "scratch": 2 * q, "xzl": p * q, "scores": p + 1 + q * q}
    sizes = {name: LANES * count for name, count in vector_counts.items()}
    state.allocate_fields(**sizes, residuals=z.shape[1] + LANES)
    return state


@inline
def _get(vectors: Floats, i: int) -> Lanes:
    return load(vectors, i * LANES)


@inline
def _set(vectors: Floats, i: int, value: Lanes) -> None:
    store(vectors, i * LANES, value)


@inline
def _slice(vectors: Floats, first: int) -> Floats:
    return get_pointer(vectors, first * LANES)


@inline
def _dot(a: Floats, a_stride: int, b: Floats, b_stride: int, count: int) -> Lanes:
    value = broadcast(0.0)
    for k in range(count):
        value += _get(a, k * a_stride) * _get(b, k * b_stride)
    return value


@inline
def _dot_factor_column(state: WoodburyWorkspace, column: int, vectors: Floats, stride: int) -> Lanes:
    value = broadcast(0.0)
    for k in range(column, state.q):
        value += state.factor[k * state.q + column] * _get(vectors, k * stride)
    return value


@routine
def _dot_design_column(state: WoodburyWorkspace, column: int, by_row: Floats, out: Floats) -> None:
    """Write each subject's dot product of a column of (Z, X) with `by_row`, divided by sd^2."""
    values, sums = as_floats(state.columns[column]), allocate_on_stack(64)
    for lane in range(LANES):
        stop, products = state.starts[lane + 1], broadcast(0.0)
        # Unrolled, so that subjects of up to 16 rows take one iteration and the branch is predictable.
        for j in range(state.starts[lane], stop, 2 * LANES):
            products += load_masked(values, j, stop) * load_masked(by_row, j, stop)
            products += load_masked(values, j + LANES, stop) * load_masked(by_row, j + LANES, stop)
        _set(sums, lane, products)
    store(out, 0, reduce_sum_each(sums) * (1 / state.sd**2))


@inline
def _get_residuals(state: WoodburyWorkspace) -> Floats:
    """Return a pointer that is indexed by the block's rows."""
    return get_pointer(state.residuals, -state.starts[0])


@inline
def _invert_matrix(matrix: Floats, q: int) -> Lanes:
    """Invert a positive definite matrix in place by the sweep operator (Goodnight 1979). Return its log determinant."""
    log_determinant = broadcast(0.0)
    for k in range(q):
        log_determinant += special.log(_get(matrix, k * q + k))
        inverse_pivot = 1.0 / _get(matrix, k * q + k)
        _set(matrix, k * q + k, broadcast(1.0))
        for j in range(q):
            _set(matrix, k * q + j, _get(matrix, k * q + j) * inverse_pivot)
        for i in range(q):
            if i != k:
                multiple = _get(matrix, i * q + k)
                _set(matrix, i * q + k, broadcast(0.0))
                for j in range(q):
                    _set(matrix, i * q + j, _get(matrix, i * q + j) - multiple * _get(matrix, k * q + j))
    return log_determinant


@inline
def _solve_posterior(state: WoodburyWorkspace) -> tuple[Lanes, Lanes, Lanes]:
    """Compute C and u. Return -log det C, the cancellation (see MAX_CANCELLATION), and the largest diagonal of C^-1."""
    q, w, wl, c, u, stop = state.q, state.w, state.wl, state.c, state.u, state.starts[LANES]
    precision, defect = state.wlc, state.scratch
    for j in range(state.starts[0], stop, LANES):
        store(_get_residuals(state), j, load_masked(state.y, j, stop) - load_masked(state.eta, j, stop))
    for i in range(q):
        _dot_design_column(state, i, _get_residuals(state), _slice(state.zr, i))
        for j in range(i + 1):
            _dot_design_column(state, i, as_floats(state.columns[j]), _slice(w, i * q + j))
            _set(w, j * q + i, _get(w, i * q + j))
    for i in range(q):
        for j in range(q):
            _set(wl, i * q + j, _dot_factor_column(state, j, _slice(w, i * q), 1))
    cancellation = max_precision = broadcast(0.0)
    for i in range(q):
        for j in range(q):
            _set(precision, i * q + j, _dot_factor_column(state, i, _slice(wl, j), q) + 1.0 * (i == j))
            _set(c, i * q + j, _get(precision, i * q + j))
        max_precision = vector_max(_get(c, i * q + i), max_precision)
        _set(u, i, broadcast(0.0))
    log_determinant = _invert_matrix(c, q)
    # One solve and one step of iterative refinement, which an ill-conditioned C needs.
    for _ in range(2):
        for i in range(q):
            _set(defect, i, _dot_factor_column(state, i, state.zr, 1) - _dot(_slice(precision, i * q), 1, u, 1, q))
        for i in range(q):
            _set(u, i, _get(u, i) + _dot(_slice(c, i * q), 1, defect, 1, q))
    for i in range(q):
        pivot_magnitude = broadcast(1.0)
        for k in range(i, q):
            pivot_magnitude += state.factor[k * q + i] ** 2 * _get(w, k * q + k)
        cancellation += pivot_magnitude * abs(_get(c, i * q + i))
    return log_determinant, cancellation, max_precision


@inline
def _compute_mode_residuals(state: WoodburyWorkspace) -> tuple[Lanes, Lanes]:
    """Set `residuals` to r - Z L u. Return their sum of squares over sd^2, and the magnitude of the terms subtracted.

    The residuals are formed explicitly, because the equivalent difference of two sums of squares can lose every digit.
    """
    q, effects, square_sums, magnitude_sums = state.q, state.scratch, allocate_on_stack(64), allocate_on_stack(64)
    for i in range(q):
        effect = broadcast(0.0)
        for k in range(i + 1):
            effect += state.factor[i * q + k] * _get(state.u, k)
        _set(effects, i, effect)
    for lane in range(LANES):
        stop, squares, magnitudes = state.starts[lane + 1], broadcast(0.0), broadcast(0.0)
        for j in range(state.starts[lane], stop, LANES):
            eta = load_masked(state.eta, j, stop)
            residual, magnitudes = load_masked(state.y, j, stop) - eta, magnitudes + abs(eta)
            for i in range(q):
                term = effects[i * LANES + lane] * load_masked(as_floats(state.columns[i]), j, stop)
                residual, magnitudes = residual - term, magnitudes + abs(term)
            squares += residual * residual
            store(_get_residuals(state), j, residual)
        _set(square_sums, lane, squares)
        _set(magnitude_sums, lane, magnitudes)
    return reduce_sum_each(square_sums) * (1 / state.sd**2), reduce_sum_each(magnitude_sums)


@inline
def _compute_scores(
    state: WoodburyWorkspace, square_sum: Lanes, entries: np.ndarray, weights: Lanes, scale_derivatives: np.ndarray
) -> None:
    """Set `scores`, and add their weighted derivatives in t, where (sd, L) is scaled by t, to `scale_derivatives`.

        beta: X' V^-1 r        sd: (q - tr C - n) / sd + square_sum / sd        L: -W L C + Z' V^-1 r u'

    Beta's score is homogeneous of degree -2 in t. The others have a first term, from the determinant, of degree -1, and
    a second, from the quadratic form, of degree -3.
    """
    p, q, sd, trace = state.p, state.q, state.sd, broadcast(0.0)
    for i in range(p):
        _dot_design_column(state, q + i, _get_residuals(state), _slice(state.scores, i))
        scale_derivatives[i] -= 2 * reduce_sum(weights * _get(state.scores, i))
    for i in range(q):
        _dot_design_column(state, i, _get_residuals(state), _slice(state.zr, i))
        trace += _get(state.c, i * q + i)
        for j in range(q):
            _set(state.wlc, i * q + j, _dot(_slice(state.wl, i * q), 1, _slice(state.c, j), q, q))
    for e in range(-1, len(entries)):  # -1 is sd
        determinant_term = (q - trace - load(state.row_counts, 0)) / sd if e < 0 else -_get(state.wlc, entries[e])
        quadratic_term = square_sum / sd if e < 0 else _get(state.zr, entries[e] // q) * _get(state.u, entries[e] % q)
        _set(state.scores, p + 1 + e, determinant_term + quadratic_term)
        scale_derivatives[p + 1 + e] -= reduce_sum(weights * (determinant_term + 3.0 * quadratic_term))


@inline
def _add_hessian(state: WoodburyWorkspace, weights: Lanes, hessian: np.ndarray) -> None:
    """Add the derivatives of the scores of beta and L to `hessian`. Overwrites `w` with Z' V^-1 Z = W - W L C L' W."""
    p, q, wl, c, wlc, zr, u = state.p, state.q, state.wl, state.c, state.wlc, state.zr, state.u
    information, lzx, zx = state.w, state.scratch, _slice(state.scratch, q)
    for i in range(q):
        for j in range(q):
            reduction = _dot(_slice(wlc, i * q), 1, _slice(wl, j * q), 1, q)
            _set(information, i * q + j, _get(state.w, i * q + j) - reduction)
    for i in range(p):
        xzl = _slice(state.xzl, i * q)
        for k in range(q):
            _dot_design_column(state, q + i, as_floats(state.columns[k]), _slice(zx, k))
        for k in range(q):
            _set(lzx, k, _dot_factor_column(state, k, zx, 1))
        for k in range(q):
            _set(xzl, k, _dot(lzx, 1, _slice(c, k), q, q))
        for j in range(i + 1):
            hessian[i, j] += reduce_sum(weights * _dot(lzx, 1, _slice(state.xzl, j * q), 1, q))
        for k in range(q):
            xvz = _get(zx, k) - _dot(xzl, 1, _slice(wl, k * q), 1, q)  # X' V^-1 Z
            for m in range(k + 1):
                hessian[p + k * q + m, i] -= reduce_sum(weights * (xvz * _get(u, m) + _get(xzl, m) * _get(zr, k)))
    for i in range(q):
        for j in range(i + 1):
            for k in range(i + 1):
                zr_i, zr_k, u_j, information_ik = _get(zr, i), _get(zr, k), _get(u, j), _get(information, i * q + k)
                for m in range(k + 1):
                    entry = _get(wlc, i * q + m) * (_get(wlc, k * q + j) - u_j * zr_k)
                    entry += _get(c, j * q + m) * (zr_i * zr_k - information_ik)
                    entry -= (_get(wlc, k * q + j) * zr_i + information_ik * u_j) * _get(u, m)
                    hessian[p + i * q + j, p + k * q + m] += reduce_sum(weights * entry)


@kernel("f8(i8, i8[::1], i8[::1], f8[::1], f8[::1], f8[::1], f8[:, ::1], f8[:, ::1], f8[::1])")
def solve_subjects(
    address: int,
    starts: np.ndarray,
    entries: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    scores: np.ndarray,
    hessian: np.ndarray,
    scale_derivatives: np.ndarray,
) -> float:
    """Fill `values` and `errors`, and the derivatives whose arrays are not empty.

    `entries` are the flat indices of L's parameters. `hessian` accumulates the lower triangle in (beta, flattened L),
    without its term -X'X / sd^2. Return the smallest conditional posterior sd of a coordinate, or 0 as soon as a
    subject exceeds MAX_CANCELLATION.
    """
    state, subject_count, max_precision = as_woodbury_workspace(address), len(values), broadcast(1.0)
    log_normaliser = math.log(state.sd) + HALF_LOG_2PI
    for first in range(0, subject_count, LANES):
        state.starts[0] = starts[first]
        for lane in range(LANES):
            state.starts[lane + 1] = starts[min(first + lane + 1, subject_count)]
            state.row_counts[lane] = state.starts[lane + 1] - state.starts[lane]
        log_determinant, cancellation, precision = _solve_posterior(state)
        if reduce_any(select(cancellation < MAX_CANCELLATION, 0.0, 1.0) > 0.0):
            return 0.0
        max_precision, row_counts = vector_max(precision, max_precision), load(state.row_counts, 0)
        square_sum, magnitudes = _compute_mode_residuals(state)
        quadratic_form = _dot(state.u, 1, state.u, 1, state.q) + square_sum
        value = -0.5 * (log_determinant + quadratic_form) - row_counts * log_normaliser
        store_masked(values, first, subject_count, value)
        # A residual's rounding error enters its square multiplied by the residual, whose typical size is this sqrt.
        residual_rounding = magnitudes / state.sd * sqrt(1.0 + square_sum / row_counts)
        rounding = 4.0 * (cancellation + row_counts * (1 + abs(log_normaliser))) + residual_rounding
        store_masked(errors, first, subject_count, EPSILON * rounding)
        if len(scores):
            _compute_scores(state, square_sum, entries, load_masked(weights, first, subject_count), scale_derivatives)
            for lane in range(min(LANES, subject_count - first)):
                for i in range(scores.shape[1]):
                    scores[first + lane, i] = state.scores[i * LANES + lane]
        if len(hessian):
            _add_hessian(state, load_masked(weights, first, subject_count), hessian)
    return reduce_max(max_precision) ** -0.5
