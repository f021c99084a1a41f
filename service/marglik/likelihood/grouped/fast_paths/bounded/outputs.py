"""The arrays that a bounded rule's kernel fills, and the fixed effects' scores that follow from them."""

from typing import NamedTuple

import numpy as np

from marglik.numerics.compiled import kernel
from marglik.numerics.lanes import LANES, broadcast, load_masked, reduce_sum_each, store, store_masked
from marglik.numerics.memory import allocate_on_stack, as_floats


class RuleOutputs(NamedTuple):
    values: np.ndarray  # each subject's log integral
    errors: np.ndarray  # bounds on their errors; infinite for a subject that the rule skipped
    # Both are empty unless scores are requested.
    slopes: np.ndarray  # the posterior mean of each row's d log p / d eta
    scores: np.ndarray  # (subjects, parameters); the rule fills the columns of the effects' distribution


@kernel("void(i8[::1], f8[:, :], f8[::1], f8[:, ::1])")
def fill_fixed_scores(starts: np.ndarray, x: np.ndarray, slopes: np.ndarray, scores: np.ndarray) -> None:
    """Set scores[subject, p] to the sum of x[p, j] * slopes[j] over the subject's rows j."""
    sums, x_address = allocate_on_stack(64), np.int64(x.ctypes.data)
    for first in range(0, len(x), LANES):
        column_count = min(LANES, len(x) - first)
        for subject in range(len(scores)):
            start, stop = starts[subject], starts[subject + 1]
            for p in range(column_count):
                column, score = as_floats(x_address + (first + p) * x.strides[0]), broadcast(0.0)
                # Unrolled, so that subjects of up to 16 rows take one iteration and the branch is predictable.
                for j in range(start, stop, 2 * LANES):
                    score += load_masked(column, j, stop) * load_masked(slopes, j, stop)
                    score += load_masked(column, j + LANES, stop) * load_masked(slopes, j + LANES, stop)
                store(sums, p * LANES, score)
            offset = subject * scores.shape[1]
            store_masked(scores, offset + first, offset + len(x), reduce_sum_each(sums))
