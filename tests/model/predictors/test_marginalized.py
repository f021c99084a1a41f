import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.likelihood.options import Integration
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import COMPLEMENTS, INVERSES, build_distribution, predict_rows, run_analysis
from tests.errors import assert_raises_error

COEFFICIENTS = {"(Intercept)": 0, "t": 1}
DATA = {"id": [1, 1, 1, 2, 2, 3], "visit": [1, 1, 2, 1, 2, 1], "t": [-1, 0, 1, 0.5, 2, -2], "y": [0, 1, 1, 0, 1, 1]}


def predict_marginalized(t, link, effect_parameters, spec=None, formula="y ~ t + (1 | id)"):
    """Return the predicted rows. Their "typical" column is the inverse link of the conditional predictor."""
    model = {"link": link, "marginalized": True, "random_effects": {"id": spec or {}}}
    return predict_rows({"t": t}, formula, "binomial", COEFFICIENTS | effect_parameters, model)


@pytest.mark.parametrize("name", ["normal", "discrete", "mixture"])
@pytest.mark.parametrize("link", COMPLEMENTS)
def test_the_conditional_predictor_reproduces_the_marginal_mean(link, name):
    spec, effect_parameters, (b, w) = build_distribution(name)
    t = np.array([-9, -2, 0, 1e-9, 0.8])
    actual = predict_marginalized(t, link, effect_parameters, spec)
    inverse = {"logit": special.logit, "probit": special.ndtri, "cloglog": lambda p: np.log(-np.log1p(-p))}[link]
    assert_allclose(INVERSES[link](inverse(actual["typical"])[:, None] + b) @ w, INVERSES[link](t), rtol=1e-11)
    assert_allclose(actual["marginal"], INVERSES[link](t), rtol=1e-13)


@pytest.mark.parametrize("sd", [0, 1e-5, 5, 40])
def test_the_logit_root_at_any_variance(sd):
    t, (b, w) = np.array([-30, -3, -0.01, 0]), grids.build_normal_grid(sd, 0.005, 20)
    actual = predict_marginalized(t, "logit", {"sd(1|id)": sd})["typical"]
    assert_allclose(special.expit(special.logit(actual)[:, None] + b) @ w, special.expit(t), rtol=1e-12)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_the_likelihood_against_a_grid(link):
    (b, w), h = grids.build_normal_grid(1.7), INVERSES[link]
    roots = [optimize.brentq(lambda x, t=t: h(x + b) @ w - h(t), -30, 30, xtol=1e-14) for t in DATA["t"]]
    p = h(np.array(roots)[:, None] + b)
    p = np.where(np.array(DATA["y"])[:, None], p, 1 - p)
    expected = np.log([p[np.equal(DATA["id"], k)].prod(axis=0) @ w for k in (1, 2, 3)])
    model = {"link": link, "marginalized": True}
    actual = run_analysis(
        evaluate_likelihood, DATA, "y ~ t + (1 | id)", "binomial", COEFFICIENTS | {"sd(1|id)": 1.7}, model
    )
    assert_allclose(actual["subjects"]["log_likelihood"], expected, atol=1e-8)


@pytest.mark.parametrize(
    ("random", "family", "link", "effect_parameters", "spec"),
    [
        ("(1 | id)", "binomial", "logit", {"sd(1|id)": 0.1}, {}),
        ("(t | id)", "binomial", "logit", {"sd(1|id)": 2, "sd(t|id)": 0.8, "cor(1,t|id)": -0.3}, {}),
        ("(1 | id/visit)", "binomial", "cloglog", {"var(1|id)": 1.5, "sd(1|id:visit)": 0.7}, {}),
        ("(1 | id)", "binomial", "probit", {"sd(1|id)": 1.5}, {}),
        ("(1 | id)", "binomial", "probit", build_distribution("mixture")[1], build_distribution("mixture")[0]),
        ("(1 | id)", "binomial", "logit", {}, build_distribution("discrete")[0]),
        ("(1 | id)", "poisson", "log", {"sd(1|id)": 0.8}, {}),
        ("(1 | id)", "poisson", "log", build_distribution("gamma")[1], build_distribution("gamma")[0]),
    ],
)
def test_derivatives_against_differences(random, family, link, effect_parameters, spec):
    def evaluate_at(parameters):
        model = {"link": link, "marginalized": True, "random_effects": {"id": spec}}
        options = {"output": Output(gradient=True, hessian=True), "integration": Integration(tolerance=1e-12)}
        return run_analysis(evaluate_likelihood, DATA, f"y ~ t + {random}", family, parameters, model, **options)

    parameters = {"(Intercept)": 0.01, "t": 0.6} | effect_parameters
    actual = evaluate_at(parameters)
    for i, name in enumerate(actual["hessian"]["names"]):
        up, down = (evaluate_at(parameters | {name: parameters[name] + step}) for step in (1e-4, -1e-4))
        assert_allclose(actual["gradient"][name], (up["log_likelihood"] - down["log_likelihood"]) / 2e-4, atol=1e-6)
        hessian_row = [(up["gradient"][other] - down["gradient"][other]) / 2e-4 for other in actual["hessian"]["names"]]
        assert_allclose(actual["hessian"]["values"][i], hessian_row, atol=2e-6)


def test_a_lognormal_mean_is_the_inverse_link_too():
    parameters = COEFFICIENTS | {"sd(1|id)": 0.6, "sd(residual)": 0.8}
    actual = predict_rows({"t": [1]}, "y ~ t + (1 | id)", "lognormal", parameters, {"marginalized": True})
    assert_allclose(
        [actual["marginal"], actual["typical"], actual["variance"]], np.exp([[1], [0.82], [2]]) * [[1], [1], [np.e - 1]]
    )


def test_unsupported_combinations_are_refused():
    for name in ("gamma", "student_t"):
        with assert_raises_error("unsupported_model", name):
            predict_marginalized([0], "logit", build_distribution(name)[1], build_distribution(name)[0])
    with assert_raises_error("unsupported_model", "ordinal"):
        predict_rows({"t": [0]}, "y ~ t + (1 | id)", "ordinal", {"threshold(1)": 0}, {"marginalized": True})
    with assert_raises_error("unsupported_model", "nonlinear"):
        predict_rows({"t": [0]}, "y ~ exp(a * t) ~ (a | id)", "poisson", {"a": 0}, {"marginalized": True})
