import numpy as np
import pytest
from scipy import special

from marglik.quadrature.expectations import tabulation

X = np.r_[np.random.default_rng(0).uniform(-45, 45, 20_000), np.arange(-41.0, 42), -1e-300]


def interpolate_function(function, x, tolerance=4e-11):
    return tabulation.evaluate_tabulated(function, x, lambda values: np.full_like(values, tolerance))


def stack_exact_functions(*functions, calls=None):
    def evaluate_rows(x):
        (calls if calls is not None else []).append(len(x))
        return np.array([*(function(x) for function in functions), 0 * x])

    return evaluate_rows


def test_a_smooth_function_is_called_at_few_points():
    calls, inside = [], X[np.abs(X) < 5]
    value, slope, errors = interpolate_function(
        stack_exact_functions(special.log_expit, lambda x: special.expit(-x), calls=calls), inside
    )
    assert calls == [10 * 17]
    assert (np.abs(value - special.log_expit(inside)) <= errors).all()
    assert errors.max() < 2e-12
    assert np.abs(slope - special.expit(-inside)).max() < 1e-14


@pytest.mark.parametrize("sharpness", [1, 2, 3, 5, 30, 1e4])
@pytest.mark.parametrize("location", [0.5, 0.9999, 0.01])
def test_the_error_estimate_holds_at_a_corner_of_any_sharpness(sharpness, location):
    def compute_corner(x):
        return np.logaddexp(0, sharpness * (x - location)) / sharpness

    x = np.r_[X, np.linspace(0, 1, 20_001)]
    value, errors = interpolate_function(stack_exact_functions(compute_corner), x)
    assert (np.abs(value - compute_corner(x)) <= errors).all()


def test_a_table_that_misses_the_tolerance_is_not_used():
    assert (interpolate_function(stack_exact_functions(np.sin), X, tolerance=1e-14) == [np.sin(X), 0 * X]).all()


def test_an_interval_with_an_infinite_node_is_not_interpolated():
    def jump_to_infinity(x):
        return np.where(x < 2.5, x, np.inf)

    value = interpolate_function(stack_exact_functions(jump_to_infinity), X)[0]
    assert (value[X > 2] == jump_to_infinity(X[X > 2])).all()


def test_a_value_is_bitwise_independent_of_other_points():
    together = interpolate_function(stack_exact_functions(np.tanh), X)
    for i in range(0, len(X), 400):
        assert (interpolate_function(stack_exact_functions(np.tanh), X[i : i + 1])[:, 0] == together[:, i]).all()
