import numpy as np
import pytest
from pytest import approx
from scipy.optimize import minimize

from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood
from marglik.errors import MarglikError
from tests.analysis.fit.simulated_fits import fit_and_verify, simulate_problem
from tests.errors import assert_raises_error

SLOPE = simulate_problem("gaussian", "y ~ x + (1 + x | id)", sds=(1, 0.6))
THREE = simulate_problem("gaussian", "y ~ x + (1 + x + w | id)", sds=(1, 0.6, 0.5))
ORDINAL, COUNTS = simulate_problem("ordinal"), simulate_problem("negative_binomial")
FRAILTY = simulate_problem("poisson", random_effects={"id": {"distribution": "gamma"}})


@pytest.mark.parametrize(
    ("case", "start"),
    [
        (SLOPE, {"x": 1e4}),
        (SLOPE, {"var(1|id)": 4, "cov(x, 1 | id)": -30}),
        (SLOPE, {"sd(1|id)": 0, "sd(x|id)": 0}),
        (SLOPE, {"cor(1,x|id)": -1}),
        (SLOPE, {"sd(residual)": 1e-9, "sd(1|id)": 1e7}),
        (THREE, {"cor(1,x|id)": 0.9, "cor(1,w|id)": 0.9}),
        (ORDINAL, {"threshold(1)": 5}),
        (ORDINAL, {"x": 200, "sd(1|id)": 0}),
        (COUNTS, {"size(residual)": 1e14}),
        (COUNTS, {"(Intercept)": 800}),
        (FRAILTY, {"shape(1|id)": 1e-3}),
    ],
)
def test_any_start_leads_to_the_same_maximum(case, start):
    usual, result = fit_model(*case[:2]), fit_model(*case[:2], start=start)
    assert result["log_likelihood"] == approx(usual["log_likelihood"], abs=1e-6)
    assert result["parameters"] == approx(usual["parameters"], abs=1e-4)


@pytest.mark.parametrize(
    ("case", "hold"),
    [
        (SLOPE, {"x": 30}),
        (SLOPE, {"( Intercept )": 0, "x": 0}),
        (SLOPE, {"var(residual)": 1e-3}),
        (SLOPE, {"sd(1|id)": 8}),
        (SLOPE, {"var(x|id)": 0.01}),
        (SLOPE, {"sd(1|id)": 0}),
        (SLOPE, {"sd(x|id)": 0}),
        (SLOPE, {"cor(1,x|id)": 0}),
        (SLOPE, {"cor(x,1|id)": -0.95}),
        (SLOPE, {"cor(1,x|id)": 1}),
        (SLOPE, {"cov(1,x|id)": -3}),
        (SLOPE, {"cov(1,x|id)": 0}),
        (SLOPE, {"cov(1,x|id)": 0.3, "sd(x|id)": 0.5}),
        (THREE, {"sd(x|id)": 0}),
        (THREE, {"cor(x,w|id)": -0.9}),
        (THREE, {"cov(x,w|id)": 0.5}),
        (THREE, {"cor(1,x|id)": 0.9, "cor(1,w|id)": 0.9}),
        (ORDINAL, {"threshold(1)": 4}),
        (ORDINAL, {"threshold(2)": -4}),
        (ORDINAL, {"x": 8}),
        (COUNTS, {"size(residual)": 100, "sd(1|id)": 0}),
        (FRAILTY, {"rate(1|id)": 50}),
        (FRAILTY, {"shape(1|id)": 0.2}),
    ],
)
def test_a_profile_is_a_maximum_from_either_start(case, hold):
    result = fit_and_verify(*case, hold=hold)
    usual = fit_model(*case[:2])
    again = fit_model(*case[:2], hold=hold, start=usual["parameters"])
    assert again["log_likelihood"] == approx(result["log_likelihood"], abs=1e-6)
    assert result["log_likelihood"] <= usual["log_likelihood"] + 1e-6


@pytest.mark.parametrize("hold", [{"cor(x,w|id)": 0.97}, {"cov(1,x|id)": -2}])
def test_a_singular_profile_is_as_high_as_scipy_finds(hold):
    table, spec, _ = simulate_problem("gaussian", "y ~ (1 + x + w | id)", sds=(1, 0.3, 0.1), subjects=12)
    result = fit_model(table, spec, hold=hold)
    names = [name for name in result["parameters"] if name not in hold]

    def loss(point):
        try:
            return -evaluate_likelihood(table, spec, dict(zip(names, point, strict=True)) | hold)["log_likelihood"]
        except MarglikError:
            return 1e9

    start = np.array([result["parameters"][name] for name in names])
    assert -loss(start) == approx(result["log_likelihood"], abs=1e-7)
    assert -minimize(loss, start, method="Nelder-Mead", options={"maxfev": 500}).fun < result["log_likelihood"] + 1e-6


@pytest.mark.parametrize("case", [THREE, ORDINAL, FRAILTY])
def test_with_everything_held_a_fit_is_the_likelihood(case):
    usual = fit_model(*case[:2])
    result = fit_and_verify(*case, hold=usual["parameters"])
    assert result["log_likelihood"] == approx(usual["log_likelihood"], abs=1e-6)
    assert result["standard_errors"] == result["lower"] == {}


@pytest.mark.parametrize("field", ["start", "hold"])
@pytest.mark.parametrize(
    ("case", "values", "mention"),
    [
        (SLOPE, {"dose": 1}, "dose"),
        (SLOPE, {"sd(1|id)": -1}, "sd(1|id)"),
        (SLOPE, {"sd(residual)": 0}, "sd(residual)"),
        (SLOPE, {"cor(1,x|id)": 1.5}, "cor(1,x|id)"),
        (SLOPE, {"sd(1|id)": 1, "var(1|id)": 1}, "same parameter"),
        (SLOPE, {"sd(1|id)": 0, "cov(1,x|id)": 1}, "1,x|id"),
        (THREE, {"cor(1,x|id)": 0.9, "cor(1,w|id)": 0.9, "cor(x,w|id)": -0.9}, "semi-definite"),
        (ORDINAL, {"threshold(1)": 1, "threshold(2)": 0}, "threshold(2)"),
    ],
)
def test_values_that_make_no_model_are_refused(field, case, values, mention):
    with assert_raises_error("invalid_parameters", mention):
        fit_model(*case[:2], **{field: values})
