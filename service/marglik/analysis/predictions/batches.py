"""Evaluates a request's synthetic subjects in batches, on the thread pool."""

from collections.abc import Callable, Sequence

import numpy as np

from marglik.execution.pool import map_in_parallel
from marglik.likelihood.options import Integration
from marglik.model.model import Model
from marglik.moments.synthetic.subjects import RowSegments, assemble_subjects, split_into_batches
from marglik.moments.synthetic.terms import ExpectationOptions, SyntheticBlock


def build_expectation_options(integration: Integration) -> ExpectationOptions:
    return ExpectationOptions(integration.tolerance, integration.method == "quasi_monte_carlo", integration.seed or 0)


def map_synthetic_subjects(
    step_counts: np.ndarray,
    build_segments: Callable[[slice], Sequence[RowSegments]],
    function: Callable[[SyntheticBlock, np.ndarray], Sequence[np.ndarray] | np.ndarray],
    options: ExpectationOptions,
    model: Model,
) -> np.ndarray:
    """Return (outputs, subjects), where function(block, its subjects' indices) gives a block's outputs."""

    def evaluate_batch(batch: slice) -> np.ndarray:
        blocks = [SyntheticBlock(subjects, options) for subjects in assemble_subjects(build_segments(batch))]
        outputs = np.concatenate([function(block, batch.start + block.subject_indices) for block in blocks], axis=1)
        return outputs[:, np.argsort(np.concatenate([block.subject_indices for block in blocks]))]

    batches = split_into_batches(step_counts, model.integrated_effect_count)
    return np.concatenate(map_in_parallel(evaluate_batch, batches), axis=1)
