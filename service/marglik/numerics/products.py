"""Long matrix products, computed in chunks with a cancellation check between them."""

import numpy as np

from marglik.execution.context import get_execution_context

# BLAS cannot be interrupted. At 20 GFLOP/s, this many multiply-adds take 0.2 s.
_CHUNK_OPERATIONS = 2**31


def sum_outer_products(a: np.ndarray, b: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a diag(weights) b', for `a` of shape (p, n) and `b` of shape (q, n)."""
    chunk_size = max(1, _CHUNK_OPERATIONS // max(len(a) * len(b), 1))

    def multiply_chunk(start: int) -> np.ndarray:
        chunk = slice(start, start + chunk_size)
        return (a[:, chunk] if weights is None else a[:, chunk] * weights[chunk]) @ b[:, chunk].T

    total = multiply_chunk(0)
    for start in range(chunk_size, a.shape[1], chunk_size):
        get_execution_context().check_cancellation()
        total += multiply_chunk(start)
    return total
