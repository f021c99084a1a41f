"""Symbolic derivatives, against closed forms and finite differences."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import ChangeOfVariables, differentiate, differentiate_by, find_differentiable_symbols
from marglik.numerics.interpreter import Op
from marglik.numerics.recurrence import Recurrence, RecurrenceStep, build_sensitivities

X, Y = map(sym.symbol, "xy")
UNARY_NAMES = "exp expm1 log log1p sqrt absolute floor sin cos softplus logistic log_ndtr log_gumbel stirling decay"
EXPRESSIONS = {name: getattr(sym, name)(X * Y) for name in UNARY_NAMES.split()} | {
    "add": X * X + Y,
    "subtract": X - Y * Y,
    "divide": X / Y,
    "negate": -(X * Y),
    "power": X**Y,
    "absolute across 0": sym.absolute(X - Y) * X,
    "where": sym.where(sym.less_equal(X, Y), X**3, sym.log(X - Y + 1)),
}


def evaluate_at(expression, x, y):
    return evaluate_expressions([expression], {X: x, Y: y})[0]


def test_every_instruction_occurs_in_a_tested_derivative():
    first = differentiate(EXPRESSIONS.values(), {X: sym.ONE, Y: sym.ONE})
    nodes = sym.sort_topologically([*EXPRESSIONS.values(), *first, *differentiate(first, {X: sym.ONE})])
    assert set(Op.__members__) - {node.op for node in nodes} == {"column", "accumulate", "multiply_add", "copy"}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_first_and_second_directional_derivatives_match_central_differences(name):
    rng, expression, step = np.random.default_rng(2), EXPRESSIONS[name], 1e-6
    x, y = rng.uniform(0.3, 1.8, (2, 70))
    for dx, dy in rng.normal(size=(2, 2)):
        [derivative] = differentiate([expression], {X: sym.as_expression(dx), Y: sym.as_expression(dy)})
        upper, lower = (evaluate_at(expression, x + h * dx, y + h * dy) for h in (step, -step))
        assert_allclose(evaluate_at(derivative, x, y), (upper - lower) / (2 * step), rtol=1e-7, atol=1e-7)
        expression = derivative


def test_derivatives_are_finite_where_the_plain_formula_gives_nan():
    assert evaluate_at(differentiate_by(X**Y, Y), 0.0, 1.5) == 0
    assert evaluate_at(differentiate_by(X**Y, X), 0.0, 0.0) == 0
    assert evaluate_at(differentiate_by(differentiate_by(sym.log_gumbel(X), X), X), 1000.0, 0.0) == 0
    assert evaluate_at(differentiate_by(sym.where(sym.less(0, X), sym.sqrt(X), 2 * X), X), -1.0, 0.0) == 2


def test_piecewise_constant_operations_have_no_derivative():
    expression = X * sym.stop_gradient(Y) + sym.floor(Y) + sym.less(Y, X)
    assert differentiate_by(expression, Y) is sym.ZERO
    assert find_differentiable_symbols(expression) == {X}
    assert evaluate_at(differentiate_by(expression, X), 2.0, 3.5) == 3.5


def test_equal_expressions_are_one_object():
    expression = sym.exp(X * Y)
    assert sym.exp(1 * X * (Y + 0)) is expression is pickle.loads(pickle.dumps(expression))
    assert sym.substitute([expression + Y], {Y: 0}) == [sym.exp(0)]


def test_change_of_variables_to_polar_coordinates():
    polar = ChangeOfVariables([X * sym.cos(Y), X * sym.sin(Y)], [X, Y])
    point = np.array([5, 2, 0.7])  # a leading variable t, the radius r and the angle
    value, jacobian = polar.compute_value(point, 1), polar.compute_jacobian(point, 1)
    assert_allclose(value, [5, 2 * np.cos(0.7), 2 * np.sin(0.7)])
    # t^2 + u^2 + v^2 is t^2 + r^2.
    assert_allclose(2 * value @ jacobian, [10, 4, 0], atol=1e-14)
    assert_allclose(polar.transform_hessian(point, 2 * value, 2 * np.eye(3), 1), np.diag([2, 2, 0]), atol=1e-14)


def run_recurrence(recurrence, inputs, column, cells):
    [step] = recurrence.steps
    states = {state: 0.0 for state, _ in step.updates}
    sums = evaluate_expressions(recurrence.prior, inputs)[:, 0]
    for cell in cells:
        values = inputs | states | {column: cell}
        sums += evaluate_expressions(step.terms, values)[:, 0]
        next_values = evaluate_expressions([value for _, value in step.updates], values)[:, 0]
        states = dict(zip(states, next_values, strict=True))
    return sums


def test_sensitivities_of_a_recurrence_match_the_closed_form():
    # With s <- x s + y c on c = 1, 2, 0, the states before each step are 0, y and x y + 2 y.
    state, column = sym.symbol("state", "s"), sym.symbol("column", "c")
    step = RecurrenceStep(terms=(state * state,), updates=((state, X * state + Y * column),))
    directions = (((X, sym.ONE),), ((Y, sym.ONE),))
    sensitivities = build_sensitivities(Recurrence((step,), prior=(X * Y,)), directions, (), 2)
    x, y = 0.5, 3.0
    u = x + 2  # the log density is x y + y^2 (1 + u^2)
    expected = [y + 2 * u * y**2, x + 2 * y * (1 + u**2), 2 * y**2, 1 + 4 * u * y, 2 * (1 + u**2)]
    assert_array_equal(run_recurrence(sensitivities, {X: x, Y: y}, column, [1.0, 2.0, 0.0]), expected)
