"""A family that declares only its mean and variance gets correct moments, with closed forms only where they hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from marglik.analysis.attenuation import compute_attenuation
from marglik.analysis.options import Contrast
from marglik.analysis.predictions import compute_predictions
from marglik.analysis.predictions.context import PredictionContext
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES
from marglik.moments.linear.selection import has_closed_forms
from marglik.numerics import symbolic as sym
from tests.analysis.predictions.grids import build_distribution, build_table, predict_rows, run_analysis, run_dependence
from tests.analysis.predictions.test_intervals import build_covariance, compute_delta_errors
from tests.errors import assert_raises_error

T = np.array([-1.0, 0.0, 0.7])
FIXED = {"(Intercept)": 0.2, "t": 0.8}
AR1 = {"structure": "ar1", "time": "t"}


class LinearVarianceCounts(FAMILIES["poisson"]):
    has_quadratic_variance = True

    def build_variance(self, predictor):
        return 2.5 * predictor.mean


class CubicVarianceCounts(FAMILIES["poisson"]):
    has_quadratic_variance = False

    def build_variance(self, predictor):
        return predictor.mean + 0.5 * predictor.mean**3


class TransformedMeanCounts(FAMILIES["poisson"]):
    has_quadratic_variance = True

    def build_mean(self, predictor):
        return sym.sqrt(1 + predictor.mean)

    def build_variance(self, predictor):
        return self.build_mean(predictor)


# The mean as a function of exp(eta), and the variance as a function of the mean.
MOMENTS = {
    LinearVarianceCounts: (lambda rate: rate, lambda mean: 2.5 * mean),
    CubicVarianceCounts: (lambda rate: rate, lambda mean: mean + 0.5 * mean**3),
    TransformedMeanCounts: (lambda rate: np.sqrt(1 + rate), lambda mean: mean),
}


@pytest.fixture(params=MOMENTS, ids=lambda family: family.__name__)
def family(request, monkeypatch):
    """Replace the Poisson family. Models are cached by formula, so the tests name the group after the class."""
    monkeypatch.setitem(FAMILIES, "poisson", request.param)
    return request.param


def build_request(family, distribution="normal"):
    group = family.__name__
    spec, effect_parameters, grid = build_distribution(distribution, group)
    formula, model = f"y ~ t + (1 | {group})", {"random_effects": {group: spec}}
    return ({"t": T, group: [1] * 3}, formula, "poisson", FIXED | effect_parameters, model), grid


def compute_conditional_means(family, parameters, effects, t=T):
    return MOMENTS[family][0](np.exp(parameters["(Intercept)"] + parameters["t"] * t[:, None] + effects))


def test_closed_forms_apply_only_to_a_link_mean_with_quadratic_variance(family):
    (columns, formula, name, parameters, _), _ = build_request(family)
    context = PredictionContext.build(build_table(**columns), ModelSpec(formula=formula, family=name), parameters)
    assert has_closed_forms(context.model) == (family is LinearVarianceCounts)


@pytest.mark.parametrize("distribution", ["normal", "discrete", "gamma"])
def test_moments_and_covariances_match_a_grid(family, distribution):
    request, (effects, weights) = build_request(family, distribution)
    means = compute_conditional_means(family, FIXED, effects)
    between, within = np.cov(means, aweights=weights, ddof=0), MOMENTS[family][1](means) @ weights
    rows, covariances = predict_rows(*request), run_dependence(*request)
    assert_allclose(rows["marginal"], means @ weights, rtol=1e-8)
    assert_allclose(rows["variance"], np.diag(between) + within, rtol=1e-8)
    assert_allclose(rows["typical"], compute_conditional_means(family, FIXED, 0)[:, 0], rtol=1e-13)
    tolerance = 2e-8 * rows["variance"].max()
    assert_allclose(covariances["between"], between, rtol=0, atol=tolerance)
    assert_allclose(covariances["within"], np.diag(within), rtol=0, atol=tolerance)


def test_intervals_ranges_and_contrasts_match_a_grid(family):
    request, (effects, weights) = build_request(family)
    parameters, sd_name = request[3], f"sd(1|{family.__name__})"
    covariance, contrast = build_covariance(parameters), Contrast(variable="t", reference="0", comparison="1")

    def compute_marginal(values, t=T):
        return compute_conditional_means(family, values, effects * values[sd_name] / parameters[sd_name], t) @ weights

    def compute_difference(values):
        return np.diff(compute_marginal(values, np.array([0, 1])))[0]

    options = {"parameter_covariance": covariance, "between_subject": 0.9, "contrast": contrast}
    response = run_analysis(compute_predictions, *request, **options)
    rows, difference = response["rows"], response["contrast"]["difference"]
    assert_allclose(rows["standard_error"], compute_delta_errors(compute_marginal, parameters, covariance), rtol=1e-6)
    limits = compute_conditional_means(family, FIXED, stats.norm(0, parameters[sd_name]).ppf([0.05, 0.95]))
    assert_allclose([rows["subject_lower"], rows["subject_upper"]], limits.T, rtol=1e-12)
    assert_allclose(difference["estimate"], compute_difference(parameters), rtol=1e-7)
    expected = compute_delta_errors(compute_difference, parameters, covariance)
    assert_allclose(difference["standard_error"], expected, rtol=1e-6)


@pytest.mark.parametrize("row_count", [2, 300])
def test_the_mean_given_a_history_matches_a_grid(family, row_count):
    request, _ = build_request(family)
    effects = np.linspace(-9, 9, 3601)
    history = build_table(**{family.__name__: [1] * row_count}, t=[0] * row_count, y=[2] * row_count)
    log_posterior = stats.norm.logpdf(effects, 0, 0.9) + row_count * stats.poisson.logpmf(2, np.exp(0.2 + effects))
    posterior = np.exp(log_posterior - log_posterior.max())
    expected = compute_conditional_means(family, FIXED, effects) @ posterior / posterior.sum()
    assert_allclose(predict_rows(*request, history=history)["given_history"], expected, rtol=1e-8)


def test_no_random_term(family):
    request = {family.__name__: T}, f"y ~ {family.__name__}", "poisson", {"(Intercept)": 0.2, family.__name__: 0.8}
    means = compute_conditional_means(family, FIXED, 0)[:, 0]
    rows, variances = predict_rows(*request, between_subject=0.9), MOMENTS[family][1](means)
    assert_allclose([rows["marginal"], rows["subject_lower"], rows["variance"]], [means, means, variances], rtol=1e-12)
    assert_allclose(run_dependence(*request)["covariance"], np.diag(variances), atol=1e-12)


def test_attenuation_requires_a_link_mean(family):
    request, _ = build_request(family)
    if family is TransformedMeanCounts:
        with assert_raises_error("unsupported_model", "/v1/predictions"):
            run_analysis(compute_attenuation, *request)
        return
    response = run_analysis(compute_attenuation, *request)
    for method in ("closed_form", "integrated"):
        assert response[method]["coefficients"] == pytest.approx({"(Intercept)": 0.2 + 0.9**2 / 2, "t": 0.8})


@pytest.mark.parametrize(
    ("name", "residual", "model"),
    [
        ("binomial", {}, {"link": "cloglog", "marginalized": True}),
        ("beta", {"precision(residual)": 5}, {}),
        ("lognormal", {"sd(residual)": 0.4, "cor(residual)": 0.5}, {"residual_correlation": AR1}),
        (
            "gaussian",
            {"sd(residual)": 0.4, "cv(residual)": 0.2, "cor(residual)": 0.5},
            {"residual_error": "combined", "residual_correlation": AR1},
        ),
    ],
)
def test_the_general_path_agrees_with_the_closed_forms(name, residual, model, monkeypatch):
    parameters = FIXED | residual | {"sd(1|id)": 0.6}
    request = {"t": T, "o": T**2}, "y ~ t + offset(o) + (1 | id)", name, parameters, model

    def compute_columns():
        return predict_rows(*request, parameter_covariance=build_covariance(parameters)) | run_dependence(*request)

    expected = compute_columns()
    monkeypatch.setattr(FAMILIES[name], "has_quadratic_variance", False)
    actual = compute_columns()
    assert (actual["error_estimate"] != expected["error_estimate"]).all()
    for column in ("marginal", "variance", "typical", "standard_error", "lower", "between", "within"):
        assert_allclose(actual[column], expected[column], rtol=1e-6, atol=1e-7, err_msg=column)
