"""Working correlations R, each fitted by least squares to the products of residuals within clusters.

These are the moment estimators of Prentice (1988).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from marglik.analysis.gee.batches import ClusterBatch
from marglik.errors import Finding, MarglikError

# A smaller eigenvalue of R is treated as 0: the estimating equations are solved only to this relative tolerance.
MIN_EIGENVALUE = 1e-9


@dataclass(frozen=True)
class SemiseparableCorrelation:
    """R[j, k] = amplitude * lag_correlations[j + 1] * ... * lag_correlations[k] for j < k, in each cluster."""

    amplitude: float
    lag_correlations: np.ndarray  # (clusters, size)
    min_eigenvalue: float  # bounds on the eigenvalues
    max_eigenvalue: float


class CorrelationStructure(ABC):
    parameter_count = 0
    is_damped = False  # the last estimate was not positive definite, so R took a partial step towards it

    @abstractmethod
    def fit(self, residuals: dict[ClusterBatch, np.ndarray]) -> None:
        """Estimate R from each batch's Pearson residuals, divided by sqrt(scale)."""

    @abstractmethod
    def whiten(self, batch: ClusterBatch, values: np.ndarray) -> np.ndarray:
        """Return L^-1 values along the last axis of (columns, clusters, size), for some L L' = R."""

    @abstractmethod
    def build_matrices(self, batch: ClusterBatch, clusters: np.ndarray) -> np.ndarray:
        """Return R for the given `clusters` of `batch`, with shape (clusters, size, size)."""

    def build_semiseparable_form(self, batch: ClusterBatch) -> SemiseparableCorrelation | None:
        """Return R in a form whose linear systems take O(size) time, or None if it has no such form."""
        return None

    def get_response_fields(self) -> dict[str, Any]:
        return {}

    def get_findings(self) -> list[Finding]:
        return []


class Exchangeable(CorrelationStructure):
    parameter_count = 1
    alpha = 0.0

    def fit(self, residuals: dict[ClusterBatch, np.ndarray]) -> None:
        products = pair_count = 0.0
        for batch, r in residuals.items():
            size = r.shape[1]
            products += batch.weights @ (np.einsum("kn->k", r) ** 2 - np.einsum("kn,kn->k", r, r))
            pair_count += batch.weights.sum() * size * (size - 1)
        estimate, max_size = float(products / pair_count), max(r.shape[1] for r in residuals.values())
        feasible = min(max(estimate, -1 / (max_size - 1)), 1)
        previous, self.alpha = self.alpha, feasible
        # An early estimate can lie outside the positive definite range although the solution is inside it.
        self.is_damped = min(self._compute_eigenvalues(max_size)) < MIN_EIGENVALUE
        if self.is_damped:
            self.alpha = (previous + feasible) / 2
        if min(self._compute_eigenvalues(max_size)) < MIN_EIGENVALUE:
            raise build_indefinite_correlation_error(f"{estimate:.6g}, in a cluster of {max_size} rows,")

    def whiten(self, batch: ClusterBatch, values: np.ndarray) -> np.ndarray:
        size = values.shape[-1]
        contrast_sd, mean_sd = np.sqrt(self._compute_eigenvalues(size))
        whitened = values - (values @ np.full(size, (1 - contrast_sd / mean_sd) / size))[..., None]
        whitened *= 1 / contrast_sd
        return whitened

    def build_matrices(self, batch: ClusterBatch, clusters: np.ndarray) -> np.ndarray:
        size = batch.rows.shape[1]
        return np.broadcast_to(self.alpha + (1 - self.alpha) * np.eye(size), (len(clusters), size, size))

    def build_semiseparable_form(self, batch: ClusterBatch) -> SemiseparableCorrelation:
        return SemiseparableCorrelation(
            self.alpha, np.ones(batch.rows.shape), *sorted(self._compute_eigenvalues(batch.rows.shape[1]))
        )

    def get_response_fields(self) -> dict[str, Any]:
        return {"correlation": self.alpha}

    def _compute_eigenvalues(self, size: int) -> tuple[float, float]:
        return 1 - self.alpha, 1 + (size - 1) * self.alpha


class Independence(Exchangeable):
    parameter_count = 0

    def fit(self, residuals: dict[ClusterBatch, np.ndarray]) -> None:
        """There is nothing to estimate."""

    def whiten(self, batch: ClusterBatch, values: np.ndarray) -> np.ndarray:
        return values

    def get_response_fields(self) -> dict[str, Any]:
        return {}


def build_indefinite_correlation_error(estimate: str) -> MarglikError:
    return MarglikError(
        "not_converged",
        f"The working correlation's estimate {estimate} is not positive definite. Choose a simpler "
        "working_correlation: independence is always positive definite, and has valid standard errors.",
        "/working_correlation",
    )
