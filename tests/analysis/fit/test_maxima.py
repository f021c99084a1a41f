"""Likelihoods with several maxima, kinks and poles."""

import numpy as np
import pytest
from pytest import approx

from benchmarks import local_maxima, standard_errors
from benchmarks.fit_study import build_table
from benchmarks.local_maxima import profile_gaussian
from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from tests.errors import assert_raises_error

INTERCEPT = ModelSpec(formula="y ~ 1 + (1 | g)", family="gaussian")


def get_finding_codes(result):
    return [finding.code for finding in result["findings"]]


@pytest.mark.parametrize("kind", local_maxima.BUILDERS)
def test_a_fit_reaches_the_brute_force_maximum(kind):
    outcomes = [local_maxima.check_problem(kind, index, seed=1) for index in range(3)]
    assert not any(outcome.isupper() for outcome in outcomes), outcomes


@pytest.mark.parametrize(("distance", "is_at_zero"), [(2.8, True), (3.3, False)])
def test_a_variance_is_searched_at_zero_and_away_from_it(distance, is_at_zero):
    """Two large groups agree with each other, and two single rows do not."""
    g, y = np.r_[[0] * 30, [1] * 30, 2, 3], np.r_[np.tile([-1.0, 1.0], 30), distance, -distance]
    sds = np.linspace(0, 4, 801)
    profile = [profile_gaussian(y, np.ones((62, 1)), np.eye(62) + sd**2 * (g[:, None] == g)) for sd in sds]
    peaks = sorted((profile[0], max(profile[120:])), reverse=True)
    for start in ({}, {"sd(1|g)": 0}, {"sd(1|g)": 2}):
        result = fit_model(build_table({"g": g, "y": y}), INTERCEPT, start=start)
        assert (result["parameters"]["sd(1|g)"] == 0) == is_at_zero
        assert [result["log_likelihood"], result["other_maxima"][0]["log_likelihood"]] == approx(peaks, abs=1e-4)
        assert "several_maxima" in get_finding_codes(result)


@pytest.mark.parametrize("times", [[0, 7, 14, 21, 28], [0, 2, 5, 7, 10]])
def test_a_negative_serial_correlation_is_found_at_any_odd_gaps(times):
    rng, cor = np.random.default_rng(2), -(0.6 ** (1 / times[1]))
    errors = rng.normal(size=(60, 5)) @ np.linalg.cholesky(cor ** np.abs(np.subtract.outer(times, times))).T
    table = build_table(
        {"g": np.arange(60).repeat(5), "t": np.tile(times, 60), "y": (errors + rng.normal(size=(60, 1))).ravel()}
    )
    spec = ModelSpec(
        formula="y ~ 1 + (1 | g)", family="gaussian", residual_correlation={"structure": "ar1", "time": "t"}
    )
    result = fit_model(table, spec)
    assert result["parameters"]["cor(residual)"] == approx(cor, abs=3 * result["standard_errors"]["cor(residual)"])
    assert result["upper"]["cor(residual)"] < 0


def simulate_oral_doses(lag=0.0, cv=0.0):
    rng, times = np.random.default_rng(4), np.array([0.5, 1, 1.5, 2, 3, 5, 8, 12, 24])
    ke, elapsed = 0.12 * np.exp(rng.normal(0, 0.25, (10, 1))), (times - lag).clip(min=0)
    mean = 10 * 1.2 / (1.2 - ke) * (np.exp(-ke * elapsed) - np.exp(-1.2 * elapsed))
    y = (mean + rng.normal(size=mean.shape) * np.hypot(0.3, cv * mean)) * (mean > 0)
    return {
        "ID": np.arange(10).repeat(10),
        "TIME": np.tile(np.r_[0, times], 10),
        "AMT": np.tile(np.r_[100, [0] * 9], 10),
        "DV": np.column_stack([np.zeros(10), y]).ravel(),
    }


@pytest.mark.parametrize(
    "mean",
    [
        "pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv))",
        "100 * exp(lka - lv) / (exp(lka) - exp(lcl - lv)) * (exp(-exp(lcl - lv) * TIME) - exp(-exp(lka) * TIME))",
    ],
)
def test_the_start_decides_between_exchanged_rates(mean):
    columns = simulate_oral_doses()
    kept = columns["AMT"] >= 0 if "pk1" in mean else columns["AMT"] == 0
    table = build_table({name: column[kept] for name, column in columns.items()})
    spec = ModelSpec(formula=f"DV ~ {mean} ~ (lcl + lka || ID)", family="gaussian")
    fast = fit_model(table, spec, start={"lka": 0, "lcl": 0, "lv": 2})
    slow = fit_model(table, spec, start={"lka": -2, "lcl": 0, "lv": 0})
    assert np.exp([fast["parameters"]["lka"], slow["parameters"]["lka"]]) == approx([1.2, 0.12], rel=0.3)
    assert slow["log_likelihood"] < fast["log_likelihood"]
    assert slow["other_maxima"][0]["log_likelihood"] == approx(fast["log_likelihood"], abs=1e-4)


LAGGED = "DV ~ pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv), lag = lag) ~ (lcl | ID)"


@pytest.mark.parametrize("start", [0.1, 1.7, 2.5])
def test_a_lag_is_found_from_any_interval(start):
    table, spec = build_table(simulate_oral_doses(lag=0.8)), ModelSpec(formula=LAGGED, family="gaussian")
    result = fit_model(table, spec, start={"lka": 0, "lcl": 0, "lv": 2, "lag": start})
    assert result["parameters"]["lag"] == approx(0.8, abs=0.05)


def test_zeros_within_a_lag_make_the_likelihood_unbounded():
    table = build_table(simulate_oral_doses(lag=0.8, cv=0.05))
    spec = ModelSpec(formula=LAGGED, family="gaussian", residual_error="combined")
    result = fit_model(table, spec, start={"lka": 0, "lcl": 0, "lv": 2, "lag": 0.7})
    assert 0.1 < result["parameters"]["sd(residual)"] < 0.5
    (finding,) = (finding for finding in result["findings"] if finding.code == "likelihood_unbounded")
    assert "rows 2, 12, 22," in finding.detail
    pole = result["parameters"] | {"sd(residual)": 1e-30, "cv(residual)": 0.2}
    assert evaluate_likelihood(table, spec, pole)["log_likelihood"] > result["log_likelihood"]


def test_a_maximum_at_a_kink_is_a_valid_estimate():
    g, t = np.arange(8).repeat(7), np.tile(np.arange(7.0), 8)
    rng = np.random.default_rng(0)
    y = rng.normal(size=8)[g] + (t - 3).clip(min=0) + 0.4 * (t == 4) - 0.6 * (t == 3) + rng.normal(0, 0.3, 56)
    table = build_table({"g": g, "t": t, "y": y})
    spec = ModelSpec(formula="y ~ a + b * pmax(t - change, 0) ~ (a | g)", family="gaussian")
    result = fit_model(table, spec, start={"a": 0, "b": 1, "change": 2.4})
    assert result["parameters"]["change"] == approx(3, abs=1e-5)
    assert (result["on_boundary"], get_finding_codes(result)[0]) == (["change"], "maximum_at_kink")
    linear = fit_model(
        build_table({"g": g, "x": (t - 3).clip(min=0), "y": y}), ModelSpec(formula="y ~ x + (1 | g)", family="gaussian")
    )
    assert result["log_likelihood"] == approx(linear["log_likelihood"], abs=1e-4)
    assert result["standard_errors"]["b"] == approx(linear["standard_errors"]["x"], rel=1e-3)


def test_derivatives_pass_through_an_infinite_ratio():
    """At a dose of 0 the first form divides by 0, and the second does not."""
    g, dose = np.arange(5).repeat(4), np.tile([0.0, 1, 3, 10], 5)
    table = build_table({"g": g, "dose": dose, "y": dose / (2 + dose) + np.random.default_rng(0).normal(0, 0.1, 20)})
    parameters = {"top": 1, "d50": 2, "hill": 1.3, "sd(residual)": 0.1, "sd(top|g)": 0.2}
    means = "top / (1 + (d50 / dose)^hill)", "top / (1 + exp(hill * (log(d50) - log(dose))))"
    expected, *actual = (
        evaluate_likelihood(
            table,
            ModelSpec(formula=f"y ~ {mean} ~ (top | g)", family="gaussian"),
            parameters,
            output=Output(hessian=True),
        )
        for mean in ("top / (d50^hill + dose^hill) * dose^hill", *means)
    )
    for result in actual:
        order = [result["hessian"]["names"].index(name) for name in expected["hessian"]["names"]]
        assert result["hessian"]["values"][np.ix_(order, order)] == approx(expected["hessian"]["values"], rel=1e-8)


def test_one_censoring_limit_leaves_the_scale_undetermined():
    rng, g = np.random.default_rng(0), np.arange(30).repeat(5)
    x = rng.normal(size=150)
    side = np.where(x + rng.normal(size=30)[g] + rng.normal(size=150) > 0, -1, 1)
    table = build_table({"g": g, "x": x, "y": np.full(150, 5.0), "side": side})
    spec = ModelSpec(formula="y ~ x + (1 | g)", family="gaussian", censoring="side")
    with assert_raises_error("not_identified", "sd(residual)"):
        fit_model(table, spec)
    probit = ModelSpec(formula="y ~ x + (1 | g)", family="binomial", link="probit")
    expected = fit_model(build_table({"g": g, "x": x, "y": (side < 0) * 1}), probit)["parameters"]["x"]
    assert fit_model(table, spec, hold={"sd(residual)": 1})["parameters"]["x"] == approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["ordinal", "binomial", "poisson"])
def test_secant_searches_report_the_hessian_at_the_estimates(family):
    rng = np.random.default_rng(1)
    errors = [standard_errors.compute_worst_error(family, 500, rng) for _ in range(2)]
    assert max(errors) < standard_errors.TOLERANCE


def test_an_emax_curve_is_found_from_a_start_that_is_hundreds_of_times_too_low():
    assert local_maxima.check_problem("Emax from a poor start", 180, seed=20270301).startswith("at the maximum")


def test_a_variance_of_zero_is_found_far_from_a_well_determined_maximum():
    """Ten large groups agree exactly, and seven single rows are far from them."""
    g, y = (
        np.r_[np.arange(10).repeat(60), 10:17],
        np.r_[np.tile([-1.0, 1.0], 300), 3.3, -3.3, 3.3, -3.3, 3.3, -3.3, 3.3],
    )
    result = fit_model(build_table({"g": g, "y": y}), INTERCEPT, start={"sd(1|g)": 2.5})
    assert result["parameters"]["sd(1|g)"] == 0
    assert result["log_likelihood"] == approx(-len(y) / 2 * (np.log(2 * np.pi * y.var()) + 1), abs=1e-6)
    assert result["other_maxima"][0]["parameters"]["sd(1|g)"] > 1
