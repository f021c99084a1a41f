"""The ar1 working correlation, alpha^|t - s|, fitted by least squares to the residual products at all lags."""

from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import brentq

from marglik.analysis.gee.batches import ClusterBatch
from marglik.analysis.gee.correlation import (
    MIN_EIGENVALUE,
    CorrelationStructure,
    SemiseparableCorrelation,
    build_indefinite_correlation_error,
)
from marglik.errors import Finding
from marglik.execution.context import get_execution_context
from marglik.numerics.compiled import kernel

# Heuristics for bracketing the minimum, which moves little between scoring steps. They affect only the time.
_INITIAL_BRACKET_STEP, _BRACKET_GROWTH = 0.01, 8
_LOG_RATE_TOLERANCE = 1e-12  # well below the 1e-9 standard errors to which the equations are solved


class Autoregressive(CorrelationStructure):
    """alpha is stored as sign * exp(-exp(log_rate)), which keeps its relative accuracy in any unit of time."""

    parameter_count = 1

    def __init__(self, batches: list[ClusterBatch], time: np.ndarray) -> None:
        gaps = [np.diff(time[batch.rows]) for batch in batches]
        self.gaps, index = np.unique(np.concatenate([gap.ravel() for gap in gaps]), return_inverse=True)
        index_parts = np.split(index, np.cumsum([gap.size for gap in gaps])[:-1])
        self.gap_indices = {
            batch: indices.reshape(gap.shape) for batch, indices, gap in zip(batches, index_parts, gaps, strict=True)
        }
        self.may_be_negative = bool((self.gaps % 1 == 0).all() and (self.gaps % 2).any())
        # From alpha^gap = 1 at the longest gap to alpha^gap = 0 at the shortest, both to within MIN_EIGENVALUE.
        self.log_rate_grid = np.arange(
            np.log(MIN_EIGENVALUE / self.gaps[-1]), np.log(-np.log(MIN_EIGENVALUE) / self.gaps[0]) + 1
        )
        self.sign, self.log_rate = 1.0, np.inf

    def fit(self, residuals: dict[ClusterBatch, np.ndarray]) -> None:
        @cache
        def compute_error(sign: float, log_rate: float) -> np.ndarray:
            get_execution_context().check_cancellation()
            correlations = self._compute_lag_correlations(sign, log_rate)
            parts = [
                _compute_squared_error(r, batch.weights, self.gap_indices[batch], correlations, self.gaps)
                for batch, r in residuals.items()
            ]
            return np.sum(parts, axis=0)

        def find_local_minimum(sign: float, start: float) -> float:
            """Return the log rate at the first minimum in the descent direction; +-inf if it is beyond the grid."""
            step = np.copysign(_INITIAL_BRACKET_STEP, -compute_error(sign, start)[1])
            while compute_error(sign, start + step)[1] * step <= 0:
                start, step = start + step, np.clip(_BRACKET_GROWTH * step, -1, 1)
                if not self.log_rate_grid[0] < start < self.log_rate_grid[-1]:
                    return np.copysign(np.inf, step)
            return brentq(
                lambda log_rate: compute_error(sign, log_rate)[1], start, start + step, xtol=_LOG_RATE_TOLERANCE
            )

        if np.isfinite(self.log_rate):
            self.log_rate = find_local_minimum(self.sign, self.log_rate)
        if not np.isfinite(self.log_rate):
            # The sum of squares can have several minima, so the first search is over the whole range.
            signs = (1.0, -1.0) if self.may_be_negative else (1.0,)
            starts = {
                sign: min(self.log_rate_grid, key=lambda log_rate: compute_error(sign, log_rate)[0]) for sign in signs
            }
            minima = [(sign, find_local_minimum(sign, start)) for sign, start in starts.items()]
            self.sign, self.log_rate = min(minima, key=lambda minimum: compute_error(*minimum)[0])
        if 1 - abs(self._compute_lag_correlations(self.sign, self.log_rate)[0]) < MIN_EIGENVALUE:
            raise build_indefinite_correlation_error(f"{self.sign:g} between the closest times")

    def whiten(self, batch: ClusterBatch, values: np.ndarray) -> np.ndarray:
        correlations = self.build_semiseparable_form(batch).lag_correlations
        whitened = values.copy()
        whitened[..., 1:] -= correlations[:, 1:] * values[..., :-1]
        whitened *= 1 / np.sqrt(1 - correlations**2)
        return whitened

    def build_matrices(self, batch: ClusterBatch, clusters: np.ndarray) -> np.ndarray:
        time = np.cumsum(np.pad(self.gaps[self.gap_indices[batch][clusters]], ((0, 0), (1, 0))), axis=1)
        lags = np.abs(time[:, :, None] - time[:, None])
        return self.sign**lags * np.exp(-np.exp(self.log_rate) * np.where(lags > 0, lags, 1)) ** (lags > 0)

    def build_semiseparable_form(self, batch: ClusterBatch) -> SemiseparableCorrelation:
        correlations = np.zeros(batch.rows.shape)
        correlations[:, 1:] = self._compute_lag_correlations(self.sign, self.log_rate, self.gap_indices[batch])
        # The range of the AR(1) spectral density at the largest correlation bounds the eigenvalues.
        max_correlation = np.abs(correlations).max()
        return SemiseparableCorrelation(
            1.0,
            correlations,
            (1 - max_correlation) / (1 + max_correlation),
            (1 + max_correlation) / (1 - max_correlation),
        )

    def get_response_fields(self) -> dict[str, Any]:
        return {"correlation": float(self.sign * np.exp(-np.exp(self.log_rate)))}

    def get_findings(self) -> list[Finding]:
        if self.may_be_negative or np.isfinite(self.log_rate):
            return []
        detail = (
            "The ar1 correlation is 0, the minimum that these time gaps allow, so this is the independence fit. "
            "Number the visits 1, 2, 3 to allow a negative one."
        )
        return [Finding("correlation_on_boundary", detail)]

    def _compute_lag_correlations(
        self, sign: float, log_rate: float, gap_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return alpha^gap for each distinct gap, or for those at `gap_indices`."""
        gaps = self.gaps if gap_indices is None else self.gaps[gap_indices]
        correlations = np.exp(-np.exp(log_rate) * gaps)
        return correlations if sign > 0 else np.where(gaps.astype(np.int64) & 1, -correlations, correlations)


@kernel("f8[::1](f8[:, ::1], f8[::1], i8[:, ::1], f8[::1], f8[::1])")
def _compute_squared_error(
    r: np.ndarray, weights: np.ndarray, gap_indices: np.ndarray, correlations: np.ndarray, gaps: np.ndarray
) -> Any:
    """Return the sum over pairs of (r r' - alpha^lag)^2 - (r r')^2, and its derivative with respect to the rate.

    alpha^lag is a product over consecutive gaps, so running sums give all pairs in time linear in the rows.
    """
    value = derivative = 0.0
    for k in range(len(r)):
        # Sums over the earlier rows of r' alpha^lag and of alpha^(2 lag), and of each times the lag.
        cross_sum = square_sum = lag_cross_sum = lag_square_sum = 0.0
        for j in range(gap_indices.shape[1]):
            correlation, gap = correlations[gap_indices[k, j]], gaps[gap_indices[k, j]]
            cross_sum = correlation * (cross_sum + r[k, j])
            square_sum = correlation * correlation * (square_sum + 1)
            lag_cross_sum = correlation * lag_cross_sum + gap * cross_sum
            lag_square_sum = correlation * correlation * lag_square_sum + gap * square_sum
            value += weights[k] * (square_sum - 2 * r[k, j + 1] * cross_sum)
            derivative += weights[k] * 2 * (r[k, j + 1] * lag_cross_sum - lag_square_sum)
    return np.array([value, derivative])
