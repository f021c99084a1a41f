"""Matrix products over a design's rows, in chunks that fit the CPU cache, with a cancellation check per chunk.

Matrices are (coefficients, rows).
"""

from collections.abc import Iterator

import numpy as np

from marglik.execution.context import get_execution_context

CACHE_CELLS = 2**17  # 1 MiB of float64, a typical L2 cache
_MIN_CHUNK_ROWS = 1024  # heuristic: with fewer, accumulating a wide result costs more than the product


def iterate_row_chunks(x: np.ndarray) -> Iterator[slice]:
    chunk_size = max(_MIN_CHUNK_ROWS, CACHE_CELLS // (len(x) + 1))
    for start in range(0, x.shape[1], chunk_size):
        get_execution_context().check_cancellation()
        yield slice(start, start + chunk_size)


def compute_gram_matrix(x: np.ndarray) -> np.ndarray:
    """Return x x'."""
    total = np.zeros((len(x), len(x)))
    for chunk in iterate_row_chunks(x):
        total += x[:, chunk] @ x[:, chunk].T
    return total


def transform_in_place(matrix: np.ndarray, x: np.ndarray) -> None:
    """Overwrite `x` with `matrix @ x`, for a square `matrix`."""
    for chunk in iterate_row_chunks(x):
        x[:, chunk] = matrix @ x[:, chunk]
