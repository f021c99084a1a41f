"""A design matrix of shape (columns, rows). Terms with many levels stay sparse until a caller needs dense columns."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from cachetools import cached

from marglik.execution.pool import map_in_parallel

SparseTerm = tuple[np.ndarray, np.ndarray]  # a term with one entry per row: each row's column index and value
_ROWS_PER_TASK = 2**19  # 4 MiB of each column, which is two huge pages


@dataclass(frozen=True)
class DesignMatrix:
    width: int
    to_dense: Callable[[], np.ndarray]  # returns all columns; computed once
    dense_columns: np.ndarray  # the columns that are not in `sparse_terms`
    dense_indices: np.ndarray  # the index of each of `dense_columns` among all columns
    sparse_terms: tuple[SparseTerm, ...] = ()

    @staticmethod
    def from_dense(dense: np.ndarray) -> DesignMatrix:
        return DesignMatrix(len(dense), lambda: dense, dense, np.arange(len(dense)))

    @staticmethod
    def from_parts(
        width: int, dense_columns: np.ndarray, dense_indices: np.ndarray, sparse_terms: tuple[SparseTerm, ...]
    ) -> DesignMatrix:
        if not sparse_terms:
            return DesignMatrix.from_dense(dense_columns)

        @cached({}, condition=threading.Condition())
        def to_dense() -> np.ndarray:
            matrix = np.zeros((width, dense_columns.shape[1]))
            matrix[dense_indices] = dense_columns
            for term in sparse_terms:
                scatter_term(term, matrix)
            return matrix

        return DesignMatrix(width, to_dense, dense_columns, dense_indices, sparse_terms)

    def slice_rows(self, rows: slice) -> DesignMatrix:
        sparse_terms = tuple((columns[rows], values[rows]) for columns, values in self.sparse_terms)
        return DesignMatrix(
            self.width, lambda: self.to_dense()[:, rows], self.dense_columns[:, rows], self.dense_indices, sparse_terms
        )

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        """Return X' coefficients, one value per row, without expanding the sparse terms."""
        product = coefficients[self.dense_indices] @ self.dense_columns
        for columns, values in self.sparse_terms:
            product += coefficients.take(columns) * values
        return product

    @property
    def max_bytes(self) -> int:
        """The memory used once `to_dense` has been called."""
        parts = (
            [self.dense_columns, *(part for term in self.sparse_terms for part in term)] if self.sparse_terms else []
        )
        return 8 * self.width * self.dense_columns.shape[1] + sum(part.nbytes for part in parts)


def scatter_term(term: SparseTerm, out: np.ndarray) -> None:
    """Write `term` into the zero-filled `out`. It runs in parallel, since first-touch page faults dominate the time."""
    columns, values = term

    def write_chunk(first: int) -> None:
        rows = np.arange(first, min(first + _ROWS_PER_TASK, len(values)))
        out[columns[rows], rows] = values[rows]

    map_in_parallel(write_chunk, range(0, len(values), _ROWS_PER_TASK))
