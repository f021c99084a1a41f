"""GEE at the edge of the positive definite correlations, and at its size limit."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import brentq

from benchmarks.fit_study import build_table
from marglik.analysis.gee import fit_gee
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec


def fit_exchangeable(table, formula):
    options = {"working_correlation": "exchangeable", "time": None, "variance_estimator": "sandwich"}
    return fit_gee(table, ModelSpec(formula=formula, family="gaussian"), **options, confidence=0.95)


def test_solution_is_found_although_the_first_correlation_is_infeasible():
    rng, sizes = np.random.default_rng(1136), np.array([12, 3, 4, 2, 5, 3])
    ids = np.arange(6).repeat(sizes)
    y = rng.standard_normal(len(ids))
    sums = np.bincount(ids, y)

    def compute_mean(alpha):
        weights = 1 / (1 + (sizes - 1) * alpha)
        return weights @ sums / (weights @ sizes)

    def estimate_correlation(alpha):
        r = y - compute_mean(alpha)
        return ((np.bincount(ids, r) ** 2).sum() - r @ r) / (sizes @ (sizes - 1)) / np.mean(r**2)

    assert estimate_correlation(0) < -1 / 11
    expected = brentq(lambda alpha: estimate_correlation(alpha) - alpha, -1 / 11 + 1e-9, 0)
    result = fit_exchangeable(build_table({"id": ids, "y": y}), "y ~ (1 | id)")
    assert result["correlation"] == pytest.approx(expected, abs=1e-7)
    assert result["parameters"]["(Intercept)"] == pytest.approx(compute_mean(expected), abs=1e-7)


def test_large_factor_is_refused_before_it_is_expanded():
    index = np.arange(130_000)
    table = build_table({"id": index // 10, "site": index % 1900, "y": np.sin(index)})
    tracemalloc.start()
    try:
        with pytest.raises(MarglikError, match="1,899 columns of 130,000 rows"):
            fit_exchangeable(table, "y ~ factor(site) + (1 | id)")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
