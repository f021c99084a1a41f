"""Numerical routines that can run for minutes stop when their context is cancelled."""

import numpy as np
import pytest
from scipy.optimize import nnls

from marglik.execution.context import ExecutionContext
from marglik.execution.pool import map_in_parallel
from marglik.numerics import nonnegative, products
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.assembler import Assembler
from marglik.numerics.calculus import differentiate_by
from marglik.settings import Settings
from tests.errors import assert_raises_error

X = sym.symbol("x")


@pytest.fixture(autouse=True)
def _lower_thresholds(monkeypatch):
    monkeypatch.setattr(products, "_CHUNK_OPERATIONS", 100)
    monkeypatch.setattr(nonnegative, "_UNINTERRUPTED_OPERATIONS", 0)


def build_long_expression():
    return sym.sum_terms(sym.exp(X * index) for index in range(2000))


@pytest.mark.parametrize(
    "compute",
    [
        lambda expression: build_long_expression(),
        lambda expression: differentiate_by(expression, X),
        lambda expression: Assembler().assemble_section([expression]),
        lambda expression: evaluate_expressions([X], {X: np.ones(100)}),
        lambda expression: products.sum_outer_products(np.ones((3, 50)), np.ones((4, 50))),
        lambda expression: nonnegative.solve_nonnegative(np.eye(3), np.ones(3), 1e-12),
        lambda expression: map_in_parallel(abs, [1, 2]),
    ],
)
def test_a_cancelled_computation_stops(compute):
    expression, context = build_long_expression(), ExecutionContext(Settings(threads=1))
    context.cancel()
    with context.activate(), assert_raises_error("deadline_exceeded"):
        compute(expression)


def test_chunks_add_up_to_the_product():
    a, b, [weights] = np.split(np.random.default_rng(0).normal(size=(8, 50)), [3, 7])
    np.testing.assert_allclose(products.sum_outer_products(a, b, weights), a @ np.diag(weights) @ b.T, atol=1e-13)


@pytest.mark.parametrize("column_count", [1, 10, 30, 45, 200])
@pytest.mark.parametrize("has_opposite_columns", [False, True])
def test_the_active_set_solver_reaches_the_residual_of_scipy(column_count, has_opposite_columns):
    generator = np.random.default_rng(column_count)
    for _ in range(5):
        matrix, target = generator.normal(size=(30, column_count)), generator.normal(size=30)
        matrix /= np.linalg.norm(matrix, axis=0)
        expected_matrix = np.hstack([matrix, -matrix[:, :3]]) if has_opposite_columns else matrix
        matrix = np.hstack([expected_matrix, matrix])  # with duplicates
        solution = nonnegative.solve_nonnegative(matrix, target, 1e-12)
        assert (solution >= 0).all()
        expected = expected_matrix @ nnls(expected_matrix, target)[0]
        np.testing.assert_allclose(matrix @ solution, expected, atol=1e-9)
