"""Predictions by the closed forms of `moments.linear`, in blocks of rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from marglik.analysis.predictions.context import PredictionContext
from marglik.analysis.predictions.delta_method import DIFFERENCE_STEP, DeltaMethod, subtract_finite
from marglik.errors import Finding
from marglik.execution.pool import map_in_parallel
from marglik.moments.linear.affine import AffineRows
from marglik.moments.linear.rows import LinearRows
from marglik.moments.linear.selection import build_linear_rows
from marglik.moments.row_moments import RowMoments
from marglik.quadrature.expectations.adaptive import ExpressionInputs

# Heuristic limits that keep a block's columns in cache, and change no result. benchmarks/predictions.py times them.
_MAX_BLOCK_ROWS, _MAX_BLOCK_CELLS = 2**15, 2**22


class LinearMeans:
    def __init__(self, context: PredictionContext) -> None:
        self.context, self.model, self.values = context, context.model, context.values
        self.linear_coefficient_count = self.model.predictor.linear_coefficient_count
        design = context.design
        size = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_CELLS // (len(design.x) + design.n_categories + 1))
        starts = range(0, len(design.rows), size)
        self.blocks = [build_linear_rows(self.model, design, slice(start, start + size)) for start in starts]
        self.scale = self.blocks[0].scale
        self.findings: list[Finding] = []

    def map_blocks(self, function: Callable[[LinearRows], np.ndarray]) -> np.ndarray:
        return np.concatenate(map_in_parallel(function, self.blocks), axis=-1)

    def compute_moments(self) -> RowMoments:
        moments = RowMoments.allocate(len(self.context.rows), self.context.design.n_categories)
        map_in_parallel(
            lambda block: moments.set_rows(block.row_slice, block.compute_moments(self.values)), self.blocks
        )
        return moments

    def compute_transformed_means(self) -> np.ndarray:
        return self.map_blocks(lambda block: block.compute_transformed_means(block.build_inputs(self.values)))

    def compute_subject_range(self, coverage: float) -> np.ndarray:
        return self.map_blocks(lambda block: block.compute_subject_range(self.values, coverage))

    def compute_derivatives(self, delta: DeltaMethod) -> np.ndarray:
        """Return the derivatives of the transformed means, in the layout of `differentiate_block`."""
        return self.map_blocks(lambda block: self.differentiate_block(block.compute_transformed_means, block, delta))

    def differentiate_block(
        self, function: Callable[[ExpressionInputs], np.ndarray], block: LinearRows, delta: DeltaMethod
    ) -> np.ndarray:
        """Differentiate a link-scale function in the linear predictor, then in each of `delta.other_indices`."""
        inputs, eta = block.build_inputs(self.values), block.eta_column
        if block.scale.is_bounded:
            up, down = (function(inputs | {eta: inputs[eta] + step}) for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP))
            by_eta = subtract_finite(up, down) / (2 * DIFFERENCE_STEP)
        else:
            by_eta = np.ones_like(function(inputs))  # under the identity and log links, the effects add a constant
        fixed = [index for index in delta.other_indices if index < self.values.transform.fixed_count]
        by_fixed = block.differentiate_mean(self.values, fixed) if isinstance(block, AffineRows) and fixed else ()
        remaining = replace(delta, other_indices=delta.other_indices[len(fixed) :])
        by_others = remaining.differentiate(
            lambda values: function(block.build_inputs(values)), self.model, self.values
        )
        return np.array([by_eta, *by_fixed, *by_others])

    def iterate_gradients(self, derivatives: np.ndarray, rows: slice = slice(None)) -> Iterator[np.ndarray]:
        """Yield the derivative in each parameter of the covariance, without storing the whole Jacobian."""
        yield from (derivatives[0, ..., rows] * column[rows] for column in self.context.design.x)
        yield from derivatives[1:, ..., rows]
