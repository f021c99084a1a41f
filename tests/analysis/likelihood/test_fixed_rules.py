"""Laplace's approximation and adaptive Gauss-Hermite quadrature, against their definitions."""

import itertools

import numpy as np
import pytest
from scipy import special

from tests.analysis.likelihood.posteriors import build_effect_design
from tests.analysis.likelihood.simulated_requests import (
    compute_directional_derivative,
    get_gradient,
    get_hessian,
    request_subjects,
    simulate_cohort,
    simulate_subject,
)
from tests.errors import assert_raises_error

LINKS = {"binomial": "logit", "poisson": "log"}


def compute_adaptive_rule(subject, nodes):
    """All the effects at once, on nodes scaled by a triangular factor of the inverse curvature."""
    z, factor = build_effect_design(subject)
    z, fixed, y, binary = (
        z @ factor,
        subject.compute_fixed_predictor().astype(float),
        subject.columns["y"],
        subject.model["link"] == "logit",
    )
    d = z.shape[1]
    mode = np.zeros(d)
    for _ in range(30):
        mean = (special.expit if binary else np.exp)(fixed + z @ mode)
        curvature = np.eye(d) + (z.T * (mean * (1 - mean) if binary else mean)) @ z
        step = np.linalg.solve(curvature, z.T @ (y - mean) - mode)
        mode += step / max(1, 2 * np.abs(step).max())
    points, weights = (np.array(list(itertools.product(part, repeat=d))) for part in special.roots_hermitenorm(nodes))
    axes = np.linalg.inv(np.linalg.cholesky(curvature)).T
    u = mode + points @ axes.T
    eta = fixed + u @ z.T
    rows = y * eta - (np.logaddexp(0, eta) if binary else np.exp(eta) + special.gammaln(y + 1))
    terms = rows.sum(axis=1) + (np.log(weights) + (points**2 - u**2 - np.log(2 * np.pi)) / 2).sum(axis=1)
    return special.logsumexp(terms) + np.linalg.slogdet(axes)[1]


def build_integration(nodes):
    return {"method": "gauss_hermite", "nodes": nodes} if nodes else {"method": "laplace"}


@pytest.mark.parametrize("family", LINKS)
@pytest.mark.parametrize(
    ("shape", "nodes"),
    [*(({}, n) for n in (None, 1, 2, 5, 25)), ({"d": 2}, None), ({"d": 3}, None), ({"nested": True}, None)],
    ids=str,
)
def test_value_and_derivatives_are_those_of_the_rule(family, shape, nodes):
    subjects = [
        subject.with_parameters({"sd(1|id)": 3.0})
        for subject in simulate_cohort(3, family=family, link=LINKS[family], **shape)
    ]
    parameters, names = subjects[0].parameters, list(subjects[0].parameters)

    def values(at):
        return np.array([compute_adaptive_rule(subject.with_parameters(at), nodes or 1) for subject in subjects])

    response = request_subjects(
        subjects, integration=build_integration(nodes), gradient=True, scores=True, hessian=True
    )
    assert "error_estimate" not in response and "error_estimate" not in response["subjects"]
    assert response["subjects"]["log_likelihood"] == pytest.approx(values(parameters), abs=1e-9)
    scores = np.array([compute_directional_derivative(values, parameters, {name: 1}) for name in names])
    np.testing.assert_allclose([response["scores"][name] for name in names], scores, rtol=1e-6, atol=1e-6)
    assert get_gradient(response, names) == pytest.approx(scores.sum(axis=1), rel=1e-6, abs=1e-6)
    direction = np.linspace(1, -0.7, len(names))
    along = dict(zip(names, direction, strict=True))
    curvature = compute_directional_derivative(
        lambda at: compute_directional_derivative(values, at, along), parameters, along
    ).sum()
    assert direction @ get_hessian(response, names) @ direction == pytest.approx(curvature, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("shape", [{"d": 2}, {"nested": True}], ids=str)
def test_with_several_effects_more_nodes_converge(shape):
    """Which square root of the curvature scales the nodes is a convention, so only the limit is pinned."""
    subject = simulate_subject(**shape)
    limit = compute_adaptive_rule(subject, 30)
    errors = [
        abs(request_subjects([subject], integration=build_integration(n))["log_likelihood"] - limit) for n in (1, 5, 25)
    ]
    assert errors[0] > 10 * errors[1] > 1000 * errors[2]
    assert errors[2] < 1e-9


def test_laplace_is_exact_for_a_linear_model():
    subjects = simulate_cohort(3, family="gaussian", link="identity", d=2)
    approximate = request_subjects(subjects, integration=build_integration(None))
    assert approximate["log_likelihood"] == pytest.approx(request_subjects(subjects)["log_likelihood"], abs=1e-10)


def test_a_rule_is_refused_where_there_is_no_integral():
    with assert_raises_error("unsupported_model", "laplace"):
        request_subjects([simulate_subject()], integration=build_integration(None), construction="conditional")
