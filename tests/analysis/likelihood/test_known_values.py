"""Closed forms, and the ECG crossover trial."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from benchmarks.calibration.kinds import extend_subject
from tests.analysis.likelihood.simulated_requests import request_likelihood, simulate_subject

EXAMPLES = Path(__file__).parents[3] / "examples"
NEAR_MAXIMUM = {"(Intercept)": -5.119, "treatment": 1.863, "period": 1.038}
U = np.linspace(-12, 12, 4801)


def test_the_ecg_trial():
    table = pd.read_csv(EXAMPLES / "ecg.csv")
    eta = (-5.119 + 1.863 * table.treatment + 1.038 * table.period).to_numpy()[:, None] + 4.943 * U
    rows = pd.DataFrame(special.log_expit((2 * table.response.to_numpy()[:, None] - 1) * eta))
    expected = np.log(np.trapezoid(np.exp(rows.groupby(table.id).sum()) * stats.norm.pdf(U), U))
    assert expected.sum() == pytest.approx(-68.130, abs=5e-4)

    model = {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"}
    response = request_likelihood(table.to_dict("list"), model, NEAR_MAXIMUM | {"sd(1|id)": 4.943}, gradient=True)
    assert response["subjects"]["log_likelihood"] == pytest.approx(expected, abs=1e-8)
    assert abs(response["log_likelihood"] - expected.sum()) <= response["error_estimate"]
    assert (response["n_subjects"], response["n_observations"], response["n_skipped"]) == (67, 134, 0)
    assert max(map(abs, response["gradient"].values())) < 0.01

    model |= {"formula": "response ~ treatment + period + (1 | pattern)", "subject_weights": "count"}
    counts = pd.read_csv(EXAMPLES / "ecg_counts.csv").to_dict("list")
    response = request_likelihood(counts, model, NEAR_MAXIMUM | {"sd(1|pattern)": 4.943})
    assert response["log_likelihood"] == pytest.approx(expected.sum(), abs=67e-8)


@pytest.mark.parametrize("sd", [0, 0.02, 1, 100])
@pytest.mark.parametrize("eta", [-30, -2, 0.5])
def test_one_probit_row(eta, sd):
    model = {"formula": "y ~ (1 | id)", "family": "binomial", "link": "probit"}
    response = request_likelihood({"id": [1], "y": [1]}, model, {"(Intercept)": eta, "sd(1|id)": sd})
    assert response["log_likelihood"] == pytest.approx(special.log_ndtr(eta / np.hypot(1, sd)), abs=1e-8)


@pytest.mark.parametrize("sd", [0.3, 5, 100])
def test_three_probit_successes_are_an_orthant(sd):
    model = {"formula": "y ~ 0 + (1 | id)", "family": "binomial", "link": "probit"}
    response = request_likelihood({"id": [1] * 3, "y": [1] * 3}, model, {"sd(1|id)": sd})
    orthant = 1 / 8 + 3 * np.arcsin(sd**2 / (1 + sd**2)) / (4 * np.pi)
    assert response["log_likelihood"] == pytest.approx(np.log(orthant), abs=1e-8)


@pytest.mark.parametrize(("shape", "rate"), [(0.01, None), (2.0, 0.5), (1e4, None)])
def test_poisson_with_a_gamma_effect_is_negative_multinomial(shape, rate):
    y, exposure = np.array([0, 4, 11]), np.array([0.5, 2, 3])
    model = {"formula": "y ~ 0 + offset(log(t)) + (1 | id)", "family": "poisson"}
    model["random_effects"] = {"id": {"distribution": "gamma"}}
    parameters = {"shape(1|id)": shape} | ({"rate(1|id)": rate} if rate else {})
    response = request_likelihood({"id": [1] * 3, "y": y.tolist(), "t": exposure.tolist()}, model, parameters)
    total = stats.nbinom.logpmf(15, shape, 1 / (1 + 5.5 / (rate or shape)))
    assert response["log_likelihood"] == pytest.approx(
        total + stats.multinomial.logpmf(y, 15, exposure / 5.5), abs=1e-8
    )


@pytest.mark.parametrize("structure", [None, "ar1", "exchangeable"])
@pytest.mark.parametrize(("d", "nested"), [(1, False), (3, False), (8, False), (1, True), (2, True)])
@pytest.mark.parametrize(("family", "link"), [("gaussian", "identity"), ("lognormal", "log")])
def test_linear_models_are_multivariate_normal(family, link, d, nested, structure):
    subject = simulate_subject(family, link, n_rows=7, d=d, nested=nested)
    time, y, residuals = np.array([3, 0, 0.5, 9, 4, 4.25, 7]), subject.columns["y"], np.eye(7)
    if structure:
        dependence = {"structure": structure, "time": "time"}
        subject = extend_subject(subject, {"time": time}, {"cor(residual)": 0.6}, residual_correlation=dependence)
        residuals = 0.6 ** np.abs(time[:, None] - time) if structure == "ar1" else 0.6 + 0.4 * residuals
    covariance = (
        subject.build_effect_design() @ subject.build_covariance() @ subject.build_effect_design().T
        + subject.parameters["sd(residual)"] ** 2 * residuals
    )
    if nested:
        covariance += 0.8**2 * np.equal.outer(*[subject.columns["visit"]] * 2)
    distribution = stats.multivariate_normal(subject.compute_fixed_predictor().astype(float), covariance)
    exact = distribution.logpdf(y) if family == "gaussian" else distribution.logpdf(np.log(y)) - np.log(y).sum()
    assert subject.request_likelihood()["log_likelihood"] == pytest.approx(exact, abs=1e-11)


def test_a_cauchy_effect_and_a_normal_error_make_the_voigt_profile():
    model = {
        "formula": "y ~ 0 + (1 | id)",
        "family": "gaussian",
        "random_effects": {"id": {"distribution": "student_t"}},
    }
    y = [0, 3, 9, 1e4]
    response = request_likelihood({"id": y, "y": y}, model, {"sd(residual)": 1.5, "scale(1|id)": 0.01, "df(1|id)": 1})
    assert response["subjects"]["log_likelihood"] == pytest.approx(
        np.log(special.voigt_profile(y, 1.5, 0.01)), abs=1e-8
    )


def test_three_levels_of_nesting():
    columns = {"a": [1] * 4, "b": [1, 1, 1, 2], "c": [1, 1, 2, 3], "y": [1, 0, 1, 1]}
    parameters = {"(Intercept)": 0.3, "sd(1|a)": 1.2, "sd(1|b)": 0.7, "sd(1|c)": 1.5}
    response = request_likelihood(
        columns, {"formula": "y ~ (1 | a) + (1 | b) + (1 | c)", "family": "binomial"}, parameters
    )
    u = np.linspace(-8, 8, 65)
    weights = stats.norm.pdf(u) / 4
    p = special.expit(0.3 + 1.2 * u[:, None, None] + 0.7 * u[:, None] + 1.5 * u)
    mixed, success = (p * (1 - p)) @ weights, p @ weights
    expected = np.log(((mixed * success) @ weights * (success @ weights)) @ weights)
    assert response["log_likelihood"] == pytest.approx(expected, abs=response["integration"]["tolerance"])


def test_the_conditional_construction_at_given_effects():
    columns = {"id": ["a", "b", "a"], "t": [0, 1, 2], "y": [1, 0, 4]}
    parameters = {"(Intercept)": 0.1, "sd(1|id)": 1, "sd(t|id)": 1, "cor(1,t|id)": 0}
    given = {"id": ["b", "a"], "1|id": [-1, 0.5], "t|id": [0.2, 0.3]}
    model = {"formula": "y ~ (1 + t | id)", "family": "poisson"}
    response = request_likelihood(columns, model, parameters, construction="conditional", at_effects=given, fitted=True)
    means = np.exp([0.6, -0.7, 1.2])
    assert response["log_likelihood"] == pytest.approx(stats.poisson.logpmf(columns["y"], means).sum(), abs=1e-13)
    assert response["fitted"]["at_mode"] == pytest.approx(means, rel=1e-14)
