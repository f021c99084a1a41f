import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from marglik.analysis.options import ParameterCovariance
from marglik.likelihood.options import Integration
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import (
    COMPLEMENTS,
    DISTRIBUTIONS,
    FAMILIES,
    FAMILY_IDS,
    INVERSES,
    build_distribution,
    convolve_grids,
    predict_rows,
)
from tests.errors import assert_raises_error

T = np.array([-3.0, 0.0, 0.4, 2.5])
LINE = {"(Intercept)": 0, "t": 1}
SLOPE = {"sd(1|id)": 2, "sd(t|id)": 0.8, "cor(1,t|id)": -0.3}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("case", FAMILIES, ids=FAMILY_IDS)
def test_every_family_and_distribution_matches_a_grid(case, name):
    family, link, options, residual, factor, variance = case
    spec, effect_parameters, (b, w) = build_distribution(name)
    model = {"link": link, "random_effects": {"id": spec}, **options}
    request = {"t": T}, "y ~ t + (1 | id)", family, LINE | residual | effect_parameters, model
    if (name, link) == ("student_t", "log"):
        with assert_raises_error("integral_diverges", "1|id"):
            predict_rows(*request)
        return
    result, m = predict_rows(*request), factor * INVERSES[link](T[:, None] + b)
    assert_allclose(result["marginal"], m @ w, rtol=1e-11, atol=1e-15)
    assert_allclose(result["variance"], (variance(m) + (m - (m @ w)[:, None]) ** 2) @ w, rtol=1e-10)
    assert_allclose(result["typical"], factor * INVERSES[link](T), rtol=1e-13)


@pytest.mark.parametrize("link", COMPLEMENTS)
@pytest.mark.parametrize("sd", [0, 1e-6, 0.3, 2, 15, 300])
def test_both_tails_keep_relative_accuracy(link, sd):
    t = np.array([-600, -90, -25, -5, 0, 1e-9, 3, 6, 25, 90, 600.0])
    result = predict_rows({"t": t}, "y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": sd}, {"link": link})
    b, w = grids.build_normal_grid(sd, min(0.05, 0.15 / (sd + 1e-9)), 38)
    p, q = INVERSES[link](t[:, None] + b) @ w, COMPLEMENTS[link](t[:, None] + b) @ w
    assert_allclose(result["marginal"], p, rtol=2e-11, atol=1e-280)
    assert_allclose(result["variance"], p * q, rtol=2e-11, atol=1e-280)
    assert (np.abs(result["marginal"] - p) <= result["error_estimate"] + 2e-13 * p + 1e-280).all()
    assert (result["error_estimate"] <= 1e-10 * p + 1e-280).all()


@pytest.mark.parametrize("link", COMPLEMENTS)
@pytest.mark.parametrize(("scale", "df"), [(0.05, 30), (0.3, 1), (20, 4), (1, 200)])
def test_extreme_probabilities_under_heavy_tailed_effects(link, scale, df):
    t = np.array([-40, -8, 0.5, 8, 40.0])
    model = {"link": link, "random_effects": {"id": {"distribution": "student_t"}}}
    result = predict_rows(
        {"t": t}, "y ~ t + (1 | id)", "binomial", LINE | {"scale(1|id)": scale, "df(1|id)": df}, model
    )
    # Integration by parts: the latent error's density against the effect's distribution function.
    x = np.arange(-45000, 45000) * 0.002
    latent = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}[link].pdf(x) * 0.002
    p, q = (special.stdtr(df, sign * (t[:, None] - x) / scale) @ latent for sign in (1, -1))
    assert_allclose(result["marginal"], p, rtol=1e-10)
    assert_allclose(result["variance"], p * q, rtol=1e-10)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.combinations_with_replacement(DISTRIBUTIONS, 2)))
def test_nested_groups_with_any_two_distributions(outer, inner):
    (first, one, a), (second, two, b) = build_distribution(outer, step=3), build_distribution(inner, "id:visit", step=3)
    model = {"random_effects": {"id": first, "id:visit": second}}
    result = predict_rows(
        {"t": [-2, 1]}, "y ~ t + (1 | id/visit)", "binomial", LINE | one | two, model, between_subject=0.8
    )
    shift, w = convolve_grids(a, b)
    assert_allclose(result["marginal"], special.expit(np.add.outer([-2, 1], shift)) @ w, rtol=1e-8)
    rng = np.random.default_rng(1)
    draws = sum(_sample_effects(name, rng, 100_000) for name in (outer, inner))
    low, high = special.logit([result["subject_lower"][1], result["subject_upper"][1]]) - 1
    assert np.mean(draws < low - 1e-9) < 0.104 and np.mean(draws < low + 1e-9) > 0.096
    assert np.mean(draws > high + 1e-9) < 0.104 and np.mean(draws > high - 1e-9) > 0.096


def _sample_effects(name, rng, size):
    points = rng.choice(grids.POINTS[0], size, p=grids.POINTS[1])
    return {
        "normal": rng.normal(0, 0.9, size),
        "discrete": points,
        "mixture": points + rng.normal(0, 0.6, size),
        "gamma": np.log(rng.gamma(3, 0.5, size)),
        "student_t": 0.7 * rng.standard_t(5, size),
    }[name]


def test_subject_range_matches_the_distribution_quantiles():
    z = np.array([-2, 0, 1.5])
    for name, quantiles in {
        "normal": stats.norm(0, 0.9).ppf,
        "gamma": lambda p: np.log(stats.gamma(3, scale=0.5).ppf(p)),
        "student_t": stats.t(5, scale=0.7).ppf,
        "discrete": lambda p: np.array([-1, 2]),
    }.items():
        spec, effect_parameters, _ = build_distribution(name, term="t")
        model = {"random_effects": {"id": spec}}
        result = predict_rows(
            {"t": z}, "y ~ t + (0 + t | id)", "binomial", LINE | effect_parameters, model, between_subject=0.9
        )
        limits = np.sort(special.expit(z + np.outer(quantiles([0.05, 0.95]), z)), axis=0)
        assert_allclose([result["subject_lower"], result["subject_upper"]], limits, rtol=1e-12)
    spec, effect_parameters, _ = build_distribution("mixture", term="t")
    model = {"random_effects": {"id": spec}}
    result = predict_rows(
        {"t": [1, 0]}, "y ~ 0 + (0 + t | id)", "poisson", effect_parameters, model, between_subject=0.9
    )
    limits = np.log([result["subject_lower"], result["subject_upper"]])
    assert_allclose(special.ndtr((limits[:, :1] - grids.POINTS[0]) / 0.6) @ grids.POINTS[1], [0.05, 0.95], rtol=1e-9)
    assert_allclose(limits[:, 1], 0, atol=1e-12)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("link", COMPLEMENTS)
def test_ordinal_probabilities(link, name):
    thresholds, t = np.array([-1, 0.5, 0.5001, 2]), np.array([-12, -1, 0.7, 15])
    spec, effect_parameters, (b, w) = build_distribution(name, step=0.5)
    parameters = (
        {"t": 1} | {f"threshold({k + 1})": threshold for k, threshold in enumerate(thresholds)} | effect_parameters
    )
    result = predict_rows(
        {"t": t}, "y ~ t + (1 | id)", "ordinal", parameters, {"link": link, "random_effects": {"id": spec}}
    )
    x = np.r_[-np.inf, thresholds, np.inf][:, None, None] - t[:, None] - b
    below, above = INVERSES[link](x), COMPLEMENTS[link](x)
    p = np.where(x[1:] < 0, np.diff(below, axis=0), -np.diff(above, axis=0)) @ w
    assert list(result["probabilities"]) == ["1", "2", "3", "4", "5"]
    assert_allclose(list(result["probabilities"].values()), p, rtol=1e-9, atol=1e-20)
    k = np.arange(1, 6)
    assert_allclose(result["marginal"], k @ p, rtol=1e-11)
    assert_allclose(
        result["variance"], np.einsum("ir,jr,ij->r", p, p, (k[:, None] - k) ** 2 / 2), rtol=1e-9, atol=1e-20
    )


@pytest.mark.parametrize("precision", [0.1, 200, 450, 1e4, 1e9])
@pytest.mark.parametrize("sd", [0, 1e-4, 0.02, 1, 12])
def test_beta_variance_avoids_cancellation(sd, precision):
    t, (b, w) = np.r_[-200, -35, np.linspace(-9, 0, 40)], grids.build_normal_grid(sd, 0.02, 38)
    m = special.expit(t[:, None] + b)
    expected = (m * (1 - m) / (1 + precision) + (m - (m @ w)[:, None]) ** 2) @ w
    parameters = LINE | {"sd(1|id)": sd, "precision(residual)": precision}
    result = predict_rows({"t": np.r_[t, -t]}, "y ~ t + (1 | id)", "beta", parameters)
    assert_allclose(result["variance"], np.tile(expected, 2), rtol=1e-10)


@pytest.mark.parametrize("link", COMPLEMENTS)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("term", ["1", "z"])
def test_the_error_estimate_covers_the_true_error_along_the_predictor(link, name, term):
    rng, (spec, effect_parameters, (b, w)) = np.random.default_rng(4), build_distribution(name, term=term)
    t, z = rng.uniform(-8, 6, 400), rng.uniform(0.2, 1.2, 400) if term == "z" else np.ones(400)
    formula, model = f"y ~ t + (0 + {term} | id)", {"link": link, "random_effects": {"id": spec}}
    result = predict_rows({"t": t, "z": z}, formula, "binomial", LINE | effect_parameters, model)
    p = INVERSES[link](t[:, None] + z[:, None] * b) @ w
    assert (np.abs(result["marginal"] - p) <= result["error_estimate"] + 2e-14 * p).all()
    assert (result["error_estimate"] <= 1e-10 * p).all()
    single_row = predict_rows({"t": t[:1], "z": z[:1]}, formula, "binomial", LINE | effect_parameters, model)
    assert single_row["marginal"][0] == result["marginal"][0]


def test_means_and_variances_of_simulated_responses():
    rng, n, t = np.random.default_rng(2), 400_000, np.array([-1, 0.5])
    b = rng.multivariate_normal([0, 0], [[0.25, -0.03], [-0.03, 0.04]], n)
    eta = t + b[:, :1] + b[:, 1:] * t + rng.normal(0, 0.3, (n, 1))
    effect_parameters = {"sd(1|id)": 0.5, "sd(t|id)": 0.2, "cor(1,t|id)": -0.3, "sd(1|id:visit)": 0.3}
    p, mu = special.expit(eta), np.exp(eta)
    for family, residual, y in [
        ("binomial", {}, rng.binomial(1, p)),
        ("negative_binomial", {"size(residual)": 3}, rng.negative_binomial(3, 3 / (3 + mu))),
        ("gamma", {"shape(residual)": 4}, rng.gamma(4, mu / 4)),
        ("beta", {"precision(residual)": 6}, rng.beta(6 * p, 6 * (1 - p))),
        ("lognormal", {"sd(residual)": 0.4}, rng.lognormal(eta, 0.4)),
    ]:
        result = predict_rows(
            {"t": t}, "y ~ t + (1 + t | id) + (1 | id:visit)", family, LINE | effect_parameters | residual
        )
        for name, values in (("marginal", y), ("variance", (y - y.mean(axis=0)) ** 2)):
            assert (np.abs(result[name] - values.mean(axis=0)) < 4 * values.std(axis=0) / n**0.5).all(), family


@pytest.mark.parametrize(
    ("family", "link", "residual"),
    [
        ("binomial", "logit", {}),
        ("binomial", "cloglog", {}),
        ("binomial", "probit", {}),
        ("beta", "logit", {"precision(residual)": 3}),
    ],
)
def test_a_row_is_bitwise_independent_of_other_rows(family, link, residual):
    rng = np.random.default_rng(3)
    columns = {"t": rng.normal(0, 3, 150), "x": rng.normal(size=150), "id": rng.integers(0, 9, 150)}
    parameters = LINE | {"x": 0.37} | SLOPE | residual
    covariance = ParameterCovariance(names=list(parameters), values=(0.01 + 0.02 * np.eye(len(parameters))).tolist())

    def predict_subset(selection):
        subset = {name: column[selection] for name, column in columns.items()}
        options = {"between_subject": 0.9, "parameter_covariance": covariance}
        return predict_rows(subset, "y ~ t + x + (1 + t | id)", family, parameters, {"link": link}, **options)

    all_rows = predict_subset(slice(None))
    assert_array_equal(all_rows.pop("row"), np.arange(1, 151))
    for selection in ([149], [7, 3, 100], rng.permutation(150)[:77]):
        part = predict_subset(selection)
        for name, column in all_rows.items():
            assert_array_equal(part[name], column[selection], name)


def test_moments_that_do_not_exist():
    def predict_with_effect(distribution, family, effect_parameters, t=(1.0,)):
        model = {"random_effects": {"id": {"distribution": distribution}}}
        return predict_rows({"t": t}, "y ~ t + (0 + t | id)", family, LINE | effect_parameters, model)

    for df, moment_name in ((1, "mean"), (2, "variance")):
        with assert_raises_error("integral_diverges", moment_name, "row 2"):
            predict_with_effect("student_t", "gaussian", {"scale(t|id)": 1, "df(t|id)": df, "sd(residual)": 1}, (0, 1))
    for t, moment_name in ((-3, "mean"), (-1.5, "variance")):
        with assert_raises_error("integral_diverges", moment_name, "row 2"):
            predict_with_effect("gamma", "poisson", {"shape(t|id)": 3}, (1, t))
    assert_allclose(
        predict_with_effect("gamma", "poisson", {"shape(t|id)": 3}, (-1,))["marginal"], 1.5 / np.e, rtol=1e-13
    )
    assert predict_with_effect("student_t", "poisson", {"scale(t|id)": 0, "df(t|id)": 3})["marginal"] == pytest.approx(
        np.e
    )


@pytest.mark.parametrize(("t", "sd", "moment_name"), [(800, 1, "mean"), (0, 25, "variance"), (0, 1e200, "mean")])
def test_overflow_is_refused_by_row(t, sd, moment_name):
    with assert_raises_error("invalid_parameters", moment_name, "row 1", "largest float"):
        predict_rows({"t": [t]}, "y ~ t + (1 | id)", "poisson", LINE | {"sd(1|id)": sd})


def test_some_levels_of_an_unlisted_factor_are_refused():
    parameters = {"(Intercept)": 0, "armb": 1, "armc": 2, "sd(1|id)": 1}
    for arms in (["b", "c"], ["a", "c"]):
        with assert_raises_error("invalid_parameters", "model.levels"):
            predict_rows({"arm": arms}, "y ~ arm + (1 | id)", "poisson", parameters)
    with assert_raises_error("invalid_data", "levels"):
        predict_rows({"arm": ["c"]}, "y ~ arm + (1 | id)", "poisson", parameters)


def test_coefficients_without_a_random_term_or_a_residual():
    result = predict_rows({"t": T}, "y ~ t", "gamma", LINE, between_subject=0.5)
    assert "variance" not in result
    assert_allclose([result["marginal"], result["subject_lower"]], [np.exp(T)] * 2, rtol=1e-14)
    assert_allclose(predict_rows({"t": T}, "y ~ t", "gaussian", LINE | {"sd(residual)": 2})["variance"], 4)
    for formula, family in (("y ~ t", "lognormal"), ("y ~ t + (1 | id)", "gaussian")):
        with assert_raises_error("invalid_parameters", "sd(residual)"):
            predict_rows({"t": T}, formula, family, LINE)


@pytest.mark.parametrize("options", [{"method": "laplace"}, {"total_tolerance": 1e-3}, {"tolerance": 1e-14}])
def test_an_integration_that_does_not_apply_is_refused(options):
    with assert_raises_error("unsupported_model"):
        predict_rows(
            {"t": T}, "y ~ t + (1 | id)", "poisson", LINE | {"sd(1|id)": 1}, integration=Integration(**options)
        )
