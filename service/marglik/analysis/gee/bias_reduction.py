"""The bias reduction of Bell and McCaffrey (2002): in each cluster, the symmetric A with A (V - X X') A = V.

V is the working covariance, e the residual and X the Jacobian of the mean, in coordinates where the
information is the identity. The cr2 estimator needs only the (p + 1) x p matrix [X e]' A V^-1 X.
"""

from functools import lru_cache

import numpy as np
from scipy.special import ellipj, ellipkm1

from marglik.analysis.cluster_leverage import LEVERAGE_TOLERANCE
from marglik.analysis.gee.correlation import SemiseparableCorrelation
from marglik.analysis.gee.resolvent import add_integrand, add_shifted_gram
from marglik.execution.context import get_execution_context

QUADRATURE_TOLERANCE = 1e-9  # relative to a standard error; the same as that of the estimating equations
# Heuristics: a kernel call takes enough lanes to vectorise, and few enough that its 2 MiB of products stay cached.
_MIN_LANES, _MAX_LANES, _MAX_GRAM_CELLS = 16, 256, 2**17


def compute_dense_adjustment(
    values: np.ndarray, sd: np.ndarray, matrices: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each contrast c, c' X' V^-1 A [X e] and that score's variance under V, in O(size^3) a cluster.

    `values` is [X e] / sd, as (p + 1, clusters, size). With V = L L', Z = L^-1 X and T^2 = I - Z Z',
    L' A L^-T is T^-1 times the orthogonal polar factor of T L'L. Where a leverage is 1, T^-1 is the
    pseudo-inverse.
    """
    cholesky = np.linalg.cholesky(matrices)
    whitened = np.linalg.inv(cholesky) @ np.ascontiguousarray(values.transpose(1, 2, 0))
    z = whitened[..., :-1]
    leverages, eigenvectors = np.linalg.eigh(z @ z.mT)
    is_regular = leverages < 1 - LEVERAGE_TOLERANCE
    shrinkage = np.sqrt(np.where(is_regular, 1 - leverages, 1))
    factor = sd[..., None] * cholesky
    left, _, right = np.linalg.svd((is_regular * shrinkage)[..., None] * eigenvectors.mT @ factor.mT @ factor)
    # The SVD puts the null directions last, as `eigh` does the leverages of 1, so one mask serves both.
    rotated = left * is_regular[:, None] @ right @ np.tensordot(z, contrasts, 1)
    return (rotated / shrinkage[..., None]).mT @ (eigenvectors.mT @ whitened), np.einsum(
        "knj,knj->kj", rotated, rotated
    )


def compute_semiseparable_adjustment(
    values: np.ndarray, sd: np.ndarray, structure: SemiseparableCorrelation, leverages: np.ndarray, clusters: np.ndarray
) -> np.ndarray:
    """Return [X e]' (A - I) V^-1 X for `clusters`, whose leverages are below 1, in O(size) a cluster.

    A = 2/pi times the integral over t > 0 of (V + t^2 V^-1 - X X')^-1. By Woodbury's identity the
    integrand needs only C = [X e]' (V - it)^-1 X, and is Re C (I - Re C_x)^-1 Im C_x / t.
    """
    # Scaled so that the eigenvalues of V (V - X X') and V^2 lie between 1 and ratio^2.
    lower_bound = structure.min_eigenvalue * np.sqrt(1 - leverages[clusters]) * sd[clusters].min(axis=1) ** 2
    variances = sd[clusters] ** 2 / lower_bound[:, None]
    log2_ratio = np.ceil(np.log2(structure.max_eigenvalue * variances.max(axis=1))).clip(1).astype(np.int64)
    # The correction is of the order of the leverage, and the rule's relative error is 4 exp(-2 pi^2 n / log(16 b)).
    log_accuracy = np.log(1 + 4 * leverages[clusters] / QUADRATURE_TOLERANCE)
    node_count = np.ceil(log_accuracy * (log2_ratio + 2) * np.log(4) / (2 * np.pi**2)).clip(1).astype(np.int64)
    corrections = np.zeros((len(clusters), len(values), len(values) - 1))
    rules = list(map(_build_inverse_sqrt_rule, log2_ratio.tolist(), node_count.tolist(), strict=False))
    cluster_of_node, (t, weights) = np.repeat(np.arange(len(clusters)), node_count), np.concatenate(rules, axis=1)
    lane_count = max(_MIN_LANES, min(_MAX_LANES, _MAX_GRAM_CELLS // corrections[0].size))
    for start in range(0, len(t), lane_count):
        get_execution_context().check_cancellation()
        lanes = slice(start, start + lane_count)
        lane_clusters = cluster_of_node[lanes]
        gram = np.zeros((2, *corrections.shape[1:], len(lane_clusters)))
        add_shifted_gram(
            values,
            structure.amplitude,
            structure.lag_correlations,
            clusters[lane_clusters],
            variances,
            lane_clusters,
            t[lanes],
            gram,
        )
        add_integrand(gram, weights[lanes] / t[lanes], lane_clusters, corrections)
    return corrections


@lru_cache(1024)
def _build_inverse_sqrt_rule(log2_ratio: int, node_count: int) -> np.ndarray:
    """Return nodes and weights for b^-1/2 = 2/pi times the integral of 1 / (b + t^2), for 1 <= b <= 4^log2_ratio.

    It is the midpoint rule under t = sn(u) / cn(u), whose error decreases as exp(-2 pi^2 node_count / log(16 b))
    (Hale, Higham and Trefethen 2008).
    """
    ratio = 2.0**log2_ratio
    step = ellipkm1(ratio**-2) / node_count
    from_start, from_end = np.arange(node_count) + 0.5, np.arange(node_count)[::-1] + 0.5
    # The rule is symmetric under t -> ratio / t, and only its lower half can be computed accurately.
    sn, cn, dn, _ = ellipj(step * np.minimum(from_start, from_end), 1 - ratio**-2)
    t = np.where(from_start < from_end, sn / cn, ratio * cn / sn)
    return np.array([t, 2 / np.pi * step * t * dn / (sn * cn)])
