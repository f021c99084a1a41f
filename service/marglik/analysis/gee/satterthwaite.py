"""The degrees of freedom of cr2's intervals, by Satterthwaite's approximation (Bell and McCaffrey 2002)."""

import numpy as np

from marglik.analysis.cluster_leverage import LEVERAGE_TOLERANCE
from marglik.analysis.estimates import format_names
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context

# |t|^4 grows as 1 / (1 - leverage)^2, so subtracting it from a sum loses up to 6 digits at this leverage.
HIGH_LEVERAGE = 0.999
_CUBE_COPIES = 4  # an allowance for the arrays of p^3 cells that exist at once


def require_cr2_size(coefficient_count: int) -> None:
    if coefficient_count**3 > get_execution_context().settings.max_design_cells // _CUBE_COPIES:
        detail = f"{coefficient_count} coefficients are too many for cr2; choose the variance_estimator mancl_derouen."
        raise MarglikError("too_large", detail, "/variance_estimator")


class Satterthwaite:
    """For each coefficient, tr(P)^2 / tr(P^2), where P is the covariance of the clusters' adjusted scores.

    P's diagonal holds each score's own variance, and P[i, k] = -t_i . t_k, with t = X' A V^-1 X contrast.
    """

    def __init__(self, p: int) -> None:
        self.trace, self.squares, self.outer_products = np.zeros(p), np.zeros(p), np.zeros((p, p, p))
        # Above HIGH_LEVERAGE, the vectors t are stored, and their pairs are summed explicitly.
        self.high_leverage_vectors, self.high_leverage_weights = np.empty((p, 0, p)), np.empty(0)

    def add_clusters(
        self, weights: np.ndarray, leverages: np.ndarray, adjusted: np.ndarray, variances: np.ndarray
    ) -> None:
        is_high = leverages > HIGH_LEVERAGE
        own_variances, t = variances.T, adjusted.swapaxes(0, 1)  # (coefficient, cluster, p)
        regular_weights = np.where(is_high, 0, weights)
        self.trace += own_variances @ weights
        self.squares += own_variances**2 @ weights - np.einsum("jka,jka->jk", t, t) ** 2 @ regular_weights
        weighted = t if (regular_weights == 1).all() else t * np.sqrt(regular_weights)[:, None]
        self.outer_products += weighted.mT @ weighted
        self.high_leverage_vectors = np.concatenate([self.high_leverage_vectors, t[:, is_high]], axis=1)
        self.high_leverage_weights = np.append(self.high_leverage_weights, weights[is_high])

    def compute_degrees_of_freedom(self, names: tuple[str, ...], omitted: list[str]) -> np.ndarray:
        """Return each coefficient's degrees of freedom; NaN for the `omitted` ones, which have no standard error."""
        is_reported = np.array([name not in omitted for name in names])
        vectors, weights = self.high_leverage_vectors, self.high_leverage_weights
        squares = (
            self.squares
            + np.einsum("jab,jab->j", self.outer_products, self.outer_products)
            + 2 * np.einsum("jka,jka,k->j", vectors @ self.outer_products, vectors, weights)
            + np.einsum("jik,ik->j", (vectors @ vectors.mT) ** 2, np.outer(weights, weights) - np.diag(weights))
        )
        if (is_undefined := is_reported & ((self.trace < LEVERAGE_TOLERANCE) | (squares <= 0))).any():
            raise MarglikError(
                "not_identified",
                f"The clusters are too few, or their weights too small, to give a standard error for "
                f"{format_names([names[j] for j in np.flatnonzero(is_undefined)])}. "
                "Remove the terms that are specific to one cluster.",
                "/model/formula",
            )
        return self.trace**2 / np.where(is_reported, squares, np.nan)
