"""Properties that every registered family must have."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES, Family
from marglik.model.families.base import TRIALS, Y
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import ZERO, as_expression
from tests.model.families.references import CASES, ETA

ETAS = (-0.9, 0.6)
PROBABILITIES = np.array([0.001, 0.05, 0.3, 0.5, 0.8, 0.99, 0.9999])
ETA_GRID = np.linspace(-6, 3, 900)

for_each_case = pytest.mark.parametrize("case", CASES, ids=str)


def compute_cdf(case, y, eta):
    return case.family.compute_cdf(y, case.predictor, case.build_inputs(np.full(len(y), eta)))


@for_each_case
def test_density_and_cdf_match_scipy(case):
    for eta in ETAS:
        distribution = case.create_distribution(eta)
        y = distribution.ppf(PROBABILITIES)
        expected = distribution.logpmf(y) if case.support.is_discrete else distribution.logpdf(y)
        assert_allclose(case.compute_log_density(y, eta), expected, rtol=1e-12, atol=1e-12)
        assert_allclose(compute_cdf(case, y, eta), distribution.cdf(y), rtol=1e-11)


@for_each_case
def test_cdf_is_the_integral_of_the_density(case):
    low, high = case.create_distribution(ETAS[1]).ppf([0.1, 0.9999 if case.support.is_discrete else 0.9])
    if case.support.is_discrete:
        y = np.arange(high + 1)
        assert_allclose(compute_cdf(case, y, ETAS[1]), np.exp(case.compute_log_density(y, ETAS[1])).cumsum(), 1e-12)
    else:
        nodes, weights = np.polynomial.legendre.leggauss(60)
        densities = np.exp(case.compute_log_density(low + (high - low) * (nodes + 1) / 2, ETAS[1]))
        difference = np.diff(compute_cdf(case, np.array([low, high]), ETAS[1]))
        assert_allclose(difference, (high - low) / 2 * weights @ densities, rtol=1e-10)


@for_each_case
def test_samples_follow_each_rows_distribution(case):
    rng, etas = np.random.default_rng(0), np.tile(ETAS, 20_000)
    samples = case.family.sample(rng, case.predictor, case.build_inputs(etas))
    assert samples.shape == etas.shape and samples.dtype == np.float64
    for eta in ETAS:
        y, distribution = samples[etas == eta], case.create_distribution(eta)
        values, indices = np.unique(y, return_inverse=True)
        # The randomised probability integral transform is uniform.
        jumps = distribution.pmf(values)[indices] * rng.random(len(y)) if case.support.is_discrete else 0
        assert stats.kstest(distribution.cdf(values)[indices] - jumps, "uniform").pvalue > 1e-4


@for_each_case
def test_mean_and_variance_match_scipy(case):
    family, predictor = case.family, case.predictor
    moments = [family.build_mean(predictor), family.build_total_variance(predictor, as_expression(case.trials))]
    for eta in ETAS:
        mean, variance = evaluate_expressions(moments, case.build_inputs(eta))[:, 0]
        distribution = case.create_distribution(eta)
        assert case.trials * mean == pytest.approx(distribution.mean() + case.support.has_ordered_categories, 1e-12)
        assert variance == pytest.approx(distribution.var(), 1e-12)
        assert family.mean_range[0] <= mean <= family.mean_range[1]


@for_each_case
def test_declared_shape_and_upper_bound_hold(case):
    family = case.family
    for response in np.unique(case.create_distribution(ETAS[1]).ppf(PROBABILITIES)):
        y = np.full(len(ETA_GRID), response)
        values = case.compute_log_density(y, ETA_GRID)
        assert values.max() <= case.evaluate_by_kind(family.build_saturated_log_densities(), y[:1], 0.0)[0] + 1e-12
        slopes, peak = np.diff(values), values.argmax()
        assert not family.is_unimodal or ((slopes[:peak] > -1e-12).all() and (slopes[peak:] < 1e-12).all())
        assert not family.is_concave or np.diff(slopes).max() < 1e-10
        assert not family.is_quadratic or np.ptp(np.diff(slopes)) < 1e-10
        if sign := family.get_separation_signs(case.prepare_design(y[:1]))[0]:
            assert (sign * slopes > -1e-12).all()


@for_each_case
def test_declared_variance_forms_hold(case):
    family, predictor, inputs = case.family, case.predictor, case.build_inputs(np.linspace(-1, 1, 7))
    mean, variance = evaluate_expressions([family.build_mean(predictor), family.build_variance(predictor)], inputs)
    assert family.has_quadratic_variance == np.allclose(np.polyval(np.polyfit(mean, variance, 2), mean), variance, 0)
    if family.variance_function is None or case.options:
        return
    trials = as_expression(case.trials)
    terms = family.variance_function.build_pearson_terms(family.link, ETA, Y, trials)
    extra = [family.build_total_variance(predictor, trials), differentiate_by(predictor.mean, ETA)]
    log_sd, slope, residual, total_variance, mean_slope = evaluate_expressions([*terms, *extra], inputs | {Y: 1.0})
    assert_allclose(slope * np.exp(log_sd), mean_slope)
    assert_allclose(residual * np.exp(log_sd), 1 / case.trials - mean)
    scales = total_variance / (case.trials * np.exp(log_sd)) ** 2
    assert_allclose(scales, scales[0])
    if case.trials > 1 or not case.support.has_trials:
        assert family.estimate_parameters_from_scale(scales[0], case.trials) == pytest.approx(case.parameters)


def test_rows_may_have_different_numbers_of_trials():
    for case in (case for case in CASES if case.trials > 1 and case.link == "logit"):
        trials, y = np.array([0.0, 1, 5, 12, 12]), np.array([0.0, 0, 3, 12, 2])
        inputs = case.build_inputs(0.3) | {TRIALS: trials}
        expected = [
            replace(case, trials=int(n)).create_distribution(0.3).cdf(k) for n, k in zip(trials, y, strict=True)
        ]
        assert_allclose(case.family.compute_cdf(y, case.predictor, inputs), expected)
        samples = case.family.sample(np.random.default_rng(0), case.predictor, inputs | {ETA: np.full(5, 800.0)})
        assert_allclose(samples, trials)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_subclass_inherits_no_assumption_about_the_density(name):
    class Modified(FAMILIES[name]):
        pass

    family = Modified(ModelSpec(formula="y ~ 1", family=name), 3)
    assert not (family.is_unimodal or family.is_concave or family.is_quadratic or family.has_quadratic_variance)
    assert not (family.has_latent_scale or family.has_reliable_curvature({}))
    assert family.density_kernel is family.variance_function is family.normal_residual is family.latent_variance is None
    expected = ZERO if family.support.is_discrete else as_expression(np.inf)
    assert isinstance(family, Family) and set(family.build_saturated_log_densities()) == {expected}
