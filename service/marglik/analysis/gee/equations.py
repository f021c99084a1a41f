"""The estimating equations, sum over clusters of w X' V^-1 (y - mean) = 0, and their solution."""

from dataclasses import dataclass

import numpy as np

from marglik.analysis.gee.batches import ClusterBatch
from marglik.analysis.gee.correlation import CorrelationStructure, Independence
from marglik.analysis.gee.mean_model import MeanModel
from marglik.analysis.products import compute_gram_matrix
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context

MAX_ITERATIONS = 300  # a heuristic; convergence is linear, since the correlation is held fixed within a step
# The length of the last scoring step, in standard errors: for the initial independence fit, and for the final fit.
_INITIAL_TOLERANCE, _TOLERANCE = 0.1, 1e-9
_SQUARED_ROUNDING = 1e-28  # (45 machine epsilons)^2: a sum of squares below this share of its terms' size is 0
_MIN_RECIPROCAL_CONDITION = 1e-13  # of the information; below it, a step has fewer than three correct digits
_STEP_LENGTH_RANGE = (0.1, 2)  # heuristic bounds on Aitken's factor


@dataclass(frozen=True)
class EstimatingEquationSolution:
    coefficients: np.ndarray  # in the mean model's basis, as is the information
    information: np.ndarray  # the sum of w X' V^-1 X, without the scale
    scale: float


def solve_estimating_equations(model: MeanModel, correlation: CorrelationStructure) -> EstimatingEquationSolution:
    """Solve by Fisher scoring, re-estimating the scale and the correlation at each step (Liang and Zeger 1986)."""
    # Residuals from a poor start could give a correlation that is not positive definite.
    initial = _run_fisher_scoring(model, Independence(), model.compute_initial_coefficients(), _INITIAL_TOLERANCE)
    return _run_fisher_scoring(model, correlation, initial.coefficients, _TOLERANCE)


def _run_fisher_scoring(
    model: MeanModel, correlation: CorrelationStructure, start: np.ndarray, tolerance: float
) -> EstimatingEquationSolution:
    """Iterate until the next step is shorter than `tolerance` standard errors."""
    coefficients, previous_step, step_length = start, None, 1.0
    for _ in range(MAX_ITERATIONS):
        information, score, scale = _linearise_equations(model, correlation, coefficients)
        if not (np.isfinite(information).all() and np.isfinite(score).all() and _is_nonsingular(information)):
            break
        get_execution_context().check_cancellation()
        step = np.linalg.solve(information, score)
        # Many rows, or a large mean, can put the tolerance below the rounding error.
        rounding = _SQUARED_ROUNDING * (
            coefficients @ information @ coefficients + len(step) * model.response_mean_square
        )
        has_converged = step @ score <= tolerance**2 * scale * min(1, model.cluster_count) + rounding
        if has_converged and not correlation.is_damped:
            return EstimatingEquationSolution(coefficients, information, scale)
        if correlation.is_damped:
            previous_step, step_length = None, 1.0
        if (
            previous_step is not None
            and (squared_norm := (difference := previous_step - step) @ information @ difference) > 0
        ):
            # Aitken's relaxation (Irons and Tuck 1969): with few clusters, full steps converge slowly or oscillate.
            step_length = np.clip(
                step_length * (previous_step @ information @ difference) / squared_norm, *_STEP_LENGTH_RANGE
            )
        step_length = model.limit_step_length(coefficients, step, step_length)
        coefficients, previous_step = coefficients + step_length * step, step
    raise MarglikError(
        "not_converged",
        "The estimating equations did not converge. Choose a simpler working_correlation, such as "
        "independence, or remove terms that only a few rows determine.",
        "/working_correlation",
    )


def _linearise_equations(
    model: MeanModel, correlation: CorrelationStructure, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit the correlation at `coefficients`, and return the information, the score and the scale."""
    slopes: dict[ClusterBatch, np.ndarray] = {}
    residuals: dict[ClusterBatch, np.ndarray] = {}
    for batch in model.batches:
        get_execution_context().check_cancellation()
        slopes[batch], residuals[batch] = model.compute_slopes_and_residuals(batch, coefficients)
    scale = sum(batch.weights @ np.einsum("kn,kn->k", r, r) for batch, r in residuals.items()) / model.row_count
    products = np.zeros((len(coefficients) + 1, len(coefficients) + 1))
    if not np.isfinite(scale):
        return products[:-1, :-1], products[-1, :-1], scale
    if scale <= _SQUARED_ROUNDING * model.response_mean_square:
        raise MarglikError(
            "not_identified",
            "The model fits every response exactly, which leaves no residuals for a correlation or a "
            "standard error. Remove terms or add rows.",
            "/model/formula",
        )
    if correlation.parameter_count:
        correlation.fit({batch: r / np.sqrt(scale) for batch, r in residuals.items()})
    for batch in model.batches:
        get_execution_context().check_cancellation()
        whitened = correlation.whiten(batch, model.build_standardised_columns(batch, slopes[batch], residuals[batch]))
        if (batch.weights != 1).any():
            whitened = whitened * np.sqrt(batch.weights)[:, None]
        products += compute_gram_matrix(whitened.reshape(len(whitened), -1))
    return products[:-1, :-1], products[-1, :-1], float(scale)


def _is_nonsingular(information: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvalsh(information)
    return bool(eigenvalues[0] > _MIN_RECIPROCAL_CONDITION * eigenvalues[-1])
