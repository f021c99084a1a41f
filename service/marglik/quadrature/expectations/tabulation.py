"""Piecewise Chebyshev interpolation of a smooth function of the linear predictor, on the intervals [k, k + 1].

With only random intercepts, rows differ only in their predictor, so a few dozen integrals serve any number of rows.
The intervals do not depend on the data, so no row's value depends on another row. An interval's error estimate is

    (Lebesgue constant) (error at the nodes) + 2 (sum of the absolute values of the last three coefficients)

See Trefethen (2013), Approximation Theory and Approximation Practice.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from marglik.numerics.compiled import kernel
from marglik.numerics.lanes import LANES, broadcast, load, store
from marglik.numerics.memory import allocate_on_stack

ArrayFunction = Callable[[np.ndarray], np.ndarray]
_MAX_ARGUMENT = 40  # the table covers |x| < 40; logistic(40) already rounds to 1
_NODE_COUNT = 17  # heuristic: more nodes cost more integrals, and fewer make more intervals miss the tolerance
_NODES = chebyshev.chebpts2(_NODE_COUNT)  # includes both endpoints, so a sharp feature near one is detected
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, _NODE_COUNT - 1))
_LEBESGUE_CONSTANT = 2.8  # 1 + (2 / pi) log(_NODE_COUNT)
_ROUNDING_ERROR = 5e-14  # a heuristic allowance for the transform and the evaluation, relative to 1 + |value|


def evaluate_tabulated(function: ArrayFunction, x: np.ndarray, get_tolerance: ArrayFunction) -> np.ndarray:
    """Approximate function(x), which returns up to LANES rows: a value, any derivatives, and the absolute error.

    `function` is called directly outside the table, and on any interval whose series has not converged or whose
    error exceeds get_tolerance(value).
    """
    is_occupied = np.zeros(2 * _MAX_ARGUMENT, np.int64)
    _mark_intervals(x := np.ascontiguousarray(x), is_occupied)
    if not (intervals := np.flatnonzero(is_occupied)).size:
        return function(x)
    nodes = intervals[:, None] - _MAX_ARGUMENT + (1 + _NODES) / 2
    at_nodes = function(nodes.ravel()).reshape(-1, len(intervals), _NODE_COUNT)
    with np.errstate(invalid="ignore"):
        # A BLAS product would make the rounding depend on the interval's position in the matrix.
        series = (at_nodes[:, :, None] * _TO_SERIES).sum(axis=-1)
        node_errors = at_nodes[-1].max(axis=1) + _ROUNDING_ERROR * (1 + np.abs(at_nodes[0]).max(axis=1))
        truncation_errors = np.abs(series[0, :, -3:]).sum(axis=1)
        errors = _LEBESGUE_CONSTANT * node_errors + 2 * truncation_errors
    series[-1], series[-1, :, 0] = 0, errors
    is_usable = (truncation_errors <= 2 * node_errors) & (errors <= get_tolerance(at_nodes[0]).min(axis=1))
    is_usable &= np.isfinite(series).all(axis=(0, 2))
    table, out = np.full((2 * _MAX_ARGUMENT, _NODE_COUNT, LANES), np.nan), np.empty((len(series), len(x)))
    table[intervals[is_usable]] = 0
    table[intervals[is_usable], :, : len(series)] = series[:, is_usable].transpose(1, 2, 0)
    _interpolate_table(x, table.ravel(), out)
    if (remaining := np.isnan(out[0])).any():
        out[:, remaining] = function(x[remaining])
    return out


@kernel("void(f8[::1], i8[::1])")
def _mark_intervals(x: np.ndarray, is_occupied: np.ndarray) -> None:
    for i in range(len(x)):
        if abs(x[i]) < _MAX_ARGUMENT:
            is_occupied[int(np.floor(x[i])) + _MAX_ARGUMENT] = 1


@kernel("void(f8[::1], f8[::1], f8[:, ::1])")
def _interpolate_table(x: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Run Clenshaw's (1955) recurrence, with one SIMD lane for each row of `out`. Write NaN outside the table."""
    values = allocate_on_stack(LANES)
    for i in range(len(x)):
        store(values, 0, broadcast(np.nan))
        if abs(x[i]) < _MAX_ARGUMENT:
            left = np.floor(x[i])
            offset, t = (int(left) + _MAX_ARGUMENT) * _NODE_COUNT * LANES, 2 * (x[i] - left) - 1
            current, previous = broadcast(0.0), broadcast(0.0)
            for k in range(_NODE_COUNT - 1, 0, -1):
                current, previous = (load(table, offset + k * LANES) - previous) + (2 * t) * current, current
            store(values, 0, (load(table, offset) - previous) + t * current)
        for row in range(len(out)):
            out[row, i] = values[row]
