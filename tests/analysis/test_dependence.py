import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import (
    DISTRIBUTIONS,
    FAMILIES,
    FAMILY_IDS,
    INVERSES,
    build_distribution,
    predict_rows,
    run_dependence,
)
from tests.errors import assert_raises_error, override_settings

T = np.array([1.5, -2.0, 0.0])
LINE = {"(Intercept)": 0, "t": 1}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("case", FAMILIES, ids=FAMILY_IDS)
def test_every_family_and_distribution_matches_a_grid(case, name):
    family, link, options, residual, factor, variance = case
    spec, effect_parameters, (b, w) = build_distribution(name)
    model = {"link": link, "random_effects": {"id": spec}, **options}
    request = {"t": T}, "y ~ t + (1 | id)", family, LINE | residual | effect_parameters, model
    if (name, link) == ("student_t", "log"):
        with assert_raises_error("integral_diverges"):
            run_dependence(*request)
        return
    result, m = run_dependence(*request), factor * INVERSES[link](T[:, None] + b)
    assert_allclose(result["between"], np.cov(m, aweights=w, ddof=0), rtol=1e-10)
    assert_allclose(result["within"], np.diag(variance(m) @ w), rtol=1e-10)
    assert_allclose(np.diag(result["covariance"]), predict_rows(*request)["variance"], rtol=1e-10)
    assert_array_equal(result["correlation"], result["correlation"].T)


@pytest.mark.parametrize("size", [0, 1e-4, 1, 12])
def test_a_random_slope_of_any_size(size):
    effect_parameters = {"sd(1|id)": size, "sd(t|id)": size / 2, "cor(1,t|id)": 0.6}
    result = run_dependence({"t": T}, "y ~ t + (1 + t | id)", "binomial", LINE | effect_parameters)
    u, w = grids.build_normal_grid(size, 0.025 if size > 1 else 0.2, 8)
    first, second = (node.ravel() for node in np.meshgrid(u, u))
    m = special.expit(T[:, None] * (1 + 0.3 * first + 0.4 * second) + first)
    assert_allclose(result["between"], np.cov(m, aweights=np.outer(w, w).ravel(), ddof=0), rtol=1e-10, atol=1e-25)


@pytest.mark.parametrize(("outer", "inner"), [("normal", "normal"), ("gamma", "mixture"), ("discrete", "gamma")])
@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("poisson", "log")])
def test_only_rows_of_one_inner_group_share_its_effect(family, link, outer, inner):
    (first, one, (a, w)), (second, two, (b, v)) = build_distribution(outer), build_distribution(inner, "id:visit")
    model = {"random_effects": {"id": first, "id:visit": second}}
    result = run_dependence({"t": T, "visit": [1, 2, 1]}, "y ~ t + (1 | id/visit)", family, LINE | one | two, model)
    m = INVERSES[link](T[:, None, None] + a[:, None] + b)
    same_group = np.cov(m.reshape(3, -1), aweights=np.outer(w, v).ravel(), ddof=0)
    expected = np.where(np.equal.outer([1, 2, 1], [1, 2, 1]), same_group, np.cov(m @ v, aweights=w, ddof=0))
    assert_allclose(result["between"], expected, rtol=1e-10)


def test_ordinal_category_numbers():
    result = run_dependence(
        {"t": T}, "y ~ t + (1 | id)", "ordinal", {"t": 1, "threshold(1)": -1, "threshold(2)": 1} | {"sd(1|id)": 2}
    )
    b, w = grids.build_normal_grid(2)
    second, third = special.expit(T[:, None] + b + 1), special.expit(T[:, None] + b - 1)
    assert_allclose(result["between"], np.cov(second + third, aweights=w, ddof=0), rtol=1e-10)
    assert_allclose(np.diag(result["within"]), (second + 3 * third - (second + third) ** 2) @ w, rtol=1e-10)


@pytest.mark.parametrize("structure", ["ar1", "exchangeable"])
@pytest.mark.parametrize(
    ("family", "link", "error", "residual"),
    [
        ("gaussian", "identity", None, {"sd(residual)": 0.5}),
        ("gaussian", "identity", "proportional", {"cv(residual)": 0.4}),
        ("gaussian", "log", "combined", {"sd(residual)": 0.5, "cv(residual)": 0.4}),
        ("lognormal", "log", None, {"sd(residual)": 0.5}),
    ],
)
def test_correlated_residuals_against_simulation(structure, family, link, error, residual):
    model = {"link": link, "residual_error": error, "residual_correlation": {"structure": structure, "time": "t"}}
    parameters = LINE | residual | {"sd(1|id)": 0.4, "sd(t|id)": 0.2, "cor(residual)": 0.7}
    result = run_dependence({"t": T}, "y ~ t + (t || id)", family, parameters, model)
    rng, n, lags = np.random.default_rng(0), 300_000, np.abs(T[:, None] - T)
    mean = INVERSES[link](T * rng.normal(1, 0.2, (n, 1)) + rng.normal(0, 0.4, (n, 1)))
    noise = rng.multivariate_normal(np.zeros(3), 0.7 ** (lags if structure == "ar1" else lags > 0), n)
    sd = np.hypot(residual.get("sd(residual)", 0), residual.get("cv(residual)", 0) * mean)
    y = mean + sd * noise if family == "gaussian" else mean * np.exp(sd * noise)
    products = np.einsum("ni,nj->nij", y - y.mean(axis=0), y - y.mean(axis=0))
    assert (np.abs(result["covariance"] - products.mean(axis=0)) < 4 * products.std(axis=0) / n**0.5).all()


def test_several_ids_are_taken_as_one_subject_in_the_tables_order():
    request = "y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 2}
    result = run_dependence({"t": T, "id": [1, 2, 1]}, *request)
    assert_allclose(result["covariance"], run_dependence({"t": T}, *request)["covariance"], rtol=1e-11)
    assert [finding.code for finding in result["findings"]] == ["one_subject"]


def test_without_a_random_term_rows_are_independent():
    assert_allclose(run_dependence({"t": T}, "y ~ t", "poisson", LINE)["covariance"], np.diag(np.exp(T)))
    assert_array_equal(run_dependence({"t": T}, "y ~ t", "binomial", LINE)["correlation"], np.eye(3))


def test_refusals():
    def run_correlated(columns, structure, cor):
        parameters = {"(Intercept)": 0, "sd(1|id)": 1, "sd(residual)": 1, "cor(residual)": cor}
        model = {"residual_correlation": {"structure": structure, "time": "t"}}
        return run_dependence(columns, "y ~ (1 | id)", "gaussian", parameters, model)

    with override_settings(max_dependence_rows=2), assert_raises_error("too_large", "2 rows"):
        run_correlated({"t": T}, "ar1", 0.5)
    with assert_raises_error("invalid_data", "'t'"):
        run_correlated({"id": [1, 1]}, "ar1", 0.5)
    with assert_raises_error("invalid_data", "same time"):
        run_correlated({"t": [1, 1]}, "ar1", 0.5)
    with assert_raises_error("invalid_parameters", "fraction"):
        run_correlated({"t": T}, "ar1", -0.5)
    with assert_raises_error("invalid_parameters", "-1/2"):
        run_correlated({"t": T}, "exchangeable", -0.5)
    with assert_raises_error("invalid_parameters", "sd(residual)"):
        run_dependence({"t": T}, "y ~ t", "gaussian", LINE)
