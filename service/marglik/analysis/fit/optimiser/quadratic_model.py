"""The model m(p) = g'p - p'Ip / 2 of the objective's increase, for the gradient g and the information I."""

import math
from dataclasses import dataclass

import numpy as np

_EIGENVALUE_RESOLUTION = 1e-13  # relative to the largest eigenvalue: about 500 rounding errors
_SADDLE_FACTOR = 1e5  # times that resolution. A less negative eigenvalue may be an error of the Hessian (a heuristic)
_RADIUS_SLACK = 1.05  # the radius is itself approximate, so a step may exceed it by this factor
_MAX_SHIFT_ITERATIONS = 50  # a safeguard: the iteration converges monotonically and quadratically
_MAX_SQUARED_PREDICTION_ERROR = 0.01  # a relative error of a tenth
_POWELL_THRESHOLD, _POWELL_COMPLEMENT = 0.2, 0.8
_MIN_MODEL_CURVATURE = 1e-12  # of p'Ip, by which the update divides


@dataclass(frozen=True)
class TrialStep:
    vector: np.ndarray
    gain: float  # 2 m(vector): twice the predicted increase
    is_interior: bool  # it maximises the model without reaching the radius

    @property
    def length(self) -> float:
        return float(np.linalg.norm(self.vector))


def solve_trust_region_subproblem(gradient: np.ndarray, information: np.ndarray, radius: float) -> TrialStep:
    """Maximise m(p) subject to |p| <= `radius`.

    The solution is p = (I + shift)^-1 g, for the least shift >= 0 that makes the matrix positive definite and the
    step short enough. Newton's method on 1 / |p| - 1 / radius finds the shift (Moré and Sorensen 1983; Nocedal and
    Wright 2006, section 4.3).
    """
    if not len(gradient):
        return TrialStep(gradient, 0.0, is_interior=True)
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    slopes = eigenvectors.T @ gradient
    resolution = _EIGENVALUE_RESOLUTION * np.abs(eigenvalues).max() + 1e-100  # positive for a zero matrix too
    shift = resolution - min(eigenvalues[0], 0.0) if eigenvalues[0] < resolution else 0.0
    step = slopes / (eigenvalues + shift)
    is_interior = bool(np.linalg.norm(step) <= radius)
    if is_interior and eigenvalues[0] < -_SADDLE_FACTOR * resolution:
        # The "hard case": at a saddle the gradient gives no direction, so follow the eigenvector to the radius.
        step[0] += math.copysign(math.sqrt(max(radius**2 - step @ step, 0)), slopes[0])
        is_interior = False
    for _ in range(_MAX_SHIFT_ITERATIONS):
        if (length := np.linalg.norm(step)) < _RADIUS_SLACK * radius or shift == math.inf:
            break
        shift += (length / radius - 1) * length**2 / (step**2 / (eigenvalues + shift)).sum()
        step = slopes / (eigenvalues + shift)
    return TrialStep(eigenvectors @ step, float(2 * slopes @ step - eigenvalues @ step**2), is_interior)


def satisfies_secant_equation(information: np.ndarray, step: np.ndarray, gradient_decrease: np.ndarray) -> bool:
    """Return True if I p = `gradient_decrease` holds to within a tenth, in the norm of I^-1."""
    residual = gradient_decrease - information @ step
    squared_error = residual @ np.linalg.lstsq(information, residual)[0]
    return bool(squared_error < _MAX_SQUARED_PREDICTION_ERROR * (step @ gradient_decrease))


def update_bfgs(information: np.ndarray, step: np.ndarray, gradient_decrease: np.ndarray) -> np.ndarray:
    """Return I - Ipp'I / p'Ip + yy' / p'y, for the step p and the gradient's decrease y.

    Powell's damping moves y towards Ip until p'y >= 0.2 p'Ip, which keeps the result positive definite (Nocedal and
    Wright 2006, procedure 18.2).
    """
    predicted, decrease = information @ step, gradient_decrease
    model_curvature, curvature = step @ predicted, step @ decrease
    if not model_curvature > _MIN_MODEL_CURVATURE:
        return information
    if curvature < _POWELL_THRESHOLD * model_curvature:
        share = _POWELL_COMPLEMENT * model_curvature / (model_curvature - curvature)
        decrease = predicted + share * (decrease - predicted)
    removed = np.outer(predicted, predicted) / model_curvature
    return information - removed + np.outer(decrease, decrease) / (step @ decrease)


def fix_axes(gradient: np.ndarray, information: np.ndarray, is_fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a gradient and an information matrix under which the axes marked in `is_fixed` do not move."""
    if not is_fixed.any():
        return gradient, information
    identity = np.eye(len(is_fixed))
    return np.where(is_fixed, 0.0, gradient), np.where(is_fixed | is_fixed[:, None], identity, information)
