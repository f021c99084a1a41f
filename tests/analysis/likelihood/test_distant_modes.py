"""Modes far out in the prior, and likelihoods with an unbounded density."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_columns
from tests.errors import assert_raises_error

T_EFFECT = {"id": {"distribution": "student_t"}}
T_PARAMETERS = {"(Intercept)": 0, "scale(1|id)": 1e-6, "df(1|id)": 4}


def compute_likelihood(columns, formula, parameters, tolerance=None, output=None, **model):
    table = read_columns({"id": [1] * len(columns["y"])} | columns)
    spec = ModelSpec(formula=formula, family="gaussian", **model)
    return evaluate_likelihood(
        table, spec, parameters, integration=Integration(tolerance=tolerance), output=output or Output()
    )


def integrate_on_grid(log_integrand, low, high):
    """The log integral over [low, high], with the grid and its normalised weights."""
    grid, step = np.linspace(low, high, 20001, retstep=True)
    values = log_integrand(grid)
    return special.logsumexp(values) + math.log(step), grid, special.softmax(values)


def integrate_log_link(intercept, sd):
    """One response of 1000 with a residual sd of 1. The mass is within 0.02 of log(1000)."""
    centre = math.log(1000) - intercept
    return integrate_on_grid(
        lambda b: stats.norm.logpdf(1000, np.exp(intercept + b)) + stats.norm.logpdf(b, 0, sd),
        centre - 0.02,
        centre + 0.02,
    )


@pytest.mark.parametrize("nested", [False, True])
def test_mode_in_the_tail_of_a_t_effect(nested):
    # With one row, an inner effect of sd 0.6 and a residual sd of 0.8 add up to a residual sd of 1.
    formula = "y ~ 1 + (1 | id)" + " + (1 | id:visit)" * nested
    residual = {"sd(residual)": 0.8, "sd(1|id:visit)": 0.6} if nested else {"sd(residual)": 1}
    response = compute_likelihood({"y": [20], "visit": [1]}, formula, T_PARAMETERS | residual, random_effects=T_EFFECT)
    expected = integrate_on_grid(lambda b: stats.norm.logpdf(20, b) + stats.t.logpdf(b, 4, scale=1e-6), 8, 32)[0]
    assert abs(response["log_likelihood"] - expected) <= response["error_estimate"] + 1e-12


@pytest.mark.parametrize("intercept", [-20, -100, -600])
def test_mode_beyond_a_flat_region_with_its_gradient(intercept):
    parameters = {"(Intercept)": intercept, "sd(1|id)": 1, "sd(residual)": 1}
    output = Output(gradient=True)
    response = compute_likelihood({"y": [1000]}, "y ~ 1 + (1 | id)", parameters, output=output, link="log")
    expected, effects, weights = integrate_log_link(intercept, 1)
    assert response["log_likelihood"] == pytest.approx(expected, abs=1e-7)
    assert response["gradient"]["(Intercept)"] == pytest.approx(weights @ effects, rel=1e-6)
    assert response["gradient"]["sd(1|id)"] == pytest.approx(weights @ effects**2 - 1, rel=1e-6)


@pytest.mark.parametrize("terms", ["(1 | id) + (1 | id:visit)", "(1 + x || id)"])
def test_mode_beyond_a_flat_region_with_two_effects(terms):
    second = "sd(1|id:visit)" if "visit" in terms else "sd(x|id)"
    parameters = {"(Intercept)": -20, "sd(1|id)": 0.8, second: 0.6, "sd(residual)": 1}
    response = compute_likelihood({"y": [1000], "x": [1], "visit": [1]}, f"y ~ 1 + {terms}", parameters, link="log")
    assert response["log_likelihood"] == pytest.approx(integrate_log_link(-20, 1)[0], abs=1e-6)


def compute_proportional(mean, responses, tolerance=None, sd=0.5, **columns):
    columns = {"y": responses, "t": list(range(1, len(responses) + 1))} | columns
    parameters = {"a": 0.3, "sd(a|id)": sd, "cv(residual)": 0.4}
    return compute_likelihood(columns, f"y ~ {mean} ~ (a | id)", parameters, tolerance, residual_error="proportional")


@pytest.mark.parametrize("tolerance", [1.0, 1e-2, 1e-8])
@pytest.mark.parametrize(
    ("mean", "responses"),
    [
        ("a + t", [0, 2]),  # a sign change
        ("a + 40 * t", [0, 80]),  # 80 standard deviations out
        ("(a + t)^2", [0, 4]),  # a zero without a sign change
        ("sqrt(abs(a + 1))", [0, 0]),  # two integrable poles multiply
        ("exp(-exp(a) * t)", [0]),  # doubly exponential growth
        ("exp(-3 * a^2)", [0]),  # 3 a^2 exceeds the prior's 2 a^2
    ],
)
def test_infinite_integral_is_refused_at_every_tolerance(mean, responses, tolerance):
    with assert_raises_error("integral_diverges", "subject 1", "row 1"):
        compute_proportional(mean, responses, tolerance)


@pytest.mark.parametrize(
    ("mean", "function", "responses"),
    [
        ("sqrt(abs(a + 1))", lambda a, t: np.sqrt(abs(a + 1)) + 0 * t, [0]),  # an integrable pole
        ("(a + 1) * t", lambda a, t: (a + 1) * t, [0, 2]),  # the second row's density vanishes at the pole
        ("a^2 + 0.001", lambda a, t: a**2 + 0.001 + 0 * t, [0]),
        ("exp(-a^2)", lambda a, t: np.exp(-(a**2)) + 0 * t, [0]),
        ("exp(-exp(a) * t)", lambda a, t: np.exp(-np.exp(a) * t), [0.3, 0]),
    ],
)
def test_finite_integral_with_a_zero_response(mean, function, responses):
    def compute_integrand(a):
        means = function(a, np.arange(1, len(responses) + 1))
        return stats.norm.pdf(responses, means, 0.4 * abs(means)).prod() * stats.norm.pdf(a, 0.3, 0.5)

    expected = math.log(integrate.quad(compute_integrand, -5, 5, points=[-1, 0], limit=200)[0])
    assert compute_proportional(mean, responses, 1e-4)["log_likelihood"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "columns", "parameters"),
    [
        ("pk1(ka = 0.3, cl = 0.25, v = 7, lag = exp(a)) ~ (a | id)", {"y": [None, 0, 2, 3]}, {}),
        ("pk1(ka = 0.3, cl = 0.25, v = exp(b), lag = exp(a)) ~ (a + b || id)", {"y": [None, 0, 2, 3]}, {"b": 2}),
        ("pk1(cl = exp(a), v = 7) ~ (a | id)", {"y": [None, 0, 0, 0]}, {}),
    ],
)
def test_infinite_integral_under_dosing(formula, columns, parameters):
    dosing = {"TIME": [0, 0.4, 1.5, 3], "AMT": [100, 0, 0, 0]}
    parameters = {"a": -0.7, "cv(residual)": 0.2} | parameters
    parameters |= {f"sd({name}|id)": 0.5 for name in ("a", "b") if name in parameters}
    with assert_raises_error("integral_diverges", "row 2"):
        compute_likelihood(dosing | columns, f"y ~ {formula}", parameters, 0.01, residual_error="proportional")


@pytest.mark.parametrize(
    ("distribution", "parameters", "log_mean_inverse"),
    [
        ("normal", {"sd(1|id)": 30}, 450),
        ("gamma", {"shape(1|id)": 3}, math.log(3 / 2)),
        ("gamma", {"shape(1|id)": 1}, math.inf),
        ("student_t", {"scale(1|id)": 0.1, "df(1|id)": 30}, math.inf),
    ],
)
def test_zero_response_under_a_log_link(distribution, parameters, log_mean_inverse):
    """The likelihood is a constant times E[exp(-b)]."""
    arguments = {"y": [0]}, "y ~ 1 + (1 | id)", {"(Intercept)": 0, "cv(residual)": 0.5} | parameters
    model = {"link": "log", "residual_error": "proportional", "random_effects": {"id": {"distribution": distribution}}}
    if math.isinf(log_mean_inverse):
        with assert_raises_error("integral_diverges", "grows faster"):
            compute_likelihood(*arguments, **model)
    else:
        expected = stats.norm.logpdf(0, 1, 0.5) + log_mean_inverse
        assert compute_likelihood(*arguments, **model)["log_likelihood"] == pytest.approx(expected, abs=1e-8)
