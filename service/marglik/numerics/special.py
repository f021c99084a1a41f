"""Special functions on vectors of eight lanes, with a small relative error in the tails too.

tests/numerics/test_special.py checks them against mpmath, to a relative error of 3e-14.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.chebyshev import chebpts1
from scipy.special import erfcx

from marglik.numerics.compiled import inline
from marglik.numerics.lanes import (
    Lanes,
    broadcast,
    build_polynomial,
    extract_exponent,
    extract_mantissa,
    reduce_any,
    select,
    shift_into_exponent,
    vector_max,
    vector_min,
)

_LN2 = math.log(2)
_LN2_HIGH = math.floor(_LN2 * 2**32) / 2**32  # 32 bits, so its product with any exponent is exact
_LN2_LOW = 1.9082149292705877e-10  # log 2 - _LN2_HIGH
# Adding this rounds to an integer k, and leaves the biased exponent k + 1023 in the low bits.
_ROUNDING_OFFSET = 1.5 * 2.0**52 + 1023
_MAX_REMAINDER = 0.347  # log(2) / 2 rounded up: the bound on |r| in x = k log 2 + r
_MAX_LOG_ARGUMENT = 0.0295  # s^2 rounded up, for s = (m - 1) / (m + 1) at m = sqrt(2)
_EXP_NORMAL_LIMIT = 708.0  # e^x is a normal float for |x| up to this
_EXP_FINITE_LIMIT = 709.0  # e^x overflows at 709.78
_EXP_CLAMP = 700.0  # inside both limits; e^-700 is negligible beside 1, and the square of e^700 overflows
_TINY = 1e-300  # just above the subnormal range, which starts at 2e-308
_SUBNORMAL_SHIFT = 100  # multiplying by 2^100 makes any subnormal float normal
_TAIL_CENTER = 5.0  # the argument that the normal tail's rational map sends to 0; a heuristic
_GUMBEL_LOWER, _GUMBEL_UPPER = -40.0, 6.5  # below, log_gumbel(x) rounds to x; above, its magnitude is under 1e-288
_STIRLING_SHIFT = 8  # from this argument on, the first omitted term of Stirling's series is below 1e-16
_FIT_POINT_COUNT = 400  # many times any degree that is fitted, so that rounding errors average out


def _economize_series(series: list[float], low: float, high: float, term_count: int) -> Any:
    """Return the Taylor `series` as a compiled polynomial of `term_count` terms on [low, high].

    This is Chebyshev economisation (Lanczos, 1956): higher powers are replaced by their truncated Chebyshev series.
    """
    high_terms = (
        Polynomial([0.0] * term_count + series[term_count:]).convert([low, high], Chebyshev).truncate(term_count)
    )
    return build_polynomial(np.array(series[:term_count]) + high_terms.convert(kind=Polynomial).coef)


# (e^r - 1 - r) / r^2, and (2 atanh(s) / s - 2) / s^2 as a function of s^2. In softplus, s <= 1/3.
_expm1_series = _economize_series([1 / math.factorial(k + 2) for k in range(16)], -_MAX_REMAINDER, _MAX_REMAINDER, 10)
_atanh_series = _economize_series([2 / (2 * k + 3) for k in range(14)], 0, _MAX_LOG_ARGUMENT, 7)
_wide_atanh_series = _economize_series([2 / (2 * k + 3) for k in range(20)], 0, 1 / 9, 10)


@inline
def _reduce_exp_argument(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return 2^k and e^r - 1, where x = k log 2 + r and |x| <= 709 (Cody and Waite, 1980)."""
    rounded = x * (1 / _LN2) + _ROUNDING_OFFSET
    k = rounded - _ROUNDING_OFFSET
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    return shift_into_exponent(rounded), r + r * r * _expm1_series(r)


@inline
def unchecked_exp(x: Lanes) -> Lanes:
    """Return e^x. The caller guarantees |x| <= 708."""
    scale, remainder = _reduce_exp_argument(x)
    return scale * remainder + scale


FAST_EXP_ERROR = 3e-7  # a bound on the relative error of fast_exp, which a test checks
_fast_exp_series = _economize_series([1 / math.factorial(k) for k in range(16)], -_MAX_REMAINDER, _MAX_REMAINDER, 6)


@inline
def fast_exp(x: Lanes) -> Lanes:
    """Return e^x for |x| <= 708, with a relative error of at most FAST_EXP_ERROR, from a shorter polynomial."""
    rounded = x * (1 / _LN2) + _ROUNDING_OFFSET
    return shift_into_exponent(rounded) * _fast_exp_series(x - (rounded - _ROUNDING_OFFSET) * _LN2)


@inline
def exp(x: Lanes) -> Lanes:
    """Return e^x for any x. Outside the normal range it is (e^(x/2))^2, which overflows and underflows correctly."""
    is_extreme = abs(x) > _EXP_NORMAL_LIMIT
    if not reduce_any(is_extreme):
        return unchecked_exp(x)
    value = unchecked_exp(select(is_extreme, vector_max(-_EXP_CLAMP, vector_min(_EXP_CLAMP, 0.5 * x)), x))
    return select(is_extreme, value * value, value)


@inline
def expm1(x: Lanes) -> Lanes:
    scale, remainder = _reduce_exp_argument(vector_max(-_EXP_CLAMP, vector_min(_EXP_FINITE_LIMIT, x)))
    return select(x > _EXP_FINITE_LIMIT, math.inf, scale * remainder + (scale - 1.0))


@inline
def unchecked_log(x: Lanes) -> Lanes:
    """Return log x. The caller guarantees that x is finite, positive and normal.

    With x = 2^k m and m in [1/sqrt(2), sqrt(2)], log x = k log 2 + 2 atanh(s), where s = (m - 1) / (m + 1).
    """
    m = extract_mantissa(x)
    is_high = m > math.sqrt(2)
    k = extract_exponent(x) - select(is_high, 2.0**52 + 1022, 2.0**52 + 1023)
    m = select(is_high, 0.5 * m, m)
    s = (m - 1.0) / (m + 1.0)
    return k * _LN2 + s * (2.0 + s * s * _atanh_series(s * s))


@inline
def log(x: Lanes) -> Lanes:
    is_ordinary = (x > _TINY) & (x < math.inf)
    if not reduce_any(select(is_ordinary, 0.0, 1.0) > 0.0):
        return unchecked_log(x)
    value = unchecked_log(select(is_ordinary, x, x * 2.0**_SUBNORMAL_SHIFT)) - select(
        is_ordinary, 0.0, _SUBNORMAL_SHIFT * _LN2
    )
    value = select(x > 0.0, value, select(x == 0.0, -math.inf, math.nan))
    return select(x == math.inf, x, value)


@inline
def log1p(x: Lanes) -> Lanes:
    """Return log(1 + x) = log u + (x - (u - 1)) / u, where u is 1 + x after rounding."""
    rounded = 1.0 + x
    return log(rounded) + select((x > -0.5) & (x < 1.0), (x - (rounded - 1.0)) / rounded, 0.0)


@inline
def softplus(x: Lanes) -> Lanes:
    """Return log(1 + e^x) = max(x, 0) + 2 atanh(s), where s = e^-|x| / (2 + e^-|x|)."""
    decayed = exp(-abs(x))
    s = decayed / (2.0 + decayed)
    return vector_max(0.0, x) + s * (2.0 + s * s * _wide_atanh_series(s * s))


@inline
def logistic(x: Lanes) -> Lanes:
    decayed = exp(-abs(x))
    return select(x < 0.0, decayed, 1.0) / (1.0 + decayed)


def _fit_polynomial(function: Callable[[np.ndarray], np.ndarray], degree: int) -> Any:
    """Return a compiled least-squares fit to `function` on [-1, 1], with one step of iterative refinement."""
    t, series = chebpts1(_FIT_POINT_COUNT), Polynomial([0.0])
    for _ in range(2):
        series += Chebyshev.fit(t, function(t) - series(t), degree, [-1, 1]).convert(kind=Polynomial)
    return build_polynomial(series.coef)


def _compute_scaled_tail(t: np.ndarray) -> np.ndarray:
    return erfcx(_TAIL_CENTER * (1 + t) / (1 - t) / math.sqrt(2)) * _TAIL_CENTER / (1 - t)


_tail_series = _fit_polynomial(_compute_scaled_tail, 22)


@inline
def scaled_normal_tail(a: Lanes) -> Lanes:
    """Return Phi(-a) exp(a^2 / 2) for a >= 0.

    Multiplied by a + c, it is approximated by a polynomial in (a - c) / (a + c), with c = _TAIL_CENTER. The
    transformation is that of Shepherd and Laframboise (1981).
    """
    inverse = 1.0 / (a + _TAIL_CENTER)
    return _tail_series(1.0 - 2.0 * _TAIL_CENTER * inverse) * inverse


@inline
def gaussian_kernel(x: Lanes) -> Lanes:
    """Return max(exp(-x^2 / 2), e^-700)."""
    return unchecked_exp(vector_max(-0.5 * x * x, -_EXP_CLAMP))


@inline
def log_ndtr(x: Lanes) -> Lanes:
    """Return log Phi(x): log(scaled_normal_tail(-x)) - x^2 / 2 for x < 0, and otherwise log1p(-Phi(-x))."""
    tail, exponent = scaled_normal_tail(abs(x)), -0.5 * x * x
    upper = tail * exp(exponent)
    rounded = 1.0 - upper
    return log(select(x < 0.0, tail, rounded)) + select(x < 0.0, exponent, (1.0 - rounded) - upper)


@inline
def mills(x: Lanes) -> Lanes:
    """Return the inverse Mills ratio phi(x) / Phi(x), which is the derivative of log_ndtr."""
    tail, kernel = scaled_normal_tail(abs(x)), exp(-0.5 * x * x)
    return select(x < 0.0, 1.0, kernel) / (math.sqrt(2 * math.pi) * select(x < 0.0, tail, 1.0 - tail * kernel))


@inline
def log_gumbel(x: Lanes) -> Lanes:
    """Return log(1 - exp(-e^x)), the log probability under the complementary log-log link."""
    scale, remainder = _reduce_exp_argument(-unchecked_exp(vector_max(_GUMBEL_LOWER, vector_min(_GUMBEL_UPPER, x))))
    rounded = (1.0 - scale) - scale * remainder
    rounding_error = select(x > 0.0, (1.0 - rounded) - (scale * remainder + scale), 0.0)
    return select(x > _GUMBEL_LOWER, unchecked_log(rounded) + rounding_error, x)


# stirling(x) = lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 ~ sum_k B_2k / (2k (2k - 1) x^(2k - 1)), with the
# Bernoulli numbers B_2k (Abramowitz and Stegun, 1964, 6.1.40). Small x is shifted up by Gamma(x + 1) = x Gamma(x).
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_slope_series = build_polynomial([-b / (2 * k + 2) for k, b in enumerate(_BERNOULLI)])
_curvature_series = build_polynomial(_BERNOULLI)


def _compute_scaled_stirling(t: np.ndarray) -> np.ndarray:
    """Return x stirling(x) at x = 2 / (1 + t). Each shift by 1 adds a series of positive terms, so nothing cancels."""
    x = 2 / (1 + t)
    steps = (2 * (x + np.arange(_STIRLING_SHIFT)[:, None]) + 1) ** -2
    series = sum(
        b / ((2 * k + 2) * (2 * k + 1)) / (x + _STIRLING_SHIFT) ** (2 * k + 1) for k, b in enumerate(_BERNOULLI)
    )
    return x * (np.sum([steps**k / (2 * k + 1) for k in range(20, 0, -1)], axis=(0, 1)) + series)


_stirling_series = _fit_polynomial(_compute_scaled_stirling, 19)


@inline
def stirling(x: Lanes) -> Lanes:
    """Return the remainder of Stirling's approximation to lgamma(x), from a polynomial in 1 / x for x >= 1."""
    is_small = x < 1.0
    r = 1.0 / select(is_small, x + 1.0, x)
    value = r * _stirling_series(2.0 * r - 1.0)
    return value - select(is_small, (x + 0.5) * log(x * r) + 1.0, 0.0) if reduce_any(is_small) else value


@inline
def stirling_slope(x: Lanes) -> Lanes:
    """Return the derivative of stirling: digamma(x) - log x + 1 / (2x)."""
    is_small = x < _STIRLING_SHIFT
    r = 1.0 / select(is_small, x + _STIRLING_SHIFT, x)
    correction = -log(x * r) - 0.5 * r - 0.5 / x
    for k in range(1, _STIRLING_SHIFT):
        correction -= 1.0 / (x + k)
    return r * r * _slope_series(r * r) + select(is_small, correction, 0.0)


@inline
def stirling_curvature(x: Lanes) -> Lanes:
    """Return the second derivative of stirling: trigamma(x) - 1 / x - 1 / (2 x^2)."""
    is_small = x < _STIRLING_SHIFT
    r = 1.0 / select(is_small, x + _STIRLING_SHIFT, x)
    correction = r + 0.5 * r * r + (0.5 - x) / (x * x)
    for k in range(1, _STIRLING_SHIFT):
        correction += 1.0 / ((x + k) * (x + k))
    return r * r * r * _curvature_series(r * r) + select(is_small, correction, 0.0)


# Heuristics, checked against mpmath for orders 0 to 4: the radius for each order within which the series is used,
# and its number of terms.
_DECAY_SERIES_RADIUS = 0.25
_DECAY_BASE_TERMS, _DECAY_TERMS_PER_ORDER = 12, 3


@inline
def decay(x: Lanes, order: int) -> Lanes:
    """Return I_n(x), the integral of s^n exp(-x s) over 0 < s < 1, for n = `order`.

    I_0 = (1 - e^-x) / x, and integration by parts gives I_n = (n I_(n-1) - e^-x) / x. Near 0,
    I_n = e^-x sum_j x^j n! / (n + 1 + j)!.
    """
    inverse = 1.0 / x
    value = select(abs(x) < _TINY, 1.0, -expm1(-x) * inverse)
    if order == 0:
        return value
    exp_minus_x = exp(-x)
    for k in range(1, order + 1):
        value = (k * value - exp_minus_x) * inverse
    # The recurrence cancels near 0, where the series converges quickly.
    is_near_zero = abs(x) < _DECAY_SERIES_RADIUS * order
    if reduce_any(is_near_zero):
        series = broadcast(0.0)
        for k in range(order + _DECAY_BASE_TERMS + _DECAY_TERMS_PER_ORDER * order, order, -1):
            series = (1.0 + x * series) * (1.0 / k)
        value = select(is_near_zero, series * exp_minus_x, value)
    return value
