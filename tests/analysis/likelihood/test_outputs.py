"""Scores, Hessian, effects and fitted values, against grids."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.calibration.kinds import extend_subject
from benchmarks.calibration.references import compute_log_conditional, compute_reference
from tests.analysis.likelihood.posteriors import compute_grid_posterior
from tests.analysis.likelihood.simulated_requests import (
    compute_directional_derivative,
    get_gradient,
    get_hessian,
    request_likelihood,
    request_subjects,
    simulate_cohort,
    simulate_subject,
    stack_subjects,
)
from tests.errors import assert_raises_error

SHAPES = [
    {},
    {"link": "cloglog", "d": 2},
    {"family": "poisson", "link": "log"},
    {"family": "gaussian", "link": "identity", "d": 2},
    {"family": "lognormal", "link": "log"},
    {"family": "ordinal", "link": "probit"},
    {"family": "beta"},
    {"nested": True},
    {"family": "gaussian", "link": "identity", "nested": True},
]


def compute_mean(subject, eta):
    family, link, parameters = subject.model["family"], subject.model["link"], subject.parameters
    if family == "ordinal":
        return 1 + sum(stats.norm.sf(cut - eta) for name, cut in parameters.items() if "threshold" in name)
    inverse = {"logit": special.expit, "cloglog": stats.gumbel_l.cdf, "log": np.exp, "identity": np.positive}
    return inverse[link](eta + (parameters["sd(residual)"] ** 2 / 2 if family == "lognormal" else 0))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scores_are_the_derivatives_of_the_grid_integral(shape):
    subjects = simulate_cohort(2, **shape)
    response, parameters = request_subjects(subjects, scores=True, gradient=True), subjects[0].parameters
    for name in parameters:
        expected = compute_directional_derivative(
            lambda moved: [compute_reference(s.with_parameters(moved), 1e-9)[0] for s in subjects],
            parameters,
            {name: 1},
        )
        assert response["scores"][name] == pytest.approx(expected, abs=100 * response["integration"]["tolerance"]), name
        assert response["gradient"][name] == pytest.approx(response["scores"][name].sum(), abs=1e-10)


@pytest.mark.parametrize("sd", [0.05, 1, 20])
@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("poisson", "log")])
def test_the_hessian_is_the_curvature_of_the_grid(family, link, sd):
    subject = simulate_subject(family, link).with_parameters({"sd(1|id)": sd})
    names = list(subject.parameters)

    def second(a, b):
        def first(at):
            return compute_directional_derivative(
                lambda moved: compute_reference(subject.with_parameters(moved))[0], at, {a: 1}, 3e-3
            )

        return compute_directional_derivative(first, subject.parameters, {b: 1}, 3e-3)

    upper = np.triu_indices(3)
    expected = [second(names[i], names[j]) for i, j in zip(*upper, strict=True)]
    hessian = get_hessian(subject.request_likelihood(hessian=True), names)
    assert hessian[upper] == pytest.approx(expected, rel=1e-6, abs=1e-6)
    np.testing.assert_array_equal(hessian, hessian.T)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_effects_and_fitted_values(shape):
    subjects = simulate_cohort(3, **shape)
    response = request_subjects(subjects, effects=True, fitted=True)
    *summaries, at_mode = zip(*map(compute_grid_posterior, subjects), strict=True)
    outer, *inner = response["effects"]
    assert (outer["group"], outer["id"]) == ("id", ["s0", "s1", "s2"])
    for kind, expected in zip(("mode", "mean", "sd"), summaries, strict=True):
        result = [outer[kind][f"{term}|id"] for term in subjects[0].terms]
        result += [visit for group in inner for visit in group[kind]["1|id:visit"].reshape(3, 2).T]
        np.testing.assert_allclose(np.transpose(result), expected, atol=1e-5, err_msg=kind)
    typical = np.concatenate([subject.compute_fixed_predictor().astype(float) for subject in subjects])
    assert response["fitted"]["row"].tolist() == list(range(1, len(typical) + 1))
    assert response["fitted"]["typical"] == pytest.approx(compute_mean(subjects[0], typical), rel=1e-12)
    assert response["fitted"]["at_mode"] == pytest.approx(compute_mean(subjects[0], np.concatenate(at_mode)), rel=1e-6)


@pytest.mark.parametrize(
    ("distribution", "extra_values", "log_prior"),
    [
        ({"distribution": "student_t"}, {"scale": 0.5, "df": 3}, stats.t(3, scale=0.5).logpdf),
        ({"distribution": "gamma"}, {"shape": 2, "rate": 3}, stats.loggamma(2, loc=-np.log(3)).logpdf),
        (
            {"distribution": "mixture", "points": [[-1], [1.5]], "probabilities": [0.8, 0.2]},
            {"sd": 0.4},
            lambda b: np.logaddexp(np.log(4) + stats.norm.logpdf(b, -1, 0.4), stats.norm.logpdf(b, 1.5, 0.4)),
        ),
    ],
    ids=["t", "gamma", "mixture"],
)
@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("gamma", "log")])
def test_effects_under_other_distributions(family, link, distribution, extra_values, log_prior):
    subject = simulate_subject(family, link)
    kept = {name: value for name, value in subject.parameters.items() if name != "sd(1|id)"}
    parameters = kept | {f"{kind}(1|id)": value for kind, value in extra_values.items()}
    subject = extend_subject(replace(subject, parameters=parameters), random_effects={"id": distribution})
    b = np.linspace(-15, 15, 30_001)
    weights = special.softmax(
        compute_log_conditional(subject, subject.compute_fixed_predictor().astype(float) + b[:, None])[0] + log_prior(b)
    )
    (result,) = subject.request_likelihood(effects=True)["effects"]
    assert result["mode"]["1|id"] == pytest.approx([b[weights.argmax()]], abs=1e-3)
    assert result["mean"]["1|id"] == pytest.approx([weights @ b], abs=1e-6)
    assert result["sd"]["1|id"] == pytest.approx([np.sqrt(weights @ (b - weights @ b) ** 2)], abs=1e-6)


def test_a_narrow_posterior_far_from_zero_keeps_its_sd():
    parameters = {"sd(residual)": 1e-3, "sd(1|id)": 1e6}
    response = request_likelihood(
        {"id": [1], "y": [1e6]}, {"formula": "y ~ 0 + (1 | id)", "family": "gaussian"}, parameters, effects=True
    )
    assert response["effects"][0]["sd"]["1|id"] == pytest.approx([1e-3], rel=1e-5)


def test_a_posterior_with_a_polynomial_tail_has_no_sd():
    model = {
        "formula": "y ~ 0 + (1 | id)",
        "family": "binomial",
        "random_effects": {"id": {"distribution": "student_t"}},
    }
    with assert_raises_error("integral_diverges", "df"):
        request_likelihood({"id": [1, 1], "y": [1, 1]}, model, {"scale(1|id)": 1, "df(1|id)": 1.5}, effects=True)


def test_fitted_values_follow_the_table_and_leave_out_skipped_rows():
    columns = {"id": [2, 1, 2, 1], "x": [0, 1, 2, 3], "y": [1, None, 0, 2]}
    model = {"formula": "y ~ 0 + x + (1 | id)", "family": "poisson"}
    response = request_likelihood(columns, model, {"x": 0.5, "sd(1|id)": 1}, fitted=True)
    assert (response["n_skipped"], response["fitted"]["row"].tolist()) == (1, [1, 3, 4])
    assert response["fitted"]["typical"] == pytest.approx(np.exp([0, 1, 1.5]))


def test_derivatives_follow_the_naming():
    subjects = simulate_cohort(3, d=2)
    given = subjects[0].parameters
    (a, c), (_, b) = subjects[0].build_covariance()
    renamed = {"x": given["x"], "(Intercept)": given["(Intercept)"], "var(1|id)": a, "var( z1 | id )": b}
    renamed["cov(z1,1|id)"] = c
    names = list(renamed)

    def value_and_gradient(parameters):
        response = request_subjects(subjects, parameters, gradient=True, integration={"tolerance": 1e-10})
        return [response["log_likelihood"], *get_gradient(response, names)]

    expected = np.array([compute_directional_derivative(value_and_gradient, renamed, {name: 1}) for name in names])
    response = request_subjects(subjects, renamed, gradient=True, hessian=True)
    assert response["log_likelihood"] == pytest.approx(sum(compute_reference(s)[0] for s in subjects), abs=3e-6)
    assert get_gradient(response, names) == pytest.approx(expected[:, 0], abs=1e-4)
    np.testing.assert_allclose(get_hessian(response, names), expected[:, 1:], atol=1e-3)


def compute_logit_derivatives(subject):
    """The first four derivatives of the rows' probability in a common shift, each over that probability."""
    p = special.expit(subject.compute_fixed_predictor().astype(float))
    v = p * (1 - p)
    a, b, c, d = np.sum([subject.columns["y"] - p, -v, -v * (1 - 2 * p), -v * (1 - 6 * v)], axis=1)
    return a, b + a**2, c + 3 * a * b + a**3, d + 4 * a * c + 3 * b**2 + 6 * a**2 * b + a**4


@pytest.mark.parametrize("size", [0, 1e-16, 1e-9])
def test_derivatives_at_a_variance_of_zero(size):
    """By the heat equation, d/d var is half of d2/d eta2."""
    subject = simulate_subject()
    _, second, _, fourth = compute_logit_derivatives(subject)
    fixed = {name: subject.parameters[name] for name in ("(Intercept)", "x")}
    response = request_subjects([subject], fixed | {"var(1|id)": size}, gradient=True, hessian=True)
    assert response["gradient"]["var(1|id)"] == pytest.approx(second / 2, abs=1e-6)
    assert get_hessian(response, ["var(1|id)"]).item() == pytest.approx((fourth - second**2) / 4, abs=1e-3)
    response = request_subjects([subject], fixed | {"sd(1|id)": size}, gradient=True, hessian=True)
    assert response["gradient"]["sd(1|id)"] == pytest.approx(0, abs=1e-7)
    assert get_hessian(response, ["sd(1|id)"]).item() == pytest.approx(second, abs=1e-6)


@pytest.mark.parametrize("cor", [1, -1, 1 - 1e-9, 0.999])
@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("gaussian", "identity")])
def test_derivatives_at_a_correlation_of_one(family, link, cor):
    name = "cor(1,z1|id)"
    # These normal rows are far from any one line, so their likelihood falls steeply near the boundary.
    step = 2e-5 if family == "gaussian" else 4e-3
    subject, steps = simulate_subject(family, link, d=2), -np.sign(cor) * step * np.arange(6)
    values = [compute_reference(subject.with_parameters({name: cor + offset}))[0] for offset in steps]
    value, first, half_second = np.polynomial.polynomial.polyfit(steps, values, 5)[:3]
    response = subject.with_parameters({name: cor}).request_likelihood(gradient=True, hessian=True)
    assert response["log_likelihood"] == pytest.approx(value, abs=1e-6)
    assert response["gradient"][name] == pytest.approx(first, rel=1e-4, abs=1e-4)
    assert get_hessian(response, [name]).item() == pytest.approx(2 * half_second, rel=1e-2, abs=1e-2)
    expected = compute_directional_derivative(
        lambda at: compute_reference(subject.with_parameters(at | {name: cor}))[0], subject.parameters, {"sd(z1|id)": 1}
    )
    assert response["gradient"]["sd(z1|id)"] == pytest.approx(expected, abs=1e-4)


def test_extra_outputs_leave_the_value_within_its_tolerance():
    subjects = simulate_cohort(5)
    baseline = request_likelihood(
        stack_subjects(subjects), subjects[0].build_spec(), subjects[0].parameters, subjects=False
    )
    assert not baseline.keys() & {"subjects", "gradient", "scores", "hessian", "effects", "fitted"}
    full = request_subjects(subjects, gradient=True, scores=True, hessian=True, effects=True, fitted=True)
    assert full["log_likelihood"] == pytest.approx(baseline["log_likelihood"], abs=5e-8)


@pytest.mark.parametrize("precision", [1e2, 1e4, 1e5, 1e6])
@pytest.mark.parametrize("family", ["gaussian", "lognormal", "gamma", "poisson"])
def test_the_hessian_when_the_rows_determine_the_effect(family, precision):
    """With the predictor known to 1 / precision, the likelihood is the prior's density there."""
    y = precision**2 if family == "poisson" else 50.0
    extra_values = {"poisson": {}, "gamma": {"shape(residual)": precision**2}}.get(
        family, {"sd(residual)": 1 / precision}
    )
    seen = y if family == "gaussian" else np.log(y)
    parameters = {"(Intercept)": seen - 3, "sd(1|id)": 2} | extra_values
    response = request_likelihood(
        {"id": [1], "y": [y]}, {"formula": "y ~ (1 | id)", "family": family}, parameters, hessian=True
    )
    expected = [[-1 / 4, -6 / 8], [-6 / 8, 1 / 4 - 27 / 16]]
    np.testing.assert_allclose(get_hessian(response, ["(Intercept)", "sd(1|id)"]), expected, atol=1e-3)
