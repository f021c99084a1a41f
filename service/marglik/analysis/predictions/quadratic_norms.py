"""The kernel of the delta method. It has its own module so that its cache depends on few source files."""

import numpy as np

from marglik.numerics.compiled import kernel


@kernel("void(f8[:, ::1], f8[:, ::1], f8[::1])")
def compute_quadratic_norms(gradients: np.ndarray, covariance: np.ndarray, out: np.ndarray) -> None:
    """Write sqrt(g' C g) for each column g, independently of the other columns, skipping the zeros of g."""
    indices, values = np.empty(len(gradients), np.int64), np.empty(len(gradients))
    for column in range(len(out)):
        count, norm, total = 0, 0.0, 0.0
        for i in range(len(gradients)):
            if gradients[i, column] != 0:
                indices[count], values[count] = i, gradients[i, column]
                norm += abs(values[count])
                count += 1
        for i in range(count):
            values[i] /= norm  # the variance of a very small mean would otherwise underflow
            total += values[i] * values[i] * covariance[indices[i], indices[i]]
            for j in range(i):
                total += 2 * values[i] * values[j] * covariance[indices[i], indices[j]]
        out[column] = norm * (0.0 if total < 0 else total) ** 0.5
