"""The linear mixed model with one grouping: its values, scores and Hessian. woodbury.py has the equations."""

from dataclasses import replace

import numpy as np

from marglik.execution.context import get_execution_context
from marglik.likelihood.block_problem import BlockProblem, BlockSolution
from marglik.likelihood.linear.terms import build_cholesky_factor, get_residual_sd, transform_response
from marglik.likelihood.linear.woodbury import allocate_workspace, solve_subjects
from marglik.model.block import Block
from marglik.numerics.constants import EPSILON
from marglik.numerics.products import sum_outer_products
from marglik.quadrature.adaptive import Integrals

_CHUNK_OPERATIONS = 2**29  # the Hessian's work between two checks for cancellation


@np.errstate(all="ignore")  # the caller refuses a result that is not finite
def solve_single_level(problem: BlockProblem) -> BlockSolution | None:
    """Return None if a subject's solution would lose too many digits."""
    block, order, sd = problem.block, problem.order, get_residual_sd(problem)
    design = block.design
    z, starts = design.groupings[0].z, design.starts
    x = design.x if order else z[:0]  # the value needs only eta
    p, q, subject_count = len(x), len(z), design.n_subjects
    factor, entries = build_cholesky_factor(block.model.distributions[0], problem.inputs)
    (rows, columns), (y, log_jacobians) = entries.T, transform_response(block)
    flat_entries = q * rows + columns
    values, errors = np.empty(subject_count), np.empty(subject_count)
    scores = np.empty((subject_count if order else 0, p + 1 + len(entries)))
    lower, scale_derivatives = np.zeros((p + q * q,) * 2 if order > 1 else (0, 0)), np.zeros(scores.shape[1])
    workspace = allocate_workspace(x, z, factor, sd)
    workspace.y, workspace.eta = y, problem.inputs[block.model.predictor.column]
    min_sd, chunk_size = np.inf, max(1, _CHUNK_OPERATIONS // max(q * lower.size, 1))
    for first in range(0, subject_count, chunk_size):
        get_execution_context().check_cancellation()
        chunk = slice(first, first + chunk_size)
        outputs = values[chunk], errors[chunk], scores[chunk], lower, scale_derivatives
        chunk_sd = solve_subjects(workspace.address, starts[first:], flat_entries, problem.weights[chunk], *outputs)
        if not chunk_sd > 0:
            return None
        min_sd = min(min_sd, chunk_sd)
    values += log_jacobians
    integrals = Integrals.from_exact_values(values, errors + 4 * EPSILON * np.abs(values), "closed_form")
    integrals = replace(integrals, converged=~np.isnan(values), min_width_ratio=min_sd)
    if order < 2:
        return BlockSolution(integrals, scores if order else None)

    lower[:p, :p] -= block.get_prepared(_compute_gram_matrix) / sd**2
    indices = np.r_[:p, 0, p + flat_entries]  # the 0 is a placeholder for sd
    hessian = (np.tril(lower) + np.tril(lower, -1).T)[np.ix_(indices, indices)]
    # By the chain rule, scale_derivatives = sd H[:, sd] + sum_e L_e H[:, e], which gives the row and column of sd.
    hessian[p] = hessian[:, p] = (scale_derivatives - hessian[:, p + 1 :] @ factor[rows, columns]) / sd
    hessian[p, p] = (scale_derivatives[p] - hessian[p, p + 1 :] @ factor[rows, columns]) / sd
    return BlockSolution(integrals, scores, hessian)


def _compute_gram_matrix(block: Block) -> np.ndarray:
    """Return X'X, with each row weighted by its subject's weight."""
    x, weights = block.design.x, block.design.weights
    row_weights = None if (weights == 1).all() else np.repeat(weights, np.diff(block.design.starts))
    return sum_outer_products(x, x, row_weights)
