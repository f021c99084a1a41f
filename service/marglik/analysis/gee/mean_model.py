"""The marginal model of GEE: each row's mean, and its variance up to a scale."""

import numpy as np

from marglik.analysis.collinearity import compute_orthonormal_basis, require_full_rank, require_moderate_scales
from marglik.analysis.gee.batches import ClusterBatch
from marglik.analysis.products import transform_in_place
from marglik.analysis.separation import require_no_separation
from marglik.design.design import Design
from marglik.errors import MarglikError
from marglik.model.families import create_family
from marglik.model.families.base import TRIALS, Y
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import Expr, symbol

_ETA = symbol("gee", "eta")
# log(1e-30). Raising a row's relative sd to this floor changes no sum, and keeps its fourth power from underflowing.
_MIN_RELATIVE_LOG_SD = -69.0
_MIN_LOG_SD = -1e6  # replaces -inf, whose differences would be NaN
# A step may change a row's eta by the first constant plus the second times the row's distance from the link's
# nonlinear region. Both are heuristics: larger values can overshoot, and smaller ones cost iterations.
_MAX_ETA_CHANGE, _MAX_RELATIVE_ETA_CHANGE = 2, 0.5


class MeanModel:
    """The rows of `batches`. Coefficients are expressed in `basis`, in which the design matrix is orthonormal."""

    def __init__(self, design: Design, batches: list[ClusterBatch]) -> None:
        if sum(len(batch.subjects) for batch in batches) < 2 or not design.fixed_names:
            detail = "GEE needs a coefficient and at least two clusters. Check the formula and its grouping."
            raise MarglikError("not_identified", detail, "/model/formula")
        self.design, self.batches, self.family = design, batches, create_family(design.spec)
        variance_function = self.family.variance_function
        assert variance_function is not None
        self._terms = variance_function.build_pearson_terms(self.family.link, _ETA, Y, TRIALS)
        self.cluster_count = float(sum(batch.weights.sum() for batch in batches))
        self.row_count = float(sum(batch.weights.sum() * batch.rows.shape[1] for batch in batches))

        rows = np.concatenate([batch.rows.ravel() for batch in batches])
        x, y = design.x.take(rows, axis=1), design.y[rows]
        require_moderate_scales(x, design.fixed_names)
        require_full_rank(x, design.fixed_names)
        # Under the log link, the residual of any response <= 0 shrinks as eta decreases, whatever the family.
        signs = -1.0 * (y <= 0) if self.family.link.name == "log" else self.family.get_separation_signs(design)[rows]
        require_no_separation(x, signs, design.fixed_names)
        self.response_mean_square = float(variance_function.estimate_mean_square(y))
        self.basis = compute_orthonormal_basis(x)
        transform_in_place(self.basis, x)
        ends = np.cumsum([batch.rows.size for batch in batches])[:-1]
        self._x = dict(zip(batches, np.split(x, ends, axis=1), strict=True))
        self._y = dict(zip(batches, np.split(y, ends), strict=True))
        self._max_row_norm = np.einsum("pn,pn->n", x, x).max() ** 0.5

    def compute_initial_coefficients(self) -> np.ndarray:
        """Return the least-squares fit to the link of the family's initial means."""
        mean = self.family.compute_initial_mean(self.design)
        eta = evaluate_expressions([self.family.link.forward(Y)], {Y: mean})[0]
        eta -= 0 if self.design.offset is None else self.design.offset
        return np.sum([x @ eta[batch.rows.ravel()] for batch, x in self._x.items()], axis=0)

    def compute_slopes_and_residuals(self, batch: ClusterBatch, coefficients: np.ndarray) -> np.ndarray:
        """Return (d mean / d eta) / sd and the Pearson residuals, with shape (2, clusters, size)."""
        return self._evaluate(batch, coefficients, self._terms.slope, self._terms.residual)

    def build_standardised_columns(self, batch: ClusterBatch, slope: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """Return [X e] / sd, with shape (p + 1, clusters, size). X is the mean's Jacobian and e is the residual."""
        values = np.empty((len(self.basis) + 1, *batch.rows.shape))
        np.multiply(self._x[batch].reshape(-1, *batch.rows.shape), slope, out=values[:-1])
        values[-1] = residual
        return values

    def compute_relative_sd(self, batch: ClusterBatch, coefficients: np.ndarray) -> np.ndarray:
        """Return each row's sd, divided by the largest sd in its cluster."""
        log_sd = self._evaluate(batch, coefficients, self._terms.log_sd)[0].clip(_MIN_LOG_SD)
        return np.exp((log_sd - log_sd.max(axis=1, keepdims=True)).clip(_MIN_RELATIVE_LOG_SD))

    def limit_step_length(self, coefficients: np.ndarray, step: np.ndarray, length: float) -> float:
        """Return `length`, reduced to the multiple of `step` over which the link's linearisation is trusted."""
        max_change = length * self._max_row_norm * np.linalg.norm(step)  # by the Cauchy-Schwarz inequality
        if self.family.link.name == "identity" or max_change < _MAX_ETA_CHANGE:
            return length
        etas = {batch: self._compute_eta(batch, coefficients) for batch in self.batches}
        # Under the log link, the rows with the largest means dominate the equations.
        centre = max(eta.max() for eta in etas.values()) if self.family.link.name == "log" else 0
        ratios = (
            np.abs(step @ self._x[batch]) / (_MAX_ETA_CHANGE + _MAX_RELATIVE_ETA_CHANGE * np.abs(eta - centre))
            for batch, eta in etas.items()
        )
        return min(length, 1 / max(ratio.max() for ratio in ratios))

    def estimate_family_parameters(self, scale: float) -> dict[str, float]:
        """Return the moment estimates of the family's parameters, which predictions need."""
        mean_trial_count = 1.0
        if (trials := self.design.trials) is not None:
            totals = (batch.weights @ trials[batch.rows].sum(axis=1) for batch in self.batches)
            mean_trial_count = float(sum(totals)) / self.row_count
        return self.family.estimate_parameters_from_scale(scale, mean_trial_count)

    def _compute_eta(self, batch: ClusterBatch, coefficients: np.ndarray) -> np.ndarray:
        eta = coefficients @ self._x[batch]
        return eta if self.design.offset is None else eta + self.design.offset[batch.rows.ravel()]

    def _evaluate(self, batch: ClusterBatch, coefficients: np.ndarray, *expressions: Expr) -> np.ndarray:
        inputs: dict[Expr, np.ndarray | float] = {
            _ETA: self._compute_eta(batch, coefficients),
            Y: self._y[batch],
            TRIALS: 1.0 if self.design.trials is None else self.design.trials[batch.rows.ravel()],
        }
        return evaluate_expressions(expressions, inputs).reshape(-1, *batch.rows.shape)
