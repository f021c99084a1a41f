"""The finite-difference formulas, against known derivatives."""

import numpy as np
import pytest
from pytest import approx

from marglik.likelihood import finite_differences


@pytest.mark.parametrize("side", [-1, 0, 1])
def test_differences_stay_within_the_domain(side):
    def is_feasible(offset):
        return side * offset >= 0

    def evaluate_exponential(offset):
        assert is_feasible(offset)
        return np.exp([2 * offset])

    assert finite_differences.compute_central_difference(evaluate_exponential, 1e-4, is_feasible) == approx(2, rel=1e-7)
    assert finite_differences.extrapolate_difference(evaluate_exponential, 1, is_feasible) == approx(2, rel=1e-8)


def test_domain_of_one_point_has_no_derivative():
    with pytest.raises(finite_differences.NoFeasibleStepError):
        finite_differences.compute_central_difference(np.exp, 1e-4, lambda offset: offset == 0)


def test_extrapolation_reduces_the_step_below_the_distance_to_a_kink():
    assert finite_differences.extrapolate_difference(lambda t: np.abs([t + 1e-4]), 1) == approx(1, rel=1e-9)


def test_second_differences_give_the_hessian_in_the_given_basis():
    hessian, directions = np.array([[2.0, -1], [-1, 3]]), np.array([[1.0, 1], [0.5, -2]])
    result = finite_differences.compute_second_differences(lambda x: x[0] + x @ hessian @ x / 2, directions, 1e-3)
    assert result == approx(directions @ hessian @ directions.T)
