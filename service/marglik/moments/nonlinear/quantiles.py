"""Quantiles of the conditional mean across subjects, for any predictor."""

from collections.abc import Iterator

import numpy as np

from marglik.moments.nonlinear.rows import NonlinearRows
from marglik.moments.synthetic.sampling import build_sobol_points, compute_nodes, iterate_term_values
from marglik.moments.synthetic.terms import ExpectationTerm

# Heuristic. Even for independent draws, the standard error of the probability beyond a 5% quantile is 0.0009.
RANGE_SAMPLE_SIZE = 2**16
_MONOTONICITY_POINT_COUNT = 2**10  # heuristic: a reversal between two adjacent points is not detected


def compute_monotone_range(rows: NonlinearRows, tail: float) -> np.ndarray:
    """Return the mean at the quantiles of its single effect, or NaN for the rows where it is not monotone."""
    targets, ranges, extreme = np.array([tail, 1 - tail]), [], 0.5 / RANGE_SAMPLE_SIZE
    probabilities = np.union1d(build_sobol_points(1, _MONOTONICITY_POINT_COUNT), np.r_[targets, extreme, 1 - extreme])
    for means in _iterate_means(rows, probabilities[None]):
        is_monotone = (means[:, 1:] >= means[:, :-1]).all(axis=1) | (means[:, 1:] <= means[:, :-1]).all(axis=1)
        ranges.append(np.where(is_monotone, np.sort(means[:, np.searchsorted(probabilities, targets)]).T, np.nan))
    return np.hstack(ranges)


def compute_sampled_range(rows: NonlinearRows, probabilities: np.ndarray, tail: float) -> np.ndarray:
    """Return Hazen's sample quantiles (type 5 of Hyndman and Fan 1996). Sorting is faster than `np.quantile` here."""
    positions = (np.array([tail, 1 - tail]) * RANGE_SAMPLE_SIZE - 0.5).clip(0, RANGE_SAMPLE_SIZE - 1)
    ranks = np.array([np.floor(positions), np.ceil(positions)], np.int64)
    order_statistics = np.concatenate([np.sort(means)[:, ranks] for means in _iterate_means(rows, probabilities)])
    below, above = order_statistics.transpose(1, 2, 0)
    return below + (above - below) * (positions % 1)[:, None]


def _iterate_means(rows: NonlinearRows, probabilities: np.ndarray) -> Iterator[np.ndarray]:
    nodes = compute_nodes(rows.model, rows.inputs, probabilities)
    return iterate_term_values(rows.block, ExpectationTerm(rows.mean), rows.inputs, nodes)
