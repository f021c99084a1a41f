"""The partition of a design's subjects into blocks, and the cost model that chooses its size."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marglik.design.design import Design
from marglik.model.block import Block
from marglik.model.model import Model, get_model
from marglik.quadrature.integrand import Shape

# The cost model is a heuristic. It affects only speed; `benchmarks.scale` and `benchmarks.cluster` time its effect.
_CLOSED_FORM_NODES, _FIRST_EFFECT_NODES, _FURTHER_EFFECT_NODES, _MAX_NODES = 8, 40, 15, 10_000
_ROWS_PER_SUBJECT = 10  # a subject's fixed cost, in rows
_LINEAR_NODE_MILLISECONDS, _NONLINEAR_NODE_MILLISECONDS = 6e-7, 1e-5  # for one row at one node
_MIN_BLOCK_MILLISECONDS = 0.8  # a shorter block is dominated by Python's overhead
_MAX_BLOCK_ROWS = 100_000
# With n blocks and a total time T, the overhead grows as n and a thread's idle time as T / n. The best n is
# proportional to sqrt(T).
_BLOCK_COUNT_DIVISOR = 1.5


class BlockPartition(Sequence[Block]):
    """A design's blocks under one construction. Indexing builds a block, and does not keep it."""

    def __init__(self, design: Design, construction: str) -> None:
        self._design = replace(design)  # a shallow copy, since `design` owns the partition and must not be in a cycle
        self.model = get_model(design, construction)
        self.estimated_milliseconds = _estimate_milliseconds(self.model, design)
        self.subject_ranges = list(itertools.pairwise(_find_block_boundaries(design, self.estimated_milliseconds)))

    def __len__(self) -> int:
        return len(self.subject_ranges)

    def __getitem__(self, index: int) -> Block:  # type: ignore[override]
        return Block(self.model, self._design.slice_subjects(*self.subject_ranges[index]))

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """All the blocks, kept with the data that fast paths prepare on them."""
        return [self[index] for index in range(len(self))]

    def split_effects(self, effects: Sequence[np.ndarray]) -> list[tuple[np.ndarray, ...]]:
        """Return each block's rows of each grouping's `effects`."""
        return list(zip(*map(np.split, effects, self._first_groups, strict=False), strict=True))

    @functools.cached_property
    def _first_groups(self) -> np.ndarray:
        """For each grouping, the index of the first group of each block after the first."""
        designs = (self._design.slice_subjects(*subjects) for subjects in self.subject_ranges)
        return np.cumsum([[len(grouping.labels) for grouping in design.groupings] for design in designs], axis=0)[:-1].T


def _estimate_milliseconds(model: Model, design: Design) -> float:
    """Estimate the time of one evaluation on one core."""
    node_count = min(_FIRST_EFFECT_NODES * _FURTHER_EFFECT_NODES ** (model.integrated_effect_count - 1), _MAX_NODES)
    if model.endpoint.shape == Shape.QUADRATIC:
        node_count = _CLOSED_FORM_NODES
    node_milliseconds = _LINEAR_NODE_MILLISECONDS if model.predictor.is_linear else _NONLINEAR_NODE_MILLISECONDS
    return (len(design.y) + _ROWS_PER_SUBJECT * design.n_subjects) * node_count * node_milliseconds


def _find_block_boundaries(design: Design, milliseconds: float) -> list[int]:
    """Return the subject indices that bound one block, or an even number of blocks with about equal row counts."""
    row_count = len(design.y)
    count = max(2, row_count / _MAX_BLOCK_ROWS, math.sqrt(milliseconds) / _BLOCK_COUNT_DIVISOR)
    count = min(count, milliseconds / _MIN_BLOCK_MILLISECONDS)
    if count < 2:
        return [0, design.n_subjects]
    return np.unique(np.searchsorted(design.starts, np.linspace(0, row_count, 2 * round(count / 2) + 1))).tolist()
