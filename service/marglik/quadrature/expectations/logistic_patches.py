"""logit(E[logistic(X)]) for X ~ N(m, s^2), by piecewise Chebyshev interpolation in (|m|, s).

Each rectangular patch holds a tensor-product polynomial of degree LANES - 1 in each variable. The patches are fitted
once to the series in `logistic_normal`, which is several times slower and handles arguments outside the table.
"""

import functools

import numpy as np
from numpy.polynomial import chebyshev

from marglik.numerics.compiled import kernel
from marglik.numerics.lanes import LANES, load, reduce_sum, select
from marglik.quadrature.expectations.logistic_normal import compute_lower_tail

# The error is at most ABSOLUTE_ERROR (1 + |value| / 100). test_logistic_normal.py checks it at 250,000 points.
ABSOLUTE_ERROR = 2e-13
_MAX_MEAN, _MAX_SD = 16.0, 8.0  # heuristic: a larger range needs more memory and start-up time
_PATCHES_PER_UNIT_MEAN, _PATCHES_PER_UNIT_SD = 5.0, 10.0  # sufficient for ABSOLUTE_ERROR
_SD_PATCH_COUNT = int(_MAX_SD * _PATCHES_PER_UNIT_SD)
_LANE_INDEX_BITS = np.array([np.arange(LANES) >> bit & 1 for bit in range(3)], np.float64)


def compute_marginal_logit(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    out = np.empty(len(mean))
    if _interpolate_patches(mean, variance, _fit_coefficients(), out):
        outside = np.isnan(out)
        out[outside] = np.sign(mean[outside]) * _evaluate_series(np.abs(mean[outside]), variance[outside])
    return out


def _evaluate_series(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    log_tail = compute_lower_tail(-mean, variance)[0]
    return np.log1p(-np.exp(log_tail)) - log_tail


@functools.cache
def _fit_coefficients() -> np.ndarray:
    """Return (mean patch, sd patch, power of sd, power of mean), flattened. Each patch is mapped to [-1, 1]^2."""
    roots = chebyshev.chebpts1(LANES)
    means, sds = (
        (np.arange(limit * density)[:, None] + (1 + roots) / 2) / density
        for limit, density in ((_MAX_MEAN, _PATCHES_PER_UNIT_MEAN), (_MAX_SD, _PATCHES_PER_UNIT_SD))
    )
    means, sds = np.broadcast_arrays(means[:, None, None, :], sds[:, :, None])
    values = _evaluate_series(means.ravel(), sds.ravel() ** 2).reshape(means.shape)
    # The Chebyshev coefficients decay quickly, so converting them to monomial ones loses no precision.
    to_series = np.linalg.inv(chebyshev.chebvander(roots, LANES - 1))
    to_powers = np.array([np.pad(chebyshev.cheb2poly(row), (0, LANES))[:LANES] for row in np.eye(LANES)]).T
    return (to_powers @ (to_series @ values @ to_series.T) @ to_powers.T).ravel()


@kernel("i8(f8[::1], f8[::1], f8[::1], f8[::1])")
def _interpolate_patches(means: np.ndarray, variances: np.ndarray, coefficients: np.ndarray, out: np.ndarray) -> int:
    """Write NaN for the points outside the table, and return their count."""
    outside_count = 0
    for i in range(len(means)):
        x, y = abs(means[i]) * _PATCHES_PER_UNIT_MEAN, np.sqrt(variances[i]) * _PATCHES_PER_UNIT_SD
        if not (x < _MAX_MEAN * _PATCHES_PER_UNIT_MEAN and y < _SD_PATCH_COUNT):
            out[i] = np.nan
            outside_count += 1
            continue
        offset = (int(x) * _SD_PATCH_COUNT + int(y)) * LANES * LANES
        x, y = 2 * (x - int(x)) - 1, 2 * (y - int(y)) - 1
        # Horner's rule in y; then lane j is multiplied by x^j, by binary exponentiation.
        terms = load(coefficients, offset + (LANES - 1) * LANES)
        for power in range(LANES - 2, -1, -1):
            terms = terms * y + load(coefficients, offset + power * LANES)
        for bit in range(3):
            terms *= select(load(_LANE_INDEX_BITS, bit * LANES) > 0.0, x, 1.0)
            x *= x
        out[i] = reduce_sum(terms) * ((means[i] > 0) - (means[i] < 0))
    return outside_count
