"""The linear mixed model with nested groupings: its values and scores.

With r = y - eta, the posterior of u has precision P = I + L'Z'ZL / sd^2 and mean P^-1 L'Z'r / sd^2, and

    -2 log p(y) = n log(2 pi sd^2) + log det P + u'u + |r - Z L u|^2 / sd^2.

Gaussian elimination from the innermost level outward causes no fill-in, and back substitution gives the posterior
moments (as in Pinheiro and Bates 2000, chapter 2). An array's last axis runs over one level's groups. Its other axes
run over the effects of that level and of those that enclose it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from marglik.likelihood.block_problem import BlockProblem, BlockSolution
from marglik.likelihood.linear.terms import build_cholesky_factor, get_residual_sd, transform_response
from marglik.likelihood.linear.woodbury import MAX_CANCELLATION
from marglik.model.block import Block
from marglik.numerics.constants import EPSILON, HALF_LOG_2PI
from marglik.quadrature.adaptive import Integrals

_MAX_EFFECTS = 8  # over all levels. It limits memory: each innermost group holds several matrices of this order
# Even well-conditioned pivots add about 1 each to a subject's cancellation, so the limit grows with its group count.
# This allowance per innermost group is a heuristic; the error estimate includes the actual cancellation.
_CANCELLATION_PER_GROUP = 100


@dataclass(frozen=True)
class _NestedPosterior:
    """The posterior of u. `mean` and `covariance` are by innermost group, and the others by subject."""

    mean: np.ndarray
    covariance: np.ndarray
    penalty: np.ndarray  # log det P + u'u at the mean
    cancellation: np.ndarray  # see MAX_CANCELLATION


@np.errstate(all="ignore")  # the caller refuses a result that is not finite
def solve_nested_levels(problem: BlockProblem) -> BlockSolution | None:
    """Return None if there are too many effects, or if a subject's solution would lose too many digits."""
    block, model, design = problem.block, problem.block.model, problem.block.design
    if model.coordinate_count > _MAX_EFFECTS:
        return None
    sd, eta = get_residual_sd(problem), problem.inputs[model.predictor.column]
    factors = [build_cholesky_factor(distribution, problem.inputs) for distribution in model.distributions]
    factor, starts = block_diag(*(matrix for matrix, _ in factors)), design.groupings[-1].starts
    z = [column for grouping in design.groupings for column in grouping.z]
    y, log_jacobians = transform_response(block)

    def dot_by_group(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.add.reduceat(a * b, starts[:-1]) / sd**2

    def sum_by_subject(by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row, design.starts[:-1])

    residuals, w = y - eta, np.empty((len(z), len(z), len(starts) - 1))  # w is Z'Z / sd^2
    for i, j in zip(*np.tril_indices(len(z)), strict=True):
        w[i, j] = w[j, i] = dot_by_group(z[i], z[j])
    wl = factor.T @ w
    precision, magnitudes = np.tensordot(factor.T, wl, 1), factor.T**2 @ np.diagonal(w).T
    right_side = factor.T @ [dot_by_group(column, residuals) for column in z]
    posterior = _solve_posterior(block, precision, magnitudes, right_side)
    first_groups = np.searchsorted(starts, design.starts)
    if not (posterior.cancellation < MAX_CANCELLATION + _CANCELLATION_PER_GROUP * np.diff(first_groups)).all():
        return None

    # The residuals are formed explicitly, because the equivalent difference of sums of squares can lose every digit.
    term_magnitudes = np.abs(eta)
    for column, effects in zip(z, factor @ posterior.mean, strict=True):
        term = column * effects.repeat(np.diff(starts))
        residuals, term_magnitudes = residuals - term, term_magnitudes + np.abs(term)
    row_counts, square_sums = np.diff(design.starts), sum_by_subject(residuals * residuals) / sd**2
    log_normaliser = np.log(sd) + HALF_LOG_2PI
    values = log_jacobians - 0.5 * (posterior.penalty + square_sums) - row_counts * log_normaliser
    residual_rounding = sum_by_subject(term_magnitudes) / sd * np.sqrt(1 + square_sums / row_counts)
    sum_rounding = 4 * (posterior.cancellation + row_counts * (1 + abs(log_normaliser)) + np.abs(values))
    integrals = Integrals.from_exact_values(values, EPSILON * (sum_rounding + residual_rounding), "closed_form")
    min_sd = (1 + np.diagonal(precision).max()) ** -0.5
    integrals = replace(integrals, converged=~np.isnan(values), min_width_ratio=min_sd)
    if problem.order != 1:
        return BlockSolution(integrals)

    # By Fisher's identity, each score is the posterior mean of the conditional score.
    traces = np.add.reduceat(np.einsum("ijg,ijg->g", precision, posterior.covariance), first_groups[:-1])
    scores = [sum_by_subject(column * residuals) / sd**2 for column in design.x]
    scores.append((square_sums + traces - row_counts) / sd)
    first_effect, zr = 0, [dot_by_group(column, residuals) for column in z]
    for matrix, entries in factors:
        for i, j in first_effect + entries:
            wlc = np.einsum("kg,kg->g", wl[i], posterior.covariance[j])
            scores.append(np.add.reduceat(zr[i] * posterior.mean[j] - wlc, first_groups[:-1]))
        first_effect += len(matrix)
    return BlockSolution(integrals, np.column_stack(scores))


def _solve_posterior(
    block: Block, precision: np.ndarray, magnitudes: np.ndarray, right_side: np.ndarray
) -> _NestedPosterior:
    """Take each innermost group's L'Z'ZL / sd^2, that matrix's diagonal without cancellation, and L'Z'r / sd^2."""
    groupings, first_effects = block.design.groupings, block.model.layout.first_coordinates
    subject_starts, effect_count = block.design.starts[:-1], first_effects[-1]
    penalty, cancellation = np.zeros((2, len(subject_starts)))
    conditionals = []
    for level in reversed(range(len(groupings))):
        starts = groupings[level].starts
        first_groups = np.searchsorted(starts, subject_starts)
        for k in reversed(range(first_effects[level], first_effects[level + 1])):
            # Given the earlier effects u, effect k is normal with mean intercept + slopes' u and precision `pivot`.
            pivot = 1 + precision[k, k]
            intercept, slopes = right_side[k] / pivot, -precision[k, :k] / pivot
            conditionals.append((intercept, slopes, pivot))
            right_side = right_side[:k] + slopes * right_side[k]
            precision = precision[:k, :k] + slopes[:, None] * precision[k, :k]
            penalty += np.add.reduceat(np.log(pivot), first_groups)
            cancellation += np.add.reduceat((1 + magnitudes[k]) / np.abs(pivot), first_groups)
        if level:
            first_children = np.searchsorted(starts, groupings[level - 1].starts[:-1])
            precision, right_side, magnitudes = (
                np.add.reduceat(array, first_children, axis=-1) for array in (precision, right_side, magnitudes)
            )

    means, covariance = np.zeros((effect_count, len(penalty))), np.zeros((effect_count, effect_count, len(penalty)))
    for level, grouping in enumerate(groupings):
        if level:
            child_counts = np.diff(np.searchsorted(grouping.starts, groupings[level - 1].starts))
            means, covariance = means.repeat(child_counts, axis=-1), covariance.repeat(child_counts, axis=-1)
        for k in range(first_effects[level], first_effects[level + 1]):
            intercept, slopes, pivot = conditionals.pop()
            means[k] = intercept + (slopes * means[:k]).sum(axis=0)
            covariance[k, :k] = covariance[:k, k] = (covariance[:k, :k] * slopes).sum(axis=1)
            covariance[k, k] = 1 / pivot + (slopes * covariance[k, :k]).sum(axis=0)
            penalty += np.add.reduceat(means[k] ** 2, np.searchsorted(grouping.starts, subject_starts))
    return _NestedPosterior(means, covariance, penalty, cancellation)
