"""Find coefficients that a single cluster determines.

With X_g the rows of cluster g, its leverages are the eigenvalues of H_g = X_g (X'X)^-1 X_g'. Along an eigenvector with
leverage 1 the cluster's residual and score are 0, so a sandwich estimator omits that direction's variance (Bell and
McCaffrey 2002).
"""

from collections.abc import Sequence

import numpy as np

from marglik.analysis.collinearity import compute_orthonormal_basis
from marglik.analysis.estimates import format_names
from marglik.analysis.products import transform_in_place
from marglik.errors import Finding
from marglik.execution.context import get_execution_context

# A leverage within this of 1 counts as 1. Heuristic: it is above the rounding error of the orthonormal basis.
LEVERAGE_TOLERANCE = 1e-9


def find_determined_coefficients(x: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the coefficients that need a particular cluster, and those clusters.

    `x` is (coefficients, rows), has full rank, and is overwritten. `clusters` is each row's cluster, with a cluster's
    rows contiguous. The leverage is 1 along a combination of the columns that is 0 in every other cluster.
    """
    basis = compute_orthonormal_basis(x)
    transform_in_place(basis, x)
    contrasts = basis / np.hypot.reduce(basis, initial=0)
    starts = np.flatnonzero(np.diff(clusters, prepend=-1))
    ends = np.r_[starts[1:], len(clusters)]
    traces = np.add.reduceat(np.einsum("pn,pn->n", x, x), starts)
    is_determined, determining = np.zeros(len(x), bool), []
    for index in np.flatnonzero(traces >= 1 - LEVERAGE_TOLERANCE):
        get_execution_context().check_cancellation()
        rows = x[:, starts[index] : ends[index]]
        is_wide = rows.shape[1] > len(rows)
        leverages, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        if (vectors := vectors[:, leverages >= 1 - LEVERAGE_TOLERANCE]).size:
            directions = vectors if is_wide else rows @ vectors
            is_determined |= ((directions.T @ contrasts) ** 2).sum(axis=0) > LEVERAGE_TOLERANCE
            determining.append(clusters[starts[index]])
    return is_determined, np.array(determining, np.int64)


def build_leverage_finding(names: Sequence[str], cluster_labels: Sequence[str]) -> Finding:
    cause = "one cluster alone determines each" if cluster_labels else "every cluster's score is 0 in some direction"
    detail = (
        f"There is no robust standard error for {format_names(names)}: {cause}, so the scores do not measure its "
        "error. Add clusters, or remove the terms that single one out."
    )
    return Finding("cluster_settles_coefficient", detail, tuple(cluster_labels))
