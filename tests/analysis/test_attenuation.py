import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from marglik.analysis.attenuation import compute_attenuation
from marglik.language.spec import ModelSpec
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import build_distribution, run_analysis
from tests.analysis.predictions.test_intervals import build_covariance, compute_delta_errors
from tests.errors import assert_raises_error

T = np.array([-2.0, 0.0, 0.5, 3.0])
LINE = {"(Intercept)": -1.5, "t": 1.5}
THRESHOLDS = {"t": 1.5, "threshold(1)": -1, "threshold(2)": 2}
SLOPE = {"sd(1|id)": 2, "sd(t|id)": 0.8, "cor(1,t|id)": -0.3}


def attenuate_without_data(formula, family, parameters, **model):
    return compute_attenuation(None, ModelSpec(formula=formula, family=family, **model), parameters)


def get_values(named):
    return np.array(list(named.values()))


@pytest.mark.parametrize(
    ("family", "link", "fixed", "name"),
    [
        ("binomial", "probit", LINE, "normal"),
        ("ordinal", "probit", THRESHOLDS, "normal"),
        ("poisson", "log", LINE, "gamma"),
        ("lognormal", "log", LINE | {"sd(residual)": 0.5}, "mixture"),
        ("gaussian", "identity", LINE | {"sd(residual)": 0.5}, "gamma"),
    ],
)
def test_an_exact_closed_form_is_the_projection(family, link, fixed, name):
    spec, effect_parameters, _ = build_distribution(name)
    request = (
        {"t": T},
        "y ~ t + (1 | id)",
        family,
        fixed | effect_parameters,
        {"link": link, "random_effects": {"id": spec}},
    )
    result = run_analysis(
        compute_attenuation, *request, parameter_covariance=build_covariance(fixed | effect_parameters)
    )
    assert (result["closed_form"]["method"], result["closed_form"]["exact"]) == (link, True)
    for field in ("coefficients", "standard_errors", "lower"):
        assert result["closed_form"][field] == pytest.approx(result["integrated"][field], rel=1e-7)
    assert result["integrated"]["largest_residual"] < 1e-12


def test_a_weighted_projection_and_its_errors():
    n, offset, (u, w) = np.array([1, 3, 0.5, 2]), np.array([0, 1, -1, 0.3]), grids.build_normal_grid(1)

    def compute_projection(p):
        sd = np.hypot(
            p["sd(1|id)"] + T * p["sd(t|id)"] * p["cor(1,t|id)"], T * p["sd(t|id)"] * (1 - p["cor(1,t|id)"] ** 2) ** 0.5
        )
        mean = special.expit((p["(Intercept)"] + p["t"] * T + offset)[:, None] + np.outer(sd, u)) @ w
        return np.polyfit(T, special.logit(mean) - offset, 1, w=n**0.5)[::-1]

    parameters, covariance = LINE | SLOPE, build_covariance(LINE | SLOPE)
    request = {"t": T, "n": n, "o": offset}, "y ~ t + offset(o) + (t | id)", "binomial", parameters
    result = run_analysis(compute_attenuation, *request, {"subject_weights": "n"}, parameter_covariance=covariance)
    expected = compute_projection(parameters)
    assert_allclose(get_values(result["integrated"]["coefficients"]), expected, rtol=1e-10)
    assert_allclose(
        get_values(result["integrated"]["standard_errors"]),
        compute_delta_errors(compute_projection, parameters, covariance),
        rtol=1e-6,
    )
    assert_allclose(get_values(result["integrated"]["factors"]), expected / get_values(LINE), rtol=1e-10)
    assert (result["ratio_kind"], list(result["ratios"])) == ("odds_ratio", ["t"])
    assert_allclose(
        [result["ratios"]["t"]["conditional"], result["ratios"]["t"]["marginal"]], np.exp([1.5, expected[1]])
    )
    assert "latent_icc" not in result and "median_odds_ratio" not in result


@pytest.mark.parametrize(
    ("formula", "family", "effect_parameters", "model", "reason"),
    [
        ("y ~ t + (1 | id)", "binomial", {"sd(1|id)": 2}, {"link": "cloglog"}, "cloglog"),
        ("y ~ t + (t | id)", "binomial", SLOPE, {"link": "probit"}, "slope"),
        ("y ~ t + (t | id)", "poisson", SLOPE, {}, "slope"),
        ("y ~ t + (1 | a/b)", "binomial", {"sd(1|a)": 1, "sd(1|a:b)": 1}, {}, "one normal intercept"),
        ("y ~ t + offset(o) + (1 | id)", "binomial", {"sd(1|id)": 2}, {"link": "probit"}, "offset"),
        ("y ~ t + (1 | id)", "binomial", {}, {"random_effects": {"id": build_distribution("discrete")[0]}}, "normal"),
    ],
)
def test_a_closed_form_only_where_it_holds(formula, family, effect_parameters, model, reason):
    result = attenuate_without_data(formula, family, LINE | effect_parameters, **model)
    assert result["closed_form"] is None and reason in result["why_no_closed_form"]


def test_the_log_link_closed_form_needs_a_fixed_intercept():
    assert attenuate_without_data("y ~ 0 + t + (1 | id)", "poisson", {"t": 1, "sd(1|id)": 1})["closed_form"] is None


def test_the_median_odds_ratio_and_latent_correlation_of_simulated_subjects():
    rng = np.random.default_rng(0)
    b = rng.normal(0, 1.3, (2, 400_000))
    result = attenuate_without_data("y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 1.3})
    assert result["median_odds_ratio"] == pytest.approx(np.median(np.exp(np.abs(b[0] - b[1]))), rel=0.01)
    assert result["latent_icc"] == pytest.approx(np.corrcoef(b[0] + rng.logistic(size=b.shape))[0, 1], abs=0.005)
    result = attenuate_without_data("y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 1.3}, link="cloglog")
    assert result["latent_icc"] == pytest.approx(np.corrcoef(b[0] + rng.gumbel(size=b.shape))[0, 1], abs=0.005)
    assert "median_odds_ratio" not in result and "ratios" not in result


def test_a_marginalized_model_derives_conditional_coefficients():
    request = "y ~ t + (1 | id)", "binomial", LINE | {"var(1|id)": 3}
    model = {"link": "probit", "marginalized": True}
    for result in (
        attenuate_without_data(*request, **model),
        run_analysis(compute_attenuation, {"t": T}, *request, model),
    ):
        assert_allclose(get_values(result["conditional"]), 2 * get_values(LINE))
        assert result["closed_form"]["coefficients"] == LINE


def test_refusals():
    with assert_raises_error("not_identified", "t is 0 or a combination"):
        run_analysis(compute_attenuation, {"t": [2, 2, 2]}, "y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 1})
    with assert_raises_error("not_identified"):
        run_analysis(compute_attenuation, {"t": [2]}, "y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 1})
    with assert_raises_error("integral_diverges", "1|id"):
        attenuate_without_data(
            "y ~ t + (1 | id)",
            "poisson",
            LINE | build_distribution("student_t")[1],
            random_effects={"id": build_distribution("student_t")[0]},
        )
    with assert_raises_error("unsupported_model", "/v1/predictions"):
        attenuate_without_data("y ~ exp(a * t) ~ (a | id)", "poisson", {"a": 1, "sd(a|id)": 1})
