"""Non-negative least squares with cancellation checks."""

import numpy as np
from scipy.linalg import qr_delete, qr_insert, solve_triangular
from scipy.optimize import nnls

from marglik.execution.context import get_execution_context

# SciPy's solver is faster but cannot be interrupted. On a slow machine it does this many operations in 0.5 s.
_UNINTERRUPTED_OPERATIONS = 5e8
_ITERATIONS_PER_COLUMN = 50
_GRADIENT_ROUNDING = 16 * np.finfo(float).eps  # relative to the norm of the target


def solve_nonnegative(matrix: np.ndarray, target: np.ndarray, ridge: float) -> np.ndarray:
    """Return the c >= 0 that minimises |matrix c - target|^2 + |ridge c|^2, for columns of norm 1."""
    row_count, column_count = matrix.shape
    padded_target = np.append(target, np.zeros(column_count))
    if row_count * (row_count + column_count) * column_count > _UNINTERRUPTED_OPERATIONS:
        return _solve_by_active_set(matrix, padded_target, ridge)
    augmented = np.vstack([matrix, ridge * np.eye(column_count)])
    return nnls(augmented, padded_target, maxiter=_ITERATIONS_PER_COLUMN * column_count)[0]


def _solve_by_active_set(matrix: np.ndarray, target: np.ndarray, ridge: float) -> np.ndarray:
    """Lawson and Hanson (1974), Solving Least Squares Problems, chapter 23, with an updated QR factorisation.

    `q r` holds the `free` columns of [matrix; ridge I], whose coefficients are positive.
    """
    row_count, column_count = matrix.shape
    solution, gradient = np.zeros(column_count), target[:row_count] @ matrix
    free, q, r = np.empty(0, np.int64), np.empty((len(target), 0)), np.empty((0, 0))
    for _ in range(_ITERATIONS_PER_COLUMN * column_count):
        if gradient[entering := gradient.argmax()] <= _GRADIENT_ROUNDING * np.linalg.norm(target):
            break
        get_execution_context().check_cancellation()
        column = np.append(matrix[:, entering], ridge * (np.arange(column_count) == entering))
        new_q, new_r = qr_insert(q, r, column, len(free), "col", check_finite=False)
        trial = solve_triangular(new_r, target @ new_q, check_finite=False)
        if trial[-1] <= 0:  # its gradient was rounding error
            gradient[entering] = 0
            continue
        free, q, r = np.append(free, entering), new_q, new_r
        while (blocking := np.flatnonzero(trial <= 0)).size:
            get_execution_context().check_cancellation()
            # Step towards `trial` until a coefficient reaches 0, and remove that column.
            current = solution[free]
            steps = current[blocking] / (current[blocking] - trial[blocking]).clip(min=np.finfo(float).tiny)
            leaving = blocking[steps.argmin()]
            solution[free] = (current + steps.min() * (trial - current)).clip(min=0)
            solution[free[leaving]] = 0
            free, (q, r) = np.delete(free, leaving), qr_delete(q, r, leaving, which="col", check_finite=False)
            trial = solve_triangular(r, target @ q, check_finite=False)
        solution[free] = trial
        gradient = (target - q @ (target @ q))[:row_count] @ matrix
        gradient[free] = 0
    return solution
