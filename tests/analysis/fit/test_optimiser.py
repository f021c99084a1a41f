"""The optimiser on analytic functions, without a model or a compiled kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, special

from marglik.analysis.fit.optimiser.curvature import Curvature
from marglik.analysis.fit.optimiser.failures import (
    DivergenceError,
    InaccurateValueError,
    InfeasiblePointError,
    NotConvergedError,
    RidgeError,
)
from marglik.analysis.fit.optimiser.local_maximum import find_local_maximum
from marglik.analysis.fit.optimiser.objective import Axis, Iterate
from marglik.analysis.fit.optimiser.quadratic_model import solve_trust_region_subproblem, update_bfgs
from marglik.analysis.fit.optimiser.trust_region import SearchStart

XY = (Axis("x"), Axis("y"))


@dataclass
class AnalyticObjective:
    """`function` returns the value, the gradient or a matrix of the terms' scores, and the Hessian."""

    function: Callable
    axes: tuple[Axis, ...] = XY
    noise: float = 0.0
    nonsmooth_axes: tuple[int, ...] = ()
    term_count: int = 1
    prefers_secant: bool = False
    linear_axis_count: int = 0
    calls: list[dict] = field(default_factory=list)

    def evaluate(self, point, *, hessian, low_accuracy=False):
        self.calls.append({"point": point, "hessian": hessian, "low_accuracy": low_accuracy})
        value, scores, second = self.function(point)
        errors = self.noise * np.random.default_rng(len(self.calls)).uniform(-1, 1, 1 + len(point))
        scores = np.atleast_2d(scores)
        gradient, second = scores.sum(axis=0) + errors[1:], np.array(second, float) if hessian else None
        noise = self.noise + 1e-13 * abs(value)
        return Iterate(point, value + errors[0], noise, gradient, scores.T @ scores, second, low_accuracy)

    def compute_jacobian(self, point):
        return np.eye(len(point))


def maximise_from(objective, *start, **options):
    return find_local_maximum(objective, SearchStart(np.array(start, float), **options))


def evaluate_rosenbrock(point):
    return -optimize.rosen(point), -optimize.rosen_der(point), -optimize.rosen_hess(point)


def evaluate_double_well(point):
    """A saddle at the origin, and maxima at (0, -1) and (0, 1)."""
    x, y = point
    return -x * x - (y * y - 1) ** 2, [-2 * x, -4 * y * (y * y - 1)], [[-2, 0], [0, 4 - 12 * y * y]]


@pytest.mark.parametrize("start", [(-1.2, 1), (5, -5), (0, 0, 0, 0, 0)])
def test_rosenbrock_converges_to_full_accuracy(start):
    objective = AnalyticObjective(evaluate_rosenbrock, tuple(Axis(f"x{i}") for i in range(len(start))))
    result = maximise_from(objective, *start)
    assert result.failure is None
    assert result.iterate.point == approx(np.ones(len(start)), abs=1e-4)
    assert result.information == approx(optimize.rosen_hess(result.iterate.point))
    assert objective.calls[0]["low_accuracy"] and not result.iterate.is_low_accuracy
    assert len(objective.calls) < 80


def test_search_leaves_a_saddle_with_zero_gradient():
    result = maximise_from(AnalyticObjective(evaluate_double_well), 0, 0)
    assert result.failure is None
    assert np.abs(result.iterate.point) == approx([0, 1], abs=1e-5)


def test_profiled_axis_is_fixed_until_the_others_converge():
    objective = AnalyticObjective(evaluate_double_well)
    result = maximise_from(objective, 3, -0.2, profiled_axes=(1,))
    first_moved = next(call["point"] for call in objective.calls if call["point"][1] != -0.2)
    assert abs(first_moved[0]) < 0.2
    assert result.iterate.point == approx([0, -1], abs=1e-5)


@pytest.mark.parametrize("noise", [1e-8, 1e-5, 1e-3])
def test_noisy_objective_converges_within_a_small_fraction_of_a_standard_error(noise):
    result = maximise_from(AnalyticObjective(evaluate_rosenbrock, noise=noise), -1.2, 1)
    offset = result.iterate.point - 1
    assert result.failure is None
    assert math.sqrt(offset @ result.information @ offset) < 0.01


def test_steps_into_an_infeasible_region_are_rejected():
    def evaluate_log_gamma(point):
        if (x := point[0]) <= 0:
            raise InfeasiblePointError
        return math.log(x) - 100 * x, [1 / x - 100], [[-1 / x**2]]

    objective = AnalyticObjective(evaluate_log_gamma, (Axis("x"),))
    result = maximise_from(objective, 0.5)
    assert result.failure is None
    assert result.iterate.point == approx([0.01], rel=1e-4)
    assert any(call["point"][0] <= 0 for call in objective.calls)
    with pytest.raises(InfeasiblePointError):
        maximise_from(objective, -1)


@pytest.mark.parametrize(
    ("cause", "expected"), [(InfeasiblePointError, NotConvergedError), (InaccurateValueError, InaccurateValueError)]
)
def test_search_blocked_by_an_infeasible_region_reports_the_cause(cause, expected):
    def evaluate_truncated(point):
        if (x := point[0]) > 1:
            raise cause
        return -((x - 2) ** 2), [4 - 2 * x], [[-2]]

    result = maximise_from(AnalyticObjective(evaluate_truncated, (Axis("x"),)), 0)
    assert type(result.failure) is expected
    assert result.iterate.point == approx([1])


@pytest.mark.parametrize(("mean_square", "sd"), [(0.5, 0.0), (5.0, 2.0)])
def test_scale_ends_exactly_on_its_boundary_or_inside(mean_square, sd):
    def evaluate_variance_component(point):
        """20 observations from N(0, 1 + x^2)."""
        x, variance = point[0], 1 + point[0] ** 2
        first, second = 10 * (mean_square - variance) / variance**2, 10 * (variance - 2 * mean_square) / variance**3
        return -10 * (math.log(variance) + mean_square / variance), [2 * x * first], [[2 * first + 4 * x * x * second]]

    result = maximise_from(AnalyticObjective(evaluate_variance_component, (Axis("sd", period=math.inf),)), 0.9)
    assert result.failure is None
    assert abs(result.iterate.point[0]) == approx(sd, rel=1e-4, abs=0)
    assert result.is_fixed.tolist() == [sd == 0]


def test_maximum_at_a_kink_is_accepted_only_on_a_nonsmooth_axis():
    def evaluate_kink(point):
        x, y = point
        value = -3 * abs(x - 0.3) - x * x - (y - x) ** 2
        return value, [-3 * np.sign(x - 0.3) - 4 * x + 2 * y, 2 * (x - y)], [[-4, 2], [2, -2]]

    result = maximise_from(AnalyticObjective(evaluate_kink, nonsmooth_axes=(0,)), 2, -1)
    assert result.failure is None
    assert result.iterate.point == approx([0.3, 0.3], abs=1e-4)
    assert result.is_fixed.tolist() == [True, False]
    assert isinstance(maximise_from(AnalyticObjective(evaluate_kink), 2, -1).failure, NotConvergedError)


def test_secant_mode_evaluates_the_hessian_only_at_the_maximum():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(500), rng.normal(size=500)])
    y = rng.random(500) < special.expit(x @ [0.5, -1])

    def evaluate_logistic(point):
        p = special.expit(x @ point)
        return np.log(np.where(y, p, 1 - p)).sum(), x * (y - p)[:, None], -(x.T * p * (1 - p)) @ x

    objective = AnalyticObjective(evaluate_logistic, term_count=500, prefers_secant=True)
    result = maximise_from(objective, 0, 0)
    expected = optimize.root(lambda point: evaluate_logistic(point)[1].sum(axis=0), [0, 0]).x
    assert result.iterate.point == approx(expected, abs=1e-4)
    assert [call["point"].tolist() for call in objective.calls if call["hessian"]] == [result.iterate.point.tolist()]

    _, scores, hessian = evaluate_logistic(result.iterate.point)
    inverse = np.linalg.inv(-hessian)
    covariance, robust = Curvature(objective, result.iterate, result.information, result.is_fixed).compute_covariances()
    assert covariance == approx(inverse)
    assert robust == approx(inverse @ scores.T @ scores @ inverse)


@pytest.mark.parametrize("max_distance", [5, math.inf])
def test_asymptote_is_a_divergence(max_distance):
    def evaluate_asymptote(point):
        x, decay = point[0], math.exp(-point[1])
        return -x * x - decay, [-2 * x, decay], [[-2, 0], [0, -decay]]

    result = maximise_from(AnalyticObjective(evaluate_asymptote, (Axis("x"), Axis("y", 0, max_distance))), 1, 0)
    assert isinstance(result.failure, DivergenceError)
    assert result.failure.is_diverging.tolist() == [False, True]


def test_curved_ridge_names_the_parameters_that_change_along_it():
    def evaluate_ridge(point):
        x, y, z = point
        residual, slope = x * y - 1, np.array([y, x, 0])
        hessian = -2 * np.outer(slope, slope) - 2 * np.array([[0, residual, 0], [residual, 0, 0], [0, 0, 1]])
        return -(residual**2) - z * z, -2 * residual * slope - [0, 0, 2 * z], hessian

    result = maximise_from(AnalyticObjective(evaluate_ridge, (*XY, Axis("z"))), 2, 1, 1)
    assert isinstance(result.failure, RidgeError)
    assert result.failure.is_undetermined.tolist() == [True, True, False]


def test_callback_stops_the_search():
    objective = AnalyticObjective(evaluate_rosenbrock)
    assert find_local_maximum(objective, SearchStart(np.zeros(2)), lambda search, _: search.iteration_count > 3) is None
    assert len(objective.calls) == 4


@pytest.mark.parametrize("seed", range(10))
def test_subproblem_step_maximises_the_model_on_a_disc(seed):
    rng = np.random.default_rng(seed)
    gradient, root = rng.normal(size=2), rng.normal(size=(2, 2))
    information = root + root.T
    step = solve_trust_region_subproblem(gradient, information, 1.0)
    grid = np.outer(np.linspace(0, 1, 200), np.exp(1j * np.linspace(0, 2 * np.pi, 600))).ravel()
    points = np.column_stack([grid.real, grid.imag])
    assert step.length < 1.05
    assert step.gain == approx(2 * gradient @ step.vector - step.vector @ information @ step.vector)
    assert step.gain >= (2 * points @ gradient - ((points @ information) * points).sum(axis=1)).max() - 1e-9


def test_bfgs_satisfies_the_secant_equation_and_stays_positive_definite():
    information, step = np.array([[2.0, 0.5], [0.5, 1]]), np.array([1.0, -2])
    assert update_bfgs(information, step, np.array([3.0, -1])) @ step == approx([3, -1])
    assert np.linalg.eigvalsh(update_bfgs(information, step, -step)).min() > 0
