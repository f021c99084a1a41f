"""Concatenation of index ranges."""

import numpy as np


def expand_ranges(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges first[i]:last[i]. Return the i of each element, and the elements."""
    range_indices = np.repeat(np.arange(len(first)), last - first)
    return range_indices, np.arange(len(range_indices)) + (last - np.cumsum(last - first))[range_indices]
