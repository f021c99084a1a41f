"""Findings that involve no test of significance."""

import numpy as np
import pytest

from benchmarks.findings import Scenario
from tests.analysis.diagnostics.helpers import ECG_FIT, ECG_MODEL, index_findings, read_example, request_diagnostics


def test_a_grouping_that_names_rows():
    columns, model, parameters = Scenario("poisson", 10, 3).build_request(np.random.default_rng(0))
    assert "one_row_per_subject" not in index_findings(request_diagnostics(columns, model, parameters))
    assert "one_row_per_subject" in index_findings(
        request_diagnostics(columns | {"id": list(range(30))}, model, parameters)
    )


@pytest.mark.parametrize(("name", "value"), [("sd(t|id)", 0.0), ("sd(1|id)", 1e-7), ("cor(1,t|id)", -1.0)])
def test_a_singular_covariance_names_its_parameter(name, value):
    columns, model, parameters = Scenario("poisson", 30, 4, slope=0.5).build_request(np.random.default_rng(0))
    assert (
        name
        in index_findings(request_diagnostics(columns, model, parameters | {name: value}))["singular_covariance"][
            "detail"
        ]
    )


def test_a_slope_in_small_units_is_not_singular():
    columns, model, parameters = Scenario("poisson", 30, 4, slope=0.5).build_request(np.random.default_rng(0))
    columns["t"] = [1e7 * t for t in columns["t"]]
    reply = request_diagnostics(columns, model, parameters | {"t": 0.5e-7, "sd(t|id)": 0.5e-7})
    assert "singular_covariance" not in index_findings(reply)


def test_the_sampling_zero_in_any_order_of_rows():
    ecg = read_example("ecg.csv")
    placebo_first = {str(subject) for subject, order in zip(ecg["id"], ecg["sequence"], strict=True) if order == "P-A"}
    shuffled = np.r_[0, 1, 2 + np.random.default_rng(0).permutation(132)]
    for columns in (ecg, {name: [column[i] for i in shuffled] for name, column in ecg.items()}):
        reply = request_diagnostics(columns, ECG_MODEL, ECG_FIT)
        (finding,) = (each for each in reply["findings"] if each["code"] == "empty_response_pattern")
        assert "Of the 34 subjects" in finding["detail"]
        assert "(rows 1, 2), none has the responses (1, 0)." in finding["detail"]
        assert set() < set(finding["subjects"]) <= placebo_first


@pytest.mark.parametrize(("weights", "empty"), [("count", True), ("count_probe", False)])
def test_a_pattern_is_empty_when_its_weight_is(weights, empty):
    counts = read_example("ecg_counts.csv")
    reply = request_diagnostics(counts | {"id": counts["pattern"]}, ECG_MODEL | {"subject_weights": weights}, ECG_FIT)
    assert ("empty_response_pattern" in index_findings(reply)) == empty


def test_ordinal_patterns_are_given_by_their_levels():
    levels = ["low", "mid", "high"]
    pairs = [(a, b) for a in levels for b in levels if (a, b) != ("high", "low")] * 6
    columns = {"id": [i // 2 for i in range(96)], "t": [0, 1] * 48, "y": [y for pair in pairs for y in pair]}
    model = {"formula": "y ~ t + (1 | id)", "family": "ordinal", "levels": {"y": levels}}
    reply = request_diagnostics(columns, model, {"t": 0.3, "threshold(1)": -0.7, "threshold(2)": 0.7, "sd(1|id)": 1})
    assert "none has the responses (high, low)." in index_findings(reply)["empty_response_pattern"]["detail"]


@pytest.mark.parametrize(("sd", "has_bimodal"), [(0.5, True), (2.5, False)])
def test_bimodal_mixture_posteriors_match_a_dense_grid(sd, has_bimodal):
    y, b = np.linspace(-30, 30, 13), np.linspace(-25, 25, 5001)
    prior = 0.3 * np.exp(-(((b + 2) / sd) ** 2) / 2) + 0.7 * np.exp(-(((b - 2) / sd) ** 2) / 2)
    posterior = prior * np.exp(-((y[:, None] - b) ** 2) / (2 * 3**2))
    peaks = (posterior[:, 1:-1] > posterior[:, :-2]) & (posterior[:, 1:-1] > posterior[:, 2:])
    bimodal = (peaks & (posterior[:, 1:-1] > 1e-4 * posterior.max(axis=1, keepdims=True))).sum(axis=1) > 1
    distribution = {"distribution": "mixture", "points": [[-2], [2]], "probabilities": [0.3, 0.7]}
    model = {"formula": "y ~ 0 + (1 | id)", "family": "gaussian", "random_effects": {"id": distribution}}
    reply = request_diagnostics({"id": list(range(13)), "y": y.tolist()}, model, {"sd(1|id)": sd, "sd(residual)": 3})
    assert bimodal.any() == has_bimodal
    assert index_findings(reply).get("several_modes", {"subjects": []})["subjects"] == list(
        map(str, np.flatnonzero(bimodal))
    )


def test_modes_within_one_integral_are_reported():
    model = {"formula": "y ~ a^2 ~ (a | id)", "family": "gaussian"}
    columns = {"id": ["two roots", "one"], "y": [4, -1]}
    reply = request_diagnostics(columns, model, {"a": 0.1, "sd(a|id)": 2, "sd(residual)": 0.5})
    assert index_findings(reply)["several_modes"]["subjects"] == ["two roots"]
