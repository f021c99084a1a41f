"""Orthonormal bases for a design's columns, which make a fit invariant to their units and origins."""

import functools
from dataclasses import replace

import numpy as np

from marglik.analysis.collinearity import compute_orthonormal_basis
from marglik.analysis.products import compute_gram_matrix
from marglik.design.design import Design
from marglik.design.matrix import DesignMatrix

# A heuristic size: the sample's moments then have relative errors of a few percent, which a basis tolerates.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN = 4000, 50
_MIN_EIGENVALUE = 1e-10  # of the Gram matrix of the sample's normalised columns


class ColumnBases:
    """Computed on a random sample of the rows with positive weight."""

    def __init__(self, design: Design) -> None:
        self._design, self._rows = design, _sample_rows(design)

    @functools.cached_property
    def sample(self) -> Design:
        """A design in which only `y`, `x`, `trials` and `offset` are restricted to the sample."""
        design = self._design
        trials, offset = (
            None if array is None else self._sample_array(array) for array in (design.trials, design.offset)
        )
        fixed = DesignMatrix.from_dense(self._sample_array(design.x))
        return replace(design, y=self._sample_array(design.y), fixed=fixed, trials=trials, offset=offset)

    def compute_fixed_basis(self, is_free: np.ndarray, *, with_intercept: bool) -> np.ndarray:
        """Return, as columns, changes of the free coefficients whose changes of the predictor are orthogonal and have
        a root mean square of 1. `with_intercept` adds a leading column of ones.
        """

        def select_columns(x: np.ndarray) -> np.ndarray:
            if with_intercept:
                return np.vstack([np.ones(x.shape[1]), x[is_free]])
            return x if is_free.all() else x[is_free]

        x = select_columns(self.sample.x)
        return _compute_basis(x if _has_full_rank(x) else select_columns(self._design.x))

    def compute_effect_basis(self, grouping_index: int, block: tuple[int, ...]) -> np.ndarray:
        """Return the same for one block of random effects."""
        z = self._design.groupings[grouping_index].z[block[0] : block[-1] + 1]
        return _compute_basis(sampled if _has_full_rank(sampled := self._sample_array(z)) else z)

    def _sample_array(self, array: np.ndarray) -> np.ndarray:
        return array if self._rows is None else array.take(self._rows, axis=-1)


def _sample_rows(design: Design) -> np.ndarray | None:
    """Return the sampled row indices, or None for all rows."""
    size = _SAMPLE_ROWS + _SAMPLE_ROWS_PER_COLUMN * len(design.x)
    counted = None if design.weights.all() else np.flatnonzero(design.row_weights)
    count = len(design.y if counted is None else counted)
    if count < 2 * size:
        return counted
    rows = np.sort(np.random.default_rng(0).integers(count, size=size))
    return rows if counted is None else counted[rows]


def _has_full_rank(columns: np.ndarray) -> bool:
    """A sample loses rank if it misses a rare level of a factor."""
    norms = np.linalg.norm(columns, axis=1, keepdims=True)
    return norms.all() and np.linalg.eigvalsh(compute_gram_matrix(columns / norms)).min(initial=1) > _MIN_EIGENVALUE


def _compute_basis(columns: np.ndarray) -> np.ndarray:
    """Return sqrt(rows) R^-1, for the QR factorisation in which R has a positive diagonal."""
    if not len(columns):
        return np.zeros((0, 0))
    basis = compute_orthonormal_basis(columns).T
    return basis * np.sign(np.diag(basis)) * np.sqrt(columns.shape[1])
