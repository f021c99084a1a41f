"""Default intervals, their transfer to predictions, and robust errors, with few clusters."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from benchmarks.interval_coverage import simulate_trial
from marglik.analysis.fit import fit_model
from marglik.likelihood.options import Integration
from tests.analysis.fit.simulated_fits import simulate_problem


def post_json(client, operation, columns, **request):
    data = {"columns": {name: np.asarray(column).tolist() for name, column in columns.items()}}
    response = client.post(f"/v1/{operation}", json={"data": data, **request})
    assert response.status_code == 200, response.text
    return response.json()


def fit_gaussian(client, columns, formula="y ~ arm + (1 | id)", **request):
    return post_json(client, "fit", columns, model={"formula": formula, "family": "gaussian"}, **request)


def simulate_balanced(cluster_count, row_count=5):
    rng, ids = np.random.default_rng(3), np.arange(cluster_count).repeat(row_count)
    time = np.tile(np.arange(row_count), cluster_count)
    intercepts, slopes = rng.normal(0, 2, (2, cluster_count))
    y = rng.normal(intercepts[ids] + ids % 2)
    return {"id": ids, "arm": ids % 2, "time": time, "y": y, "growth": y + slopes[ids] * time}


def get_limits(response, name):
    return response["lower"][name], response["upper"][name]


def simulate_unbalanced():
    ids, index = np.arange(7).repeat([2, 9, 4, 6, 3, 8, 5]), np.arange(37)
    x = np.cos(2 * index)
    return {"id": ids, "arm": ids % 2, "x": x, "y": np.sin(index**2) + 1.5 * np.sin(3 * ids + 1) + 0.5 * x}


@pytest.mark.parametrize(
    ("cluster_count", "method"), [(6, "satterthwaite"), (30, "satterthwaite"), (120, "between_within")]
)
def test_balanced_trial_gives_the_t_interval_of_cluster_means(client, cluster_count, method):
    columns = simulate_balanced(cluster_count)
    response, means = fit_gaussian(client, columns), columns["y"].reshape(cluster_count, -1).mean(axis=1)
    assert response["interval_method"] == method
    assert response["degrees_of_freedom"]["arm"] == approx(cluster_count - 2, rel=5e-3)
    assert get_limits(response, "arm") == approx(
        stats.ttest_ind(means[1::2], means[::2]).confidence_interval(), abs=0.01
    )
    wald = fit_gaussian(client, columns, intervals="wald")
    assert wald["interval_method"] == "wald" and set(wald["parameter_covariance"]) == {"names", "values"}
    assert wald["standard_errors"] == response["standard_errors"]
    assert get_limits(wald, "arm") == approx(
        stats.norm.interval(0.95, wald["parameters"]["arm"], wald["standard_errors"]["arm"])
    )


def test_random_slope_gives_the_t_interval_of_cluster_slopes(client):
    columns = simulate_balanced(7)
    response = fit_gaussian(client, columns, "growth ~ time + (1 + time | id)")
    slopes = np.polyfit(np.arange(5), columns["growth"].reshape(7, 5).T, 1)[0]
    assert get_limits(response, "time") == approx(stats.ttest_1samp(slopes, 0).confidence_interval(), abs=2e-3)


def test_residual_sd_gets_the_chi_squared_interval(client):
    columns = simulate_balanced(6)
    sum_of_squares = 5 * columns["y"].reshape(6, 5).var(axis=1).sum()
    expected = np.sqrt(sum_of_squares / stats.chi2.ppf([0.975, 0.025], 24))
    assert get_limits(fit_gaussian(client, columns), "sd(residual)") == approx(expected, rel=2e-3)


def test_restricted_variance_is_positive_where_the_fit_ends_at_zero(client):
    # The mean square between clusters is 1.2 times that within: above 1, but below n / (n - p) = 1.5.
    means = np.array([-1, -1, 0, 0, 1, 1]) * np.sqrt(1.2 / 3)
    ids = np.arange(6).repeat(3)
    response = fit_gaussian(client, {"id": ids, "arm": ids % 2, "y": means[ids] + np.tile([-1, 0, 1], 6)})
    assert response["on_boundary"] == ["sd(1|id)"]
    assert get_limits(response, "arm") == approx(
        stats.ttest_ind(means[1::2], means[::2]).confidence_interval(), rel=5e-3
    )


def test_unbalanced_trial_is_close_to_lmertest(client):
    response = fit_gaussian(client, simulate_unbalanced(), "y ~ arm + x + (1 | id)")
    covariance = response["parameter_covariance"]
    # From summary(lmerTest::lmer(y ~ arm + x + (1 | id))).
    assert np.sqrt(np.diag(covariance["adjusted_values"]))[:3] == approx([0.253184, 0.363292, 0.127648], rel=0.02)
    assert covariance["degrees_of_freedom"][:3] == approx([5.771, 4.569, 29.361], rel=0.05)


def test_zero_residual_degrees_of_freedom_is_reported(client):
    response = fit_gaussian(client, simulate_balanced(2))
    assert {"few_clusters", "cluster_settles_coefficient"} <= {finding["code"] for finding in response["findings"]}


def test_prediction_does_not_depend_on_the_origin_of_a_covariate(client):
    columns = simulate_unbalanced()
    centred = fit_gaussian(client, columns, "y ~ x + (1 | id)")
    shifted = fit_gaussian(client, columns | {"x": columns["x"] + 50}, "y ~ x + (1 | id)")
    fields = {key: shifted[key] for key in ("model", "parameters", "parameter_covariance")}
    rows = post_json(client, "predictions", {"x": [50]}, **fields)["rows"]
    assert (*rows["lower"], *rows["upper"]) == approx(get_limits(centred, "(Intercept)"), abs=2e-3)


@pytest.mark.parametrize(
    ("operation", "family", "contrast"), [("gee", "binomial", "odds_ratio"), ("fit", "poisson", "ratio")]
)
def test_contrast_has_the_interval_of_its_coefficient(client, operation, family, contrast):
    table = simulate_trial(np.random.default_rng(2), "unbalanced", family, 7)[0]
    columns = {name: table.read_numbers(name) for name in ("id", "arm", "y")}
    response = post_json(client, operation, columns, model={"formula": "y ~ arm + (1 | id)", "family": family})
    fields = {key: response[key] for key in ("model", "parameters", "parameter_covariance")}
    request = {"variable": "arm", "reference": 0, "comparison": 1}
    ratio = post_json(client, "predictions", columns, contrast=request, **fields)["contrast"][contrast]
    assert (ratio["lower"], ratio["upper"]) == approx(np.exp(get_limits(response, "arm")), rel=1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"degrees_of_freedom": [3, 4]},
        {"degrees_of_freedom": [0]},
        {"adjusted_values": [[-1]]},
        {"adjusted_values": [[1, 2]]},
        {"adjusted_derivatives": [[[1]]]},
        {"degrees_of_freedom": [3], "adjusted_values": [[1]], "adjusted_derivatives": [[[1, 2]]]},
    ],
)
def test_malformed_small_sample_fields_are_refused(client, fields):
    request = {
        "data": {"columns": {"x": [1]}},
        "model": {"formula": "y ~ x + (1 | id)", "family": "poisson"},
        "parameters": {"(Intercept)": 0, "x": 1, "sd(1|id)": 1},
        "parameter_covariance": {"names": ["x"], "values": [[1]], **fields},
    }
    assert client.post("/v1/predictions", json=request).json()["code"] == "invalid_request"


@pytest.mark.parametrize(("operation", "field"), [("fit", "robust_standard_errors"), ("gee", "standard_errors")])
def test_only_treated_cluster_leaves_no_robust_error(client, operation, field):
    columns = simulate_balanced(8)
    model = {"formula": "y ~ arm + time + (1 | id)", "family": "gaussian"}
    response = post_json(client, operation, columns | {"arm": 1 * (columns["id"] == 3)}, model=model)
    assert "arm" not in response[field] and min(response[field]["(Intercept)"], response[field]["time"]) > 0.01
    assert [(f["code"], f["subjects"]) for f in response["findings"]] == [("cluster_settles_coefficient", ["3"])]


def test_a_fixed_rule_gets_the_correction_of_the_integral():
    table, spec, _ = simulate_problem("poisson", subjects=8)
    exact, fixed = (
        fit_model(table, spec),
        fit_model(table, spec, integration=Integration(method="gauss_hermite", nodes=25)),
    )
    assert fixed["interval_method"] == "satterthwaite"
    assert fixed["upper"] == approx(exact["upper"], rel=1e-3)
