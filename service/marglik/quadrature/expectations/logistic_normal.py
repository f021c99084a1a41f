"""E[logistic(X)] for X ~ N(m, s^2), with the same cost and relative accuracy for every m and s.

With y = exp(-|X|), logistic(X) is y / (1 + y) for X < 0 and 1 - y / (1 + y) for X > 0. The alternating-series weights
w of Cohen, Rodriguez Villegas and Zagier (2000) give y / (1 + y) = sum of w_k y^k over k = 1..n, with a relative error
of at most 2 / (3 + sqrt(8))^n on [0, 1]. With a = m / s, each power has closed-form partial expectations:

    E[logistic(X)] = Phi(a) + sum_k w_k (E[exp(k X); X < 0] - E[exp(-k X); X > 0])
    E[exp(k X); X < 0] = exp(k m + k^2 s^2 / 2) Phi(-a - k s)
"""

import functools
import math
from fractions import Fraction

import numpy as np

from marglik.numerics import special
from marglik.numerics.compiled import kernel
from marglik.numerics.lanes import LANES, broadcast, load, select, sqrt, store, vector_max, vector_min
from marglik.numerics.memory import allocate_on_stack

_TERM_COUNT = 18  # the truncation error is 2 / 5.83^18 = 3.3e-14
_DERIVATIVE_TERM_COUNT = 24  # derivative j multiplies term k by k^j, so orders of 2 and more need a longer series
RELATIVE_ERROR = 5e-14  # the truncation error of _TERM_COUNT terms, plus the rounding of their sum
_MAX_EXPONENT = 700.0  # exp() of it, and of its negative, is a normal float
_MIN_LOG_FACTOR = -600.0  # leaves a product with a scaled tail above the underflow threshold
_MIN_VARIANCE = 1e-100  # keeps m / s finite at s = 0
_NEGLIGIBLE_TERM = 1e-30  # relative to the first term; flushed to 0 to avoid subnormal arithmetic


def compute_lower_tail(mean: np.ndarray, variance: np.ndarray | float, order: int = 0) -> np.ndarray:
    """Return the rows log F, F' / F, ..., F^(order) / F, where F(mean) = E[logistic(X)]. Requires mean <= 0."""
    count = len(mean)
    padded = np.zeros((2, count + -count % LANES))
    padded[0, :count], padded[1, :count] = mean, variance
    out = np.empty((order + 1, padded.shape[1]))
    _sum_series(padded[0], padded[1], _compute_weights(order), out)
    return out[:, :count]


def compute_logistic_variance(mean: np.ndarray, variance: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return Var[p] for p = logistic(X), and its absolute error. As E[p (1 - p)] = F', Var[p] = F (1 - F) - F'."""
    log_tail, relative_slope, _ = compute_lower_tail(-np.abs(mean), variance, 2)  # order 2 selects the longer series
    tail = np.exp(log_tail)
    # The error covers the series of F and of F', and the rounding of log F (2.5e-15 |log F|).
    return tail * (1 - tail - relative_slope).clip(min=0), tail * RELATIVE_ERROR * (2 + np.abs(log_tail) / 20)


@functools.cache
def _compute_weights(order: int) -> np.ndarray:
    """Return w_k k^j as (derivative j, term k), from the coefficients of the shifted Chebyshev polynomial."""
    n = _TERM_COUNT if order < 2 else _DERIVATIVE_TERM_COUNT
    chebyshev = [Fraction(n * 4**m * math.comb(n + m, 2 * m), n + m) for m in range(n + 1)]
    weights = [float((-1) ** k * sum(chebyshev[k + 1 :]) / sum(chebyshev)) for k in range(n)]
    return np.array(weights) * np.arange(1.0, n + 1) ** np.arange(order + 1)[:, None]


@kernel("void(f8[::1], f8[::1], f8[:, ::1], f8[:, ::1])")
def _sum_series(means: np.ndarray, variances: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    sums = allocate_on_stack(64)  # one vector for each derivative
    for i in range(0, len(means), LANES):
        mean, variance = load(means, i), vector_max(_MIN_VARIANCE, load(variances, i))
        sd = sqrt(variance)
        a = mean / sd
        # Every term is divided by exp(log_scale), so log F stays accurate where F underflows.
        is_far_tail = a + sd < 0.0
        log_scale = select(is_far_tail, mean + 0.5 * variance, -0.5 * a * a)
        log_factor = vector_max(_MIN_LOG_FACTOR, -0.5 * (a + sd) * (a + sd))
        factor = select(is_far_tail, special.unchecked_exp(log_factor), 1.0)
        moment = broadcast(1.0)  # the scaled E[exp(k X)], used while X < 0 contributes most of it
        ratio = special.unchecked_exp(vector_max(-_MAX_EXPONENT, vector_min(0.0, mean + 1.5 * variance)))
        growth = special.unchecked_exp(vector_min(_MAX_EXPONENT, variance))
        value = factor * special.scaled_normal_tail(-a)
        for j in range(1, len(weights)):
            store(sums, j * LANES, broadcast(0.0))
        for k in range(weights.shape[1]):
            step = sd * (k + 1.0)
            below = factor * special.scaled_normal_tail(abs(a + step))
            above = factor * special.scaled_normal_tail(step - a)
            below = select(a + step < 0.0, moment - below, below)
            value += weights[0, k] * (below - above)
            for j in range(1, len(weights)):
                above = -above
                store(sums, j * LANES, load(sums, j * LANES) + weights[j, k] * (below - above))
            moment = select(moment * ratio < _NEGLIGIBLE_TERM, 0.0, moment * ratio)
            ratio = vector_min(1.0, ratio * growth)
        store(out, i, log_scale + special.unchecked_log(value))
        for j in range(1, len(weights)):
            store(out, j * len(means) + i, load(sums, j * LANES) / value)
