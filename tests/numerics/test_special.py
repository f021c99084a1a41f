import mpmath as mp
import numba
import numpy as np
import pytest

from marglik.numerics import special
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.lanes import load, store

X = sym.symbol("x")
POSITIVE = np.r_[10.0 ** np.linspace(-30, 12, 43), np.linspace(0.05, 12, 40)]
MODERATE = np.r_[POSITIVE[POSITIVE < 700], 30.0, 700.0]
SIGNED = np.r_[-MODERATE, 0, MODERATE]


def compute_stirling_remainder(x):
    return mp.loggamma(x) - ((x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2)


def build_decay_reference(order):
    return lambda x: mp.hyp1f1(order + 1, order + 2, -x) / (order + 1)


CASES = {
    "exp": (sym.exp(X), mp.exp, np.r_[SIGNED, 709.5], 0),
    "expm1": (sym.expm1(X), mp.expm1, SIGNED, 0),
    "log": (sym.log(X), mp.log, np.r_[POSITIVE, 1e-310, 1e308], 0),
    "log1p": (sym.log1p(X), mp.log1p, np.r_[POSITIVE, -POSITIVE[POSITIVE < 1]], 0),
    "softplus": (sym.softplus(X), lambda x: mp.log1p(mp.exp(x)), np.r_[SIGNED, 1e5], 0),
    "logistic": (sym.logistic(X), lambda x: 1 / (1 + mp.exp(-x)), SIGNED, 0),
    "log_ndtr": (sym.log_ndtr(X), lambda x: mp.log(mp.ncdf(x)), np.r_[SIGNED, -1e6], 1e-15),
    "mills": (differentiate_by(sym.log_ndtr(X), X), lambda x: mp.npdf(x) / mp.ncdf(x), np.r_[SIGNED, -1e6], 1e-16),
    "log_gumbel": (sym.log_gumbel(X), lambda x: mp.log(-mp.expm1(-mp.exp(min(x, 9)))), SIGNED, 1e-16),
    "stirling": (sym.stirling(X), compute_stirling_remainder, POSITIVE, 1e-14),
    "stirling_slope": (
        differentiate_by(sym.stirling(X), X),
        lambda x: mp.digamma(x) - mp.log(x) + 0.5 / x,
        POSITIVE,
        1e-14,
    ),
    "stirling_curvature": (
        differentiate_by(differentiate_by(sym.stirling(X), X), X),
        lambda x: mp.psi(1, x) - 1 / x - 0.5 / x**2,
        POSITIVE,
        1e-14,
    ),
    **{
        f"decay_{order}": (sym.decay(X, order), build_decay_reference(order), np.r_[0, MODERATE], 0)
        for order in range(5)
    },
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_mpmath(name):
    expression, reference, points, absolute_tolerance = CASES[name]
    with mp.workdps(60):
        expected = [float(reference(mp.mpf(x))) for x in points]
    np.testing.assert_allclose(
        evaluate_expressions([expression], {X: points})[0], expected, rtol=3e-14, atol=absolute_tolerance
    )


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt"])
def test_limits_and_nan_match_numpy(name):
    points = np.array([-np.inf, -1e4, -1.0, 0.0, 1e4, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            evaluate_expressions([getattr(sym, name)(X)], {X: points})[0], getattr(np, name)(points)
        )


def test_fast_exp_is_within_its_error_bound():
    @numba.njit
    def compute_fast_exp(x, out):
        for k in range(0, len(x), 8):
            store(out, k, special.fast_exp(load(x, k)))

    x = np.linspace(-80, 80, 80_000)
    compute_fast_exp(x, out := np.empty_like(x))
    np.testing.assert_allclose(out, np.exp(x), rtol=special.FAST_EXP_ERROR)
