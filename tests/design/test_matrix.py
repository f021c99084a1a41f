"""A factor with many levels equals its indicator columns, and a likelihood value never expands it."""

import numpy as np
import pytest

from tests.analysis.likelihood.simulated_requests import get_gradient, get_hessian, request_likelihood

LEVELS, ROWS = 20, 6000


def build_problem(family):
    rng = np.random.default_rng(0)
    site = rng.integers(LEVELS, size=ROWS)
    columns = {"id": np.arange(ROWS) // 6, "x": rng.normal(size=ROWS), "y": rng.integers(2, size=ROWS), "site": site}
    columns |= {f"s{k}": 1 * (site == k) for k in range(1, LEVELS)}
    common = {"(Intercept)": 0.2, "x": 0.4, "sd(1|id)": 0.9} | ({"sd(residual)": 0.5} if family == "gaussian" else {})
    effects = rng.normal(0, 0.5, LEVELS).tolist()

    def request_with_terms(terms, name, **output):
        parameters = common | {f"{name}{k}": effects[k] for k in range(1, LEVELS)}
        model = {"formula": f"y ~ {terms} + x + (1 | id)", "family": family}
        return request_likelihood(
            {name: cells.tolist() for name, cells in columns.items()}, model, parameters, **output
        ), parameters

    return request_with_terms


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_a_factor_equals_its_indicators(family):
    request_with_terms, indicators = build_problem(family), " + ".join(f"s{k}" for k in range(1, LEVELS))
    as_factor, as_indicators = (
        request_with_terms("factor(site)", "factor(site)", hessian=True),
        request_with_terms(indicators, "s", hessian=True),
    )
    assert as_factor[0]["log_likelihood"] == pytest.approx(as_indicators[0]["log_likelihood"], abs=1e-9)
    np.testing.assert_allclose(get_hessian(*as_factor), get_hessian(*as_indicators), 1e-9, 1e-9)
    as_factor, as_indicators = (
        request_with_terms("factor(site)", "factor(site)", gradient=True),
        request_with_terms(indicators, "s", gradient=True),
    )
    np.testing.assert_allclose(get_gradient(*as_factor), get_gradient(*as_indicators), 1e-9, 1e-9)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_a_likelihood_value_does_not_expand_sparse_terms(family, monkeypatch):
    monkeypatch.setattr("marglik.design.matrix.scatter_term", lambda *_: pytest.fail("the sparse term was expanded"))
    assert build_problem(family)("factor(site)", "factor(site)")[0]["log_likelihood"] < 0
