"""One row's log density and its derivatives, far in the tails and at extreme shapes, against many digits."""

import itertools

import mpmath as mp
import pytest

from tests.analysis.likelihood.simulated_requests import request_likelihood

CDF = {"logit": lambda x: 1 / (1 + mp.exp(-x)), "probit": mp.ncdf, "cloglog": lambda x: -mp.expm1(-mp.exp(x))}
SURVIVAL = {
    "logit": lambda x: CDF["logit"](-x),
    "probit": lambda x: mp.ncdf(-x),
    "cloglog": lambda x: mp.exp(-mp.exp(x)),
}


def assert_matches_exact(model, cells, eta, extra_values, exact, count=0):
    """`exact` takes the predictor, then `extra_values`. A `count` multiplies the last bit of a log mean."""
    response = "cbind(y, failures)" if "failures" in cells else "y"
    model = model | {"formula": f"{response} ~ 0 + x + (1 | id)"}
    columns, parameters = {"id": 1, "x": 1} | cells, {"x": eta} | extra_values
    result = request_likelihood(columns, model, parameters | {"sd(1|id)": 1}, construction="conditional", gradient=True)
    with mp.workdps(120):
        at = [mp.mpf(value) for value in parameters.values()]
        value = float(exact(*at))
        slopes = [float(mp.diff(exact, at, [int(i == k) for k in range(len(at))])) for i in range(len(at))]
    where = f"{cells} at {parameters}"
    assert result["log_likelihood"] == pytest.approx(value, rel=1e-12, abs=1e-9 + 1e-15 * count), where
    for name, expected in zip(parameters, slopes, strict=True):
        # A shape's derivative matters on the log scale.
        unit = parameters[name] if "residual" in name else 1
        assert result["gradient"][name] * unit == pytest.approx(expected * unit, rel=1e-8, abs=1e-6 + 1e-14 * count), (
            name,
            where,
        )


@pytest.mark.parametrize("link", CDF)
@pytest.mark.parametrize(("y", "failures"), [(1, 0), (0, 1), (3, 4), (1, 10**9), (10**9, 10**9)])
def test_binomial(link, y, failures):
    def exact(eta):
        return (
            mp.log(mp.binomial(y + failures, y)) + y * mp.log(CDF[link](eta)) + failures * mp.log(SURVIVAL[link](eta))
        )

    for eta in (-5000, -750, -40, -20.7, -6, 0, 3, 9, 40, 40 if link == "cloglog" else 5000):
        assert_matches_exact(
            {"family": "binomial", "link": link}, {"y": y, "failures": failures}, eta, {}, exact, min(y, failures)
        )


@pytest.mark.parametrize("y", [0, 1, 17, 10**6, 10**10])
def test_poisson(y):
    for eta in (-2000, -30, 0, float(mp.log(y + 0.5)), 30, 300):
        assert_matches_exact(
            {"family": "poisson"}, {"y": y}, eta, {}, lambda eta: y * eta - mp.exp(eta) - mp.loggamma(y + 1), y
        )


@pytest.mark.parametrize("size", [1e-8, 0.3, 50, 1e7, 1e14])
@pytest.mark.parametrize("y", [0, 1, 17, 10**7])
def test_negative_binomial(y, size):
    def exact(eta, k):
        ways = mp.loggamma(y + k) - mp.loggamma(k) - mp.loggamma(y + 1)
        return ways + k * mp.log(k) + y * eta - (y + k) * mp.log(k + mp.exp(eta))

    for eta in (-900, -30, 0, float(mp.log(y + 0.5)), 30, 900):
        assert_matches_exact({"family": "negative_binomial"}, {"y": y}, eta, {"size(residual)": size}, exact)


@pytest.mark.parametrize("shape", [1e-8, 0.3, 50, 1e8])
@pytest.mark.parametrize("y", [1e-200, 0.7, 1e30])
def test_gamma(y, shape):
    def exact(eta, k):
        return k * (mp.log(k * y) - eta - y * mp.exp(-eta)) - mp.loggamma(k) - mp.log(y)

    for distance in (-100, -1, 0, 1, 900):
        eta = float(mp.log(y)) + distance
        if distance or shape < 1e8 or y == 0.7:  # else the rounding of log y alone changes the derivative
            assert_matches_exact({"family": "gamma"}, {"y": y}, eta, {"shape(residual)": shape}, exact)


@pytest.mark.parametrize("precision", [1e-6, 0.3, 50, 1e6])
@pytest.mark.parametrize("y", [1e-200, 1e-9, 0.25, 1 - 1e-15])
def test_beta(y, precision):
    def exact(eta, k):
        a, b = k * CDF["logit"](eta), k * CDF["logit"](-eta)
        return mp.loggamma(k) - mp.loggamma(a) - mp.loggamma(b) + (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y)

    for eta in (-900, -299, -40, -1.0986, 2, 40, 900):
        assert_matches_exact({"family": "beta"}, {"y": y}, eta, {"precision(residual)": precision}, exact)


@pytest.mark.parametrize("gap", [1e-9, 1e-4, 1, 30])
@pytest.mark.parametrize("link", CDF)
def test_ordinal(link, gap):
    model = {"family": "ordinal", "link": link, "levels": {"y": ["1", "2", "3"]}}
    for y, eta in itertools.product((1, 2, 3), (-30 if link == "cloglog" else -900, -9, 0.3, 9, 45, 900)):

        def exact(eta, low, high, y=y):
            cdf, survival = CDF[link], SURVIVAL[link]
            middle = cdf(high - eta) - cdf(low - eta) if eta > 0 else survival(low - eta) - survival(high - eta)
            return mp.log([cdf(low - eta), middle, survival(high - eta)][y - 1])

        assert_matches_exact(model, {"y": y}, eta, {"threshold(1)": 0.5, "threshold(2)": 0.5 + gap}, exact)


@pytest.mark.parametrize("side", [0, 1, -1])
@pytest.mark.parametrize("family", ["gaussian", "lognormal"])
def test_censoring(family, side):
    def exact(eta, sd):
        scaled, jacobian = (mp.log(2), 2) if family == "lognormal" else (2, 1)
        return mp.log(mp.ncdf(side * (scaled - eta) / sd) if side else mp.npdf(scaled, eta, sd) / jacobian)

    for eta, sd in itertools.product((-1e4, -38, -5, 1, 10, 41, 1e4), (1e-3, 1, 1e3)):
        assert_matches_exact(
            {"family": family, "censoring": "c"}, {"y": 2, "c": side}, eta, {"sd(residual)": sd}, exact
        )
