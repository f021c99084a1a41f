"""Finite-difference formulas. Each takes a function of the offset from the point at which to differentiate."""

import itertools
from collections.abc import Callable

import numpy as np

LineFunction = Callable[[float], np.ndarray]

# Relative to the parameter's scale. The steps are heuristics: truncation errors of about 1e-5 before extrapolation,
# falling 16-fold with each of up to 8 reductions, which a nearby kink or boundary may need.
_FIRST_STEP, _STEP_DIVISOR, _MAX_REDUCTIONS = 3e-3, 4, 8
_CONVERGED_CHANGE = 1e-4  # between two estimates, relative
_NOISE_ONSET_CHANGE = 1e-2  # once the change has been below this, an increase is due to the function's noise


class NoFeasibleStepError(Exception):
    """The function's domain has no room for a difference on either side."""


def compute_forward_difference(increase: LineFunction, step: float) -> np.ndarray:
    """Return (f(h) - f(0)) / h, with an error of O(h). `increase` is f(t) - f(0)."""
    return increase(step) / step


def compute_central_difference(
    function: LineFunction, step: float, is_feasible: Callable[[float], bool] = lambda offset: True
) -> np.ndarray:
    """Return (f(h) - f(-h)) / 2h, or next to a boundary (4 f(h) - f(2h) - 3 f(0)) / 2h. The error is O(h^2)."""
    if is_feasible(step) and is_feasible(-step):
        return (function(step) - function(-step)) / (2 * step)
    step = step if is_feasible(step) else -step
    if not (is_feasible(step) and is_feasible(2 * step)):
        raise NoFeasibleStepError
    return (4 * function(step) - function(2 * step) - 3 * function(0.0)) / (2 * step)


def extrapolate_difference(
    function: LineFunction, scale: float, is_feasible: Callable[[float], bool] = lambda offset: True
) -> np.ndarray:
    """Reduce the step until two differences D agree best, and return D(h) + (D(h) - D(4h)) / 15 (Richardson 1911)."""
    estimates, changes = [compute_central_difference(function, _FIRST_STEP * scale, is_feasible)], [np.inf]
    for count in range(1, _MAX_REDUCTIONS + 1):
        estimates.append(compute_central_difference(function, _FIRST_STEP * scale / _STEP_DIVISOR**count, is_feasible))
        changes.append(np.abs(estimates[-1] - estimates[-2]).max() / np.abs(estimates[-1]).max().clip(min=1 / scale))
        if changes[-1] < _CONVERGED_CHANGE or changes[-2] < min(changes[-1], _NOISE_ONSET_CHANGE):
            break
    best = int(np.argmin(changes))
    return estimates[best] + (estimates[best] - estimates[best - 1]) / (_STEP_DIVISOR**2 - 1)


def compute_second_differences(
    increase: Callable[[np.ndarray], float], directions: np.ndarray, step: float
) -> np.ndarray:
    """Return the matrix u'Hv over the rows u, v of `directions`, from n (n + 1) values of `increase`, f(x) - f(0).

    q(u) = (f(hu) + f(-hu) - 2 f(0)) / h^2 is u'Hu to O(h^2), and u'Hv = (q(u + v) - q(u) - q(v)) / 2.
    """

    def compute_quadratic_form(direction: np.ndarray) -> float:
        return (increase(step * direction) + increase(-step * direction)) / step**2

    matrix = np.diag([compute_quadratic_form(direction) for direction in directions])
    for i, j in itertools.combinations(range(len(directions)), 2):
        diagonal_form = compute_quadratic_form(directions[i] + directions[j])
        matrix[i, j] = matrix[j, i] = (diagonal_form - matrix[i, i] - matrix[j, j]) / 2
    return matrix
