"""Further starts around a search's result, in the directions in which a likelihood can have several maxima."""

import itertools
from collections.abc import Iterator

import numpy as np

from marglik.analysis.fit.optimiser.trust_region import SearchStart
from marglik.analysis.fit.search.local_search import SearchResult
from marglik.design.design import Design
from marglik.model.effects import Discrete

# A scale within this many standard errors of 0 is restarted on the whole grid, and at 0 alone. One that k equally
# informative groups determine has z = sqrt(2 k), so these are 3 and 4.5 groups. `benchmarks.local_maxima` checks both.
_MAX_Z_FOR_GRID, _MAX_Z_FOR_ZERO = 2.5, 3.0
# With groups of unequal sizes, the large ones can favour 0 and the small ones a scale that is far from it. So the
# restart at 0 then extends to 200 groups. Both values are heuristics.
_MAX_UNBALANCED_Z_FOR_ZERO, _UNBALANCED_SIZE_RATIO = 20.0, 4.0
_MAX_Z_FOR_MAGNITUDES = 4.0  # of cor(residual), for restarts at its own sign
# The starts below are heuristics, which the same benchmark checks.
_SCALE_GRID = (0.0, 0.33, 1.0, 3.0)  # the axes are in units of the scale that the data suggest
_NEIGHBOUR_CORRELATIONS = (0.15, 0.5, 0.85)
_SAME_SCALE_RANGE = (0.7, 1.4)  # a maximum within this factor of a grid value makes that restart redundant
# A negative and a positive correlation, as an entry of a Cholesky factor and as an angle.
_ENTRY_STARTS, _ANGLE_STARTS = (-1.0, 1.0), (0.1 * np.pi, 0.9 * np.pi)
_START_RADIUS, _RANK_TOLERANCE = 0.3, 1e-14
_MAX_MASS_POINT_SHIFTS = 12


def generate_restarts(result: SearchResult) -> Iterator[SearchStart]:
    point, information = result.iterate.point, result.information
    variances = np.abs(np.diag(np.linalg.pinv(information, hermitian=True, rtol=_RANK_TOLERANCE)))
    is_determined = (variances > 0) & (np.diag(information) > 0) & ~result.is_fixed
    is_determined &= not result.pole_rows
    z_scores = np.divide(np.abs(point), np.sqrt(variances), out=np.zeros(len(point)), where=is_determined)
    yield from _vary_serial_correlation(result, z_scores)
    yield from _vary_scales(result, z_scores)
    yield from _shift_to_other_mass_points(result)


def _build_profiled_start(result: SearchResult, index: int, value: float) -> SearchStart:
    point = result.iterate.point.copy()
    point[index] = value
    return SearchStart(point, profiled_axes=(index,))


def _vary_scales(result: SearchResult, z_scores: np.ndarray) -> Iterator[SearchStart]:
    """Restart each weakly determined scale at 0 and on a grid, and the correlations of its block at either sign."""
    axes, point = result.objective.coordinates.axes, result.iterate.point
    scales = [i for i, axis in enumerate(axes) if axis.is_scale and axis.parameter.kind != "cor"]
    scales = [index for index in scales if z_scores[index] < _MAX_UNBALANCED_Z_FOR_ZERO]
    if scales and not _is_unbalanced(result.objective.likelihood.design):
        scales = [index for index in scales if z_scores[index] < _MAX_Z_FOR_ZERO]
    for index in scales:
        sign = -1.0 if point[index] < 0 else 1.0
        for value in _SCALE_GRID if z_scores[index] < _MAX_Z_FOR_GRID else (0.0,):
            low, high = (ratio * value for ratio in _SAME_SCALE_RANGE)
            if not (result.failure is None and low <= abs(point[index]) <= high):
                yield _build_profiled_start(result, index, sign * value)
    weak_parameters = {axes[index].name for index in scales if z_scores[index] < _MAX_Z_FOR_GRID}
    for index, axis in enumerate(axes):
        if axis.period and not axis.is_scale and axis.block_names & weak_parameters:
            values = _ENTRY_STARTS if np.isinf(axis.period) else _ANGLE_STARTS
            yield from (_build_profiled_start(result, index, value) for value in values)


def _is_unbalanced(design: Design) -> bool:
    """Return True if some grouping has very unequal groups, by rows, trials or exposure."""
    sizes = np.ones(len(design.y)) if design.scored is None else design.scored.astype(np.float64)
    sizes *= 1 if design.trials is None else design.trials
    sizes *= 1 if design.offset is None else np.exp(design.offset - design.offset.max())
    totals = (np.bincount(grouping.get_codes(), sizes) for grouping in design.groupings)
    return any(total.max() >= _UNBALANCED_SIZE_RATIO * total.min() for total in totals)


def _vary_serial_correlation(result: SearchResult, z_scores: np.ndarray) -> Iterator[SearchStart]:
    """Under ar1, cor^gap alternates in sign with odd gaps, and unequal gaps can favour different magnitudes."""
    coordinates = result.objective.coordinates
    if (serial := coordinates.serial_correlation) is None or serial.has_unit_gaps:
        return
    index = coordinates.get_axis_index("cor(residual)")
    assert index is not None
    is_negative = result.iterate.point[index] < 0
    for sign in (1, -1) if serial.may_be_negative else (1,):
        if z_scores[index] < _MAX_Z_FOR_MAGNITUDES or (serial.may_be_negative and is_negative != (sign < 0)):
            for correlation in _NEIGHBOUR_CORRELATIONS:
                yield _build_profiled_start(
                    result, index, sign * serial.to_coordinate(correlation ** (1 / serial.median_gap))
                )


def _shift_to_other_mass_points(result: SearchResult) -> Iterator[SearchStart]:
    """Shifting the fixed effects by the difference of two mass points assigns the subjects to other points."""
    coordinates, likelihood = result.objective.coordinates, result.objective.likelihood
    names = likelihood.design.fixed_names
    for distribution in likelihood.model.distributions:
        if not isinstance(distribution, Discrete):
            continue
        terms = ["(Intercept)" if term == "1" else term for term in distribution.effects.terms]
        largest_first = distribution.points.T[np.argsort(-distribution.masses, kind="stable")]
        for a, b in itertools.islice(itertools.permutations(largest_first, 2), _MAX_MASS_POINT_SHIFTS):
            shift = dict(zip(terms, a - b, strict=True))
            change = np.array([shift.get(name, 0.0) for name in names])
            if change.any():
                yield SearchStart(result.iterate.point + coordinates.convert_fixed_change(change), _START_RADIUS)
