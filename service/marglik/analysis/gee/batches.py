"""A design's rows, grouped into batches of clusters of equal size."""

from dataclasses import dataclass

import numpy as np

from marglik.analysis.products import CACHE_CELLS
from marglik.design.design import Design

# A cluster's width^2 cross-products count as this many times fewer cells. It is a heuristic: they may exceed the cache,
# because larger batches make the matrix products over them more efficient.
_GRAM_CELL_DISCOUNT = 16


@dataclass(frozen=True, eq=False)
class ClusterBatch:
    """Clusters of one size, whose columns together fit in the CPU cache."""

    subjects: np.ndarray  # (clusters,), indices of the design's subjects
    weights: np.ndarray  # (clusters,)
    rows: np.ndarray  # (clusters, size), indices of the design's rows


def build_cluster_batches(design: Design, is_used: np.ndarray) -> list[ClusterBatch]:
    """Group the rows in the mask `is_used` by cluster, and the clusters by size."""
    rows = np.flatnonzero(is_used)
    starts = np.searchsorted(rows, design.groupings[0].starts)
    sizes = np.diff(starts)
    size_order = np.argsort(sizes, kind="stable")
    width = len(design.x) + 1
    batches = []
    for equal_sized in np.split(size_order, np.flatnonzero(np.diff(sizes[size_order])) + 1):
        if size := int(sizes[equal_sized[0]]):
            for subjects in split_into_chunks(equal_sized, width * max(size, width // _GRAM_CELL_DISCOUNT)):
                cluster_rows = rows[starts[subjects, None] + np.arange(size)]
                batches.append(ClusterBatch(subjects, design.weights[subjects], cluster_rows))
    return batches


def split_into_chunks(items: np.ndarray, cells_per_item: int) -> list[np.ndarray]:
    """Split `items` into consecutive chunks that fit in the CPU cache."""
    chunk_size = max(1, CACHE_CELLS // cells_per_item)
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
