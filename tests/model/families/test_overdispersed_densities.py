"""The negative_binomial_1 and beta_binomial densities at extreme arguments, against multiple-precision arithmetic."""

import itertools

import mpmath as mp
import numpy as np
import pytest

from marglik.numerics.calculus import differentiate_by
from tests.model.families.references import ETA, FamilyCase

EPSILON = np.finfo(float).eps
# The mean and its complement.
PROBABILITIES = {
    "logit": lambda eta: (1 / (1 + mp.exp(-eta)), 1 / (1 + mp.exp(eta))),
    "probit": lambda eta: (mp.ncdf(eta), mp.ncdf(-eta)),
    "cloglog": lambda eta: (-mp.expm1(-mp.exp(eta)), mp.exp(-mp.exp(eta))),
}


def compute_log_rising_factorial(x, count):
    return mp.loggamma(x + count) - mp.loggamma(x)


def assert_matches_reference(case, y, etas, compute_reference):
    """Check the value, the derivatives, the declared rounding error and the declared upper bound.

    `compute_reference` takes eta and the parameter.
    """
    family, y, etas = case.family, np.full(len(etas), y), np.array(etas, float)
    ((name, parameter),), symbol = case.parameters.items(), family.parameters[0].symbol
    expressions = {(0, 0): family.build_log_densities(case.predictor)}
    for order, lower, by in [((1, 0), (0, 0), ETA), ((2, 0), (1, 0), ETA), ((0, 1), (0, 0), symbol)]:
        expressions[order] = [differentiate_by(term, by) for term in expressions[lower]]
    expressions[0, 2] = [differentiate_by(term, symbol) for term in expressions[0, 1]]
    scales = family.compute_rounding_scales(case.prepare_design(y), {name: parameter})
    rounding = 4 * EPSILON * (1 + scales[0])
    bound = case.evaluate_by_kind(family.build_saturated_log_densities(), y, etas)
    for order, terms in expressions.items():
        for eta, actual in zip(etas, case.evaluate_by_kind(terms, y, etas), strict=True):
            with mp.workdps(80):
                expected = float(mp.diff(compute_reference, (mp.mpf(eta), mp.mpf(parameter)), order))
            if order == (0, 0):
                assert actual == pytest.approx(expected, rel=1e-13, abs=rounding), (y[0], eta)
                assert expected <= bound[0] + rounding
            else:  # a derivative in the parameter matters on the logarithmic scale
                unit = parameter ** order[1]
                assert actual * unit == pytest.approx(expected * unit, rel=1e-9, abs=1e-11 + 1e-14 * y[0]), (
                    y[0],
                    eta,
                    order,
                )


@pytest.mark.parametrize("overdispersion", [1e-14, 1e-6, 0.7, 40, 1e9])
def test_negative_binomial_1(overdispersion):
    case = FamilyCase("negative_binomial_1", "log", overrides={"overdispersion": overdispersion})
    for y in (0, 1, 17, 10**9):

        def compute_reference(eta, overdispersion, y=y):
            size = mp.exp(eta) / overdispersion
            coefficient = compute_log_rising_factorial(size, y) - mp.loggamma(y + 1)
            return coefficient + y * mp.log(overdispersion) - (size + y) * mp.log1p(overdispersion)

        centre = np.log(y + 0.5)
        assert_matches_reference(
            case, y, [-900, -30, centre - 1.5, centre, centre + 1e-4, centre + 0.9, 50], compute_reference
        )


@pytest.mark.parametrize("precision", [1e-9, 0.4, 30, 1e7, 1e15])
@pytest.mark.parametrize("link", PROBABILITIES)
def test_beta_binomial(link, precision):
    counts = [(0, 7), (7, 7), (3, 7), (1, 10**9), (4 * 10**8, 10**9)]
    for y, trials in counts if link == "logit" else counts[:3]:

        def compute_reference(eta, precision, y=y, trials=trials):
            mean, complement = PROBABILITIES[link](eta)
            factors = [(mean * precision, y), (complement * precision, trials - y)]
            numerator = sum(itertools.starmap(compute_log_rising_factorial, factors))
            return mp.log(mp.binomial(trials, y)) + numerator - compute_log_rising_factorial(precision, trials)

        case = FamilyCase("beta_binomial", link, trials, overrides={"precision": precision})
        etas = [-900, -20.7, -0.4055, 40] if link == "logit" else [-35, -0.3, 7]
        assert_matches_reference(case, y, etas, compute_reference)


def test_derivatives_in_the_overdispersion_have_their_poisson_limits():
    case, y = FamilyCase("negative_binomial_1", "log", overrides={"overdispersion": 1e-30}), np.arange(20.0)
    symbol = case.family.parameters[0].symbol
    terms = [differentiate_by(term, symbol) for term in case.family.build_log_densities(case.predictor)]
    assert case.evaluate_by_kind(terms, y, np.log(3)) == pytest.approx(((y - 3) ** 2 - y) / 6, abs=1e-11)
    # With a the overdispersion, log p = sum(log(3 + k a) for k < y) - (y + 3 / a) log(1 + a) - log(y!).
    expected = y - 2 - (y - 1) * y * (2 * y - 1) / 54
    terms = [differentiate_by(term, symbol) for term in terms]
    assert case.evaluate_by_kind(terms, y, np.log(3)) == pytest.approx(expected, abs=1e-10)
