import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec
from marglik.model.preparation import prepare_design
from tests.analysis.gee.reference import NAMES, build_table, compute_reference_gee, fit_model, get_vector, simulate_data

CORRELATIONS = ["independence", "exchangeable", "ar1", "unstructured"]
ESTIMATORS = ["cr2", "sandwich", "jackknife", "mancl_derouen", "fay_graubard"]


def assert_matches_reference(data, family, link, correlation, estimators=ESTIMATORS, columns=("x", "arm"), omitted=()):
    response = "cbind(y, n - y)" if data["n"].max() > 1 else "y"
    formula, names = f"{response} ~ {' + '.join(columns)} + offset(o) + (1 | id)", ["(Intercept)", *columns]
    results = {name: fit_model(data, family, correlation, name, formula, link=link) for name in estimators}
    result = results["cr2"]
    step, scale, alpha, covariances, degrees_of_freedom = compute_reference_gee(
        data, family, link, correlation, get_vector(result, "parameters", names), columns
    )
    assert_allclose(step, 0, atol=1e-8)
    assert_allclose(result["scale"], scale, rtol=1e-10)
    correlation_fields = result["pairwise_correlations"] if correlation == "unstructured" else result
    assert_allclose(correlation_fields.get("correlation", 0), alpha, atol=1e-9)
    reported_indices = [index for index, name in enumerate(names) if name not in omitted]
    names, degrees_of_freedom = (
        [names[index] for index in reported_indices],
        np.array(degrees_of_freedom)[reported_indices],
    )
    covariances = {name: matrix[np.ix_(reported_indices, reported_indices)] for name, matrix in covariances.items()}
    assert list(result["standard_errors"]) == names
    assert_allclose(get_vector(result, "degrees_of_freedom", names), degrees_of_freedom, rtol=1e-7)
    half_width = special.stdtrit(degrees_of_freedom, 0.975) * np.sqrt(np.diag(covariances["cr2"]))
    assert_allclose(get_vector(result, "upper", names) - get_vector(result, "lower", names), 2 * half_width, rtol=1e-7)
    for name, item in results.items():
        errors = np.sqrt(np.diag(covariances[name]))
        difference = (item["parameter_covariance"]["values"] - covariances[name]) / np.outer(errors, errors)
        assert_allclose(difference, 0, atol=2e-8, err_msg=name)
    return result


@pytest.mark.parametrize("correlation", CORRELATIONS)
@pytest.mark.parametrize(
    ("family", "link", "trials"),
    [
        ("binomial", "logit", 1),
        ("binomial", "probit", 6),
        ("binomial", "cloglog", 1),
        ("poisson", "log", 1),
        ("gaussian", "identity", 1),
        ("gaussian", "log", 1),
        ("gamma", "log", 1),
    ],
)
def test_matches_dense_formulas(family, link, trials, correlation):
    assert_matches_reference(simulate_data(family, link, 60, trials=trials), family, link, correlation)


@pytest.mark.parametrize("correlation", ["exchangeable", "ar1"])
def test_few_large_clusters(correlation):
    assert_matches_reference(
        simulate_data("poisson", "log", 6, 120), "poisson", "log", correlation, ["cr2", "mancl_derouen"]
    )


def test_many_coefficients():
    data = simulate_data("poisson", "log", 80)
    data |= {f"z{k}": z for k, z in enumerate(np.random.default_rng(1).normal(size=(12, len(data["y"]))))}
    assert_matches_reference(data, "poisson", "log", "ar1", columns=["x", *(f"z{k}" for k in range(12))])


def test_fractional_times_in_any_unit():
    data = simulate_data("gamma", "log")
    data["t"] = data["t"] + np.random.default_rng(1).uniform(0, 0.9, len(data["t"]))
    days = assert_matches_reference(data, "gamma", "log", "ar1")
    seconds = fit_model(data | {"t": data["t"] * 86400}, "gamma", "ar1")
    assert_allclose(get_vector(seconds, "upper"), get_vector(days, "upper"), rtol=1e-8)
    assert_allclose(seconds["correlation"] ** 86400, days["correlation"], rtol=1e-8)


def test_negative_ar1_needs_integer_gaps():
    data = simulate_data("gaussian", "identity", 40, 2)
    data["y"] = data["y"] + 1.5 * np.cos(data["id"]) * (-1) ** data["t"]
    assert assert_matches_reference(data, "gaussian", "identity", "ar1")["correlation"] < -0.1
    halved = fit_model(data | {"t": data["t"] / 2}, "gaussian", "ar1")
    assert halved["correlation"] == 0
    assert [finding.code for finding in halved["findings"]] == ["correlation_on_boundary"]
    assert_allclose(get_vector(halved, "upper"), get_vector(fit_model(data, "gaussian", "independence"), "upper"))


@pytest.mark.parametrize("contamination", [0, 1e-3])
def test_cluster_with_unit_leverage(contamination):
    data = simulate_data("poisson", "log", 20)
    data["arm"] = (data["id"] == 3) + contamination * data["arm"]
    result = assert_matches_reference(
        data, "poisson", "log", "exchangeable", ["cr2", "fay_graubard"], omitted=[] if contamination else ["arm"]
    )
    assert [finding.subjects for finding in result["findings"]] == ([] if contamination else [("3",)])
    if not contamination:
        with pytest.raises(MarglikError, match="subject '3' has a leverage of 1"):
            fit_model(data, "poisson", estimator="mancl_derouen")


@pytest.mark.parametrize("correlation", CORRELATIONS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_weight_is_a_number_of_copies(correlation, estimator):
    data = pd.DataFrame(simulate_data("poisson", "log", 60)).assign(w=lambda d: d.id % 3)
    copies = pd.concat([data[data.w > k].assign(id=lambda d, k=k: d.id + 100 * k) for k in (0, 1)])
    split_weights = pd.concat([data.assign(w=data.w * 0.25), data.assign(w=data.w * 0.75, id=data.id + 100)])
    replicated = fit_model(copies, "poisson", correlation, estimator)
    for weighted in (data, split_weights):
        result = fit_model(weighted, "poisson", correlation, estimator, subject_weights="w")
        for field in ("parameters", "standard_errors", "upper"):
            assert_allclose(get_vector(result, field), get_vector(replicated, field), rtol=1e-7)


def test_matches_statsmodels_under_independence():
    data = simulate_data("poisson", "log")
    x = np.column_stack([data["n"], data["x"], data["arm"]])
    peer = sm.GEE(data["y"], x, data["id"], offset=data["o"], family=sm.families.Poisson())
    for estimator, covariance_type in [("sandwich", "robust"), ("mancl_derouen", "bias_reduced")]:
        result, expected = (
            fit_model(data, "poisson", "independence", estimator),
            peer.fit(ctol=1e-12, cov_type=covariance_type),
        )
        assert_allclose(get_vector(result, "parameters"), expected.params, rtol=1e-7)
        assert_allclose(get_vector(result, "standard_errors"), expected.bse, rtol=1e-7)


def test_large_offsets_in_covariate_and_response_keep_accuracy():
    data = simulate_data("gaussian", "identity")
    shifted = fit_model(data | {"x": data["x"] + 1e6, "y": data["y"] + 1e7}, "gaussian")
    assert_allclose(
        get_vector(shifted, "upper", NAMES[1:]), get_vector(fit_model(data, "gaussian"), "upper", NAMES[1:]), rtol=1e-6
    )


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_rows_with_probability_one_do_not_change_the_fit(link):
    data = pd.DataFrame(simulate_data("binomial", link))
    extreme = pd.concat([data, data[:1].assign(x=5000, y=1, t=9), data[:1].assign(x=-5000, y=0, t=10)])
    results = [fit_model(item, "binomial", "independence", link=link) for item in (data, extreme)]
    assert_allclose(*(get_vector(result, "upper") for result in results), rtol=1e-7)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("x + (1 | id) + arm", "x + arm"),
        ("(1 | id)", "1"),
        ("(1 | id) - 1 + x", "- 1 + x"),
        ("(x + (1 | id)) + I(arm | t > 2)", "(x) + I(arm | t > 2)"),
    ],
)
def test_returned_model_has_no_cluster_term(terms, expected):
    data = simulate_data("gaussian", "identity")
    result = fit_model(data, "gaussian", formula=f"y ~ {terms}")
    assert result["model"]["formula"] == f"y ~ {expected}"
    names = prepare_design(build_table(data), ModelSpec(**result["model"])).fixed_names
    assert list(result["standard_errors"]) == list(names)
    assert result["parameters"]["sd(residual)"] == pytest.approx(result["scale"] ** 0.5)


def test_rows_without_a_time_are_rejected_or_dropped():
    data = pd.DataFrame(simulate_data("poisson", "log"))
    with_missing_time = data.assign(t=data.t.mask(data.index == 6))
    with pytest.raises(MarglikError, match="row 7"):
        fit_model(with_missing_time, "poisson", "ar1")
    result = fit_model(with_missing_time, "poisson", "ar1", missing="drop")
    assert (result["n_observations"], result["n_skipped"]) == (len(data) - 1, 1)
    assert_allclose(get_vector(result, "upper"), get_vector(fit_model(data.drop(index=6), "poisson", "ar1"), "upper"))


def test_single_rows_are_a_finding():
    data = simulate_data("poisson", "log")
    result = fit_model(data | {"id": np.arange(len(data["y"]))}, "poisson", "ar1")
    assert [finding.code for finding in result["findings"]] == ["one_row_per_subject"]
    assert "correlation" not in result


@pytest.mark.parametrize(
    ("changes", "code", "mention"),
    [
        ({"family": "negative_binomial"}, "unsupported_model", "negative_binomial"),
        ({"formula": "y ~ x + (x | id)"}, "unsupported_model", "cluster"),
        ({"formula": "y ~ x + (1 | id/t)"}, "unsupported_model", "cluster"),
        ({"formula": "y ~ x"}, "unsupported_model", "cluster"),
        ({"formula": "y ~ a * x ~ (a | id)", "family": "gaussian"}, "unsupported_model", "nonlinear"),
        ({"marginalized": True}, "unsupported_model", "marginalized"),
        ({"random_effects": {"id": {"distribution": "gamma"}}}, "unsupported_model", "random_effects"),
        ({"family": "gaussian", "censoring": "arm"}, "unsupported_model", "censoring"),
        ({"family": "gaussian", "residual_error": "combined"}, "unsupported_model", "residual_error"),
        ({"correlation": "ar1", "time": None}, "invalid_request", "time"),
        ({"correlation": "ar1", "time": "arm"}, "invalid_data", "same 'arm'"),
        ({"formula": "y ~ x + I(2 * x) + (1 | id)"}, "not_identified", "'x'"),
        ({"formula": "y ~ x + I(y == 0) + (1 | id)"}, "no_finite_estimate", "y == 0"),
        ({"formula": "y ~ I(2 * y) + (1 | id)", "family": "gaussian"}, "not_identified", "exactly"),
        ({"formula": "y ~ x + (1 | n)"}, "not_identified", "two clusters"),
        ({"formula": "y ~ x + (1 | arm)", "estimator": "jackknife"}, "not_identified", "more than 4"),
    ],
)
def test_invalid_models_are_rejected(changes, code, mention):
    with pytest.raises(MarglikError) as raised:
        fit_model(simulate_data("poisson", "log"), **{"family": "poisson"} | changes)
    assert raised.value.code == code
    assert mention in raised.value.detail


@pytest.mark.parametrize("correlation", CORRELATIONS[1:])
def test_correlation_above_one_is_rejected(correlation):
    data = {"id": [1, 1, 2, 2, 3, 4, 5], "t": [1, 2, 1, 2, 1, 1, 1], "y": [5, 6, -5, -6, 0, 1, -1]}
    with pytest.raises(MarglikError, match="not positive definite"):
        fit_model(data, "gaussian", correlation, formula="y ~ 1 + (1 | id)")


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_extreme_units_scale_the_result_or_are_rejected(unit):
    data = simulate_data("poisson", "log", 30)
    unscaled, scaled = fit_model(data, "poisson"), fit_model(data | {"x": data["x"] * unit}, "poisson")
    assert_allclose(scaled["upper"]["x"] * unit, unscaled["upper"]["x"], rtol=1e-7)
    with pytest.raises(MarglikError, match=r"'x' .* units"):
        fit_model(data | {"x": data["x"] * unit**2}, "poisson")
