"""Marginal coefficients by weighted least squares (Hedeker, du Toit, Demirtas and Gibbons 2018):

    beta_marginal = (X'WX)^-1 X'W (link(E[Y]) - offset)

For a marginalized model this would return the parameters, so the conditional predictor is projected instead.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_triangular

from marglik.analysis.collinearity import compute_triangular_factor
from marglik.analysis.predictions.context import PredictionContext
from marglik.analysis.predictions.delta_method import DeltaMethod
from marglik.analysis.predictions.linear import LinearMeans
from marglik.analysis.products import compute_gram_matrix, iterate_row_chunks, transform_in_place
from marglik.errors import MarglikError
from marglik.moments.linear.ordinal import OrdinalRows
from marglik.moments.linear.rows import LinearRows
from marglik.moments.row_moments import require_finite
from marglik.quadrature.expectations.adaptive import ExpressionInputs

# Heuristic: a column is dependent if its component orthogonal to earlier columns is below this fraction of its norm.
_RANK_TOLERANCE = 1e-9


class MarginalProjection:
    """Each row has one target, or for an ordinal response one for each threshold k: -link(P(Y <= k))."""

    def __init__(self, context: PredictionContext) -> None:
        self.context, self.means, design = context, LinearMeans(context), context.design
        self.has_thresholds, self.weights = bool(design.n_categories), context.weights / context.weights.max()
        # Thresholds act as intercepts, which are eliminated by centring the columns.
        self.column_means = design.x @ self.weights / self.weights.sum() * self.has_thresholds
        self._sqrt_weights = np.sqrt(self.weights)
        self._basis = design.x - self.column_means[:, None]
        self._basis *= self._sqrt_weights
        factor = compute_triangular_factor(self._basis)
        norms = np.sqrt(np.einsum("ij,ij,j->i", design.x, design.x, self.weights))
        if (is_dependent := np.abs(np.diag(factor)) <= _RANK_TOLERANCE * norms).any():
            detail = (
                f"In these rows {design.fixed_names[is_dependent.argmax()]} is 0 or a combination of earlier terms, so "
                "its marginal coefficient is not defined. Send rows in which it varies, such as the study's own."
            )
            raise MarglikError("not_identified", detail, "/data")
        # Rounding in the factor leaves the basis only nearly orthonormal, so its Gram matrix is solved for too.
        inverse = solve_triangular(factor, np.eye(len(factor)))
        transform_in_place(inverse.T, self._basis)
        self._solver = np.linalg.solve(compute_gram_matrix(self._basis), inverse.T).T

    def compute_coefficients(self) -> tuple[np.ndarray, float]:
        """Return the coefficients, and the largest absolute residual among rows with a positive weight."""
        design, values = self.context.design, self.context.values
        targets = self.means.map_blocks(
            lambda block: self._compute_targets(block, block.build_inputs(values)) - block.offset
        )
        require_finite("link of the marginal mean", targets, design.rows)
        coefficients = self._solve_least_squares(lambda chunk: targets[None, :, chunk])[0]
        beta, thresholds = np.split(coefficients, [len(design.x)])
        residuals = targets - beta @ design.x + (thresholds[:, None] if self.has_thresholds else 0)
        return coefficients, float(np.abs(residuals[:, self.weights > 0]).max())

    def compute_gradients(self, delta: DeltaMethod) -> np.ndarray:
        """Return (the covariance's parameters, coefficients). The projection is linear, so it maps derivatives too."""
        means = self.means
        derivatives = means.map_blocks(
            lambda block: means.differentiate_block(functools.partial(self._compute_targets, block), block, delta)
        )
        return self._solve_least_squares(lambda chunk: np.array(list(means.iterate_gradients(derivatives, chunk))))

    def _compute_targets(self, block: LinearRows, inputs: ExpressionInputs) -> np.ndarray:
        if isinstance(block, OrdinalRows):
            return -block.compute_cumulative_locations(inputs)[0]
        if (predictor := self.context.model.predictor).has_marginal_coefficients:
            return predictor.compute_fixed_part(inputs)[None]
        return block.compute_transformed_means(inputs)[None]

    def _solve_least_squares(self, get_targets: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Return (problems, coefficients), where get_targets(chunk) is (problems, targets of a row, rows)."""
        products, totals = 0.0, 0.0
        for chunk in iterate_row_chunks(self._basis):
            targets = get_targets(chunk)
            products += targets.mean(axis=1) * self._sqrt_weights[chunk] @ self._basis[:, chunk].T
            totals += targets @ self.weights[chunk]
        beta = products @ self._solver.T
        if not self.has_thresholds:
            return beta
        return np.hstack([beta, (beta @ self.column_means)[:, None] - totals / self.weights.sum()])
