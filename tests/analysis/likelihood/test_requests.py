"""Tolerances, batches, the model's description, and refusals."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration.kinds import extend_subject
from benchmarks.calibration.references import compute_reference
from marglik.analysis.likelihood import describe_model, evaluate_likelihood_batch
from marglik.analysis.options import Output
from marglik.tables.inline import read_columns
from tests.analysis.likelihood.simulated_requests import (
    request_likelihood,
    request_subjects,
    simulate_cohort,
    simulate_subject,
    stack_subjects,
)
from tests.errors import assert_raises_error, override_settings


@pytest.mark.parametrize(
    ("shape", "default"), [({}, 1e-8), ({"d": 2}, 1e-6), ({"nested": True}, 1e-6), ({"d": 3}, 1e-5), ({"d": 4}, 1e-3)]
)
def test_the_default_tolerance(shape, default):
    assert simulate_subject(**shape).request_likelihood()["integration"]["tolerance"] == default


@pytest.mark.parametrize("shape", [{}, {"link": "cloglog"}, {"family": "beta"}, {"d": 2}, {"nested": True}], ids=str)
def test_every_tolerance_down_to_rounding(shape):
    subjects = [subject.with_parameters({"sd(1|id)": 4.0}) for subject in simulate_cohort(3, **shape)]
    values, doubts = np.transpose([compute_reference(subject, 1e-14) for subject in subjects])
    for tolerance in (0.1, 1e-2, 1e-4, 1e-7, 1e-10, 1e-12, 1e-15, 1e-300):
        response = request_subjects(subjects, integration={"tolerance": tolerance})
        estimates, reported = response["subjects"]["error_estimate"], response["integration"]["tolerance"]
        assert (np.abs(response["subjects"]["log_likelihood"] - values) <= estimates + doubts).all(), tolerance
        assert estimates.max() <= reported <= max(tolerance, 1e-12)


@pytest.mark.parametrize("total", [1e-2, 1e-6])
def test_total_tolerance_counts_the_weights(total):
    subjects = [extend_subject(s, {"w": np.full(s.n_rows, 500)}, subject_weights="w") for s in simulate_cohort(8)]
    response = request_subjects(subjects, integration={"total_tolerance": total})
    assert (
        abs(response["log_likelihood"] - 500 * sum(compute_reference(s)[0] for s in subjects))
        <= response["error_estimate"]
        <= total
    )


def test_an_unattainable_tolerance_is_refused_by_subject():
    with override_settings(max_nodes=20_000), assert_raises_error("tolerance_not_met", "s0", "1e-11", "was reached"):
        request_subjects([simulate_subject(d=6, n_rows=12)], integration={"tolerance": 1e-11})


def test_impossible_responses_are_refused_by_subject():
    columns = {"id": ["fine", "stuck"], "t": [1, 0], "y": [1, 2]}
    model = {"formula": "y ~ exp(a) * t ~ (a | id)", "family": "poisson"}
    with assert_raises_error("zero_likelihood", "subject stuck", "row 2"):
        request_likelihood(columns, model, {"a": 0, "sd(a|id)": 1})


@pytest.mark.parametrize(("groups", "inner"), [("id", {}), ("id/visit", {"sd(1|id:visit)": 1})])
def test_a_variance_past_the_largest_float_is_no_likelihood_of_zero(groups, inner):
    columns = {"id": [1, 1, 2], "visit": [1, 2, 1], "y": [0.1, 0.5, 2]}
    parameters = {"(Intercept)": 0, "sd(1|id)": 1e160, "sd(residual)": 1} | inner
    with assert_raises_error("tolerance_not_met"):
        request_likelihood(columns, {"formula": f"y ~ (1 | {groups})", "family": "gaussian"}, parameters)


def test_several_modes_are_a_finding():
    columns, model = {"id": ["one", "two"], "y": [-1, 4]}, {"formula": "y ~ a^2 ~ (a | id)", "family": "gaussian"}
    (finding,) = request_likelihood(columns, model, {"a": 0.1, "sd(a|id)": 1, "sd(residual)": 0.3})["findings"]
    assert (finding.code, finding.subjects) == ("several_modes", ("two",))


def test_a_batch_is_its_requests_in_order():
    subjects = simulate_cohort(4)
    sets = [subjects[0].parameters | {"sd(1|id)": sd} for sd in (0.5, -1, 7)]
    table, output = read_columns(stack_subjects(subjects)), Output(gradient=True)
    first, problem, last = evaluate_likelihood_batch(table, subjects[0].build_spec(), sets, output=output)
    assert (problem.code, problem.pointer) == ("invalid_parameters", "/parameter_sets/1")
    for result, parameters in ((first, sets[0]), (last, sets[2])):
        assert result == request_subjects(subjects, parameters, gradient=True, subjects=False)


def test_the_description_names_and_bounds_every_parameter():
    subject = simulate_subject("gamma", "log", d=2, nested=True)
    response = describe_model(read_columns(subject.build_columns()), subject.build_spec())
    assert {p["name"]: (p.get("minimum"), p.get("maximum")) for p in response["parameters"]} == {
        "(Intercept)": (None, None),
        "x": (None, None),
        "shape(residual)": (0, None),
        "sd(1|id)": (0, None),
        "sd(z1|id)": (0, None),
        "cor(1,z1|id)": (-1, 1),
        "sd(1|id:visit)": (0, None),
    }
    assert all(parameter["meaning"] for parameter in response["parameters"])
    assert (response["n_subjects"], response["n_observations"]) == (1, 6)


def test_the_description_over_http_is_valid_input_to_a_request(client):
    data = {"columns": {"id": [1, 1, 2], "arm": ["b", "a", "b"], "y": ["no", "yes", "no"]}}
    model = {"formula": "y ~ arm + (1 | id)", "family": "binomial"}
    described = client.post("/v1/model", json={"data": data, "model": model}).json()
    assert described["model"]["levels"] == {"arm": ["a", "b"], "y": ["no", "yes"]}
    zeros = {parameter["name"]: 0 for parameter in described["parameters"]}
    response = client.post("/v1/likelihood", json={"data": data, "model": described["model"], "parameters": zeros})
    assert response.json()["log_likelihood"] == pytest.approx(-3 * np.log(2), abs=1e-8)


@pytest.mark.parametrize(
    ("dropped", "added", "mentions"),
    [
        ("x", {}, ["Missing: x", "cor(1,z1|id)"]),
        ("", {"age": 1}, ["Unknown: age", "(Intercept)"]),
        ("", {"var(1|id)": 1}, ["sd(1|id)", "var(1|id)"]),
        ("", {"cor(z1,1|id)": 0}, ["cor(1,z1|id)", "cor(z1,1|id)"]),
        ("", {"sd(1 | id)": 1}, ["sd(1|id)", "sd(1 | id)"]),
        ("", {"sd(1|id)": -1}, ["sd(1|id)"]),
        ("", {"cor(1,z1|id)": 1.01}, ["cor(1,z1|id)"]),
        ("cor(1,z1|id)", {"cov(1,z1|id)": 50}, ["cov(1,z1|id)", "semi-definite"]),
        ("", {"cor(1,z1|id)": 0.9, "cor(1,z2|id)": 0.9, "cor(z1,z2|id)": -0.9}, ["semi-definite"]),
        ("", {"threshold(2)": -50}, ["threshold(2)", "threshold(1)"]),
    ],
)
def test_bad_parameters_are_refused_by_name(dropped, added, mentions):
    subject = simulate_subject("ordinal" if "threshold(2)" in added else "binomial", d=3)
    kept = {name: value for name, value in subject.parameters.items() if name != dropped}
    with assert_raises_error("invalid_parameters", *mentions):
        replace(subject, parameters=kept | added).request_likelihood()


@pytest.mark.parametrize(("structure", "cor"), [("ar1", -0.5), ("exchangeable", -0.2), ("ar1", 1)])
def test_a_residual_correlation_that_makes_no_covariance(structure, cor):
    dependence, times = {"structure": structure, "time": "time"}, {"time": np.arange(6) / 2}
    with assert_raises_error("invalid_parameters", "cor(residual)"):
        extend_subject(
            simulate_subject("gaussian", "identity"), times, {"cor(residual)": cor}, residual_correlation=dependence
        ).request_likelihood()
