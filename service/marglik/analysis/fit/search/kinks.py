"""Starts between the kinks of a nonlinear mean.

A lag or a change point makes the likelihood piecewise smooth, with a kink wherever it passes a row's time. Each
interval between kinks can hold a maximum of its own. The constants are heuristics that trade time against missed
maxima; `benchmarks.local_maxima` checks them.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from marglik.analysis.fit.optimiser.failures import InfeasiblePointError
from marglik.analysis.fit.optimiser.trust_region import SearchStart
from marglik.analysis.fit.search.local_search import SearchResult
from marglik.analysis.fit.starting_values.curve_survey import CurveSurvey
from marglik.design.design import Design
from marglik.model.model import Model
from marglik.model.predictors import DynamicsPredictor, NonlinearPredictor
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import Expr, symbol

_SWEEP = np.sinh(np.linspace(-7, 7, 1401))  # offsets in scales: 0.01 apart near the estimate, and out to 550
_OUTER_INTERVAL_WIDTH = 50  # in points of the sweep: the midpoint is 0.25 past the kink in the argument of sinh
_MAX_INTERVALS, _MAX_STARTS = 40, 4
_MAX_ERROR_RATIO = 2.0  # an interval whose least-squares fit is worse than the best by more is not evaluated
_MAX_DEFICIT_PER_ROW = 1.0  # in log-likelihood: what tripling the residual variance costs before it is estimated again
_START_RADIUS = 0.3
_TIME_SINCE_DOSE = symbol("column", "kinks", "time since dose")


def generate_interval_starts(result: SearchResult, survey: CurveSurvey) -> Iterator[SearchStart]:
    """For each parameter that moves a kink, yield the midpoints of the intervals with the highest likelihood."""
    objective, coordinates, likelihood = result.objective, result.objective.coordinates, result.objective.likelihood
    fixed = result.estimates[: len(survey.is_free)]
    for axis in coordinates.nonsmooth_axes:
        index = int(np.flatnonzero(survey.is_free)[axis])
        midpoints = _find_interval_midpoints(likelihood.model, likelihood.design, survey, fixed, index)
        sets = np.tile(fixed, (len(midpoints) + 1, 1))
        sets[1:, index] = midpoints
        # The other parameters follow as they do in the least-squares profile.
        profile = survey.curve.minimise(sets, survey.is_free & (np.arange(len(fixed)) != index), survey.scales)[0]
        errors = survey.curve.compute_squared_errors(profile)
        candidates = []
        for parameters in profile[1:][errors[1:] <= _MAX_ERROR_RATIO * errors.min()]:
            point = result.iterate.point + coordinates.convert_fixed_change(parameters - profile[0])
            with suppress(InfeasiblePointError):
                candidates.append((objective.estimate_value(point), point))
        candidates.sort(key=lambda candidate: -candidate[0])
        cutoff = result.value - _MAX_DEFICIT_PER_ROW * likelihood.compute_total(likelihood.design.count_observations())
        yield from (SearchStart(point, _START_RADIUS) for value, point in candidates[:_MAX_STARTS] if value > cutoff)


def _find_interval_midpoints(
    model: Model, design: Design, survey: CurveSurvey, fixed: np.ndarray, index: int
) -> np.ndarray:
    """Return a value of parameter `index` inside each interval, other than the estimate's, where no branch changes."""
    assert isinstance(model.predictor, NonlinearPredictor)
    values, rows = fixed[index] + survey.scales[index] * _SWEEP, survey.curve.rows
    columns = {symbol("column", name): column for name, column in design.columns.items()}
    if model.predictor.has_dynamics:
        columns[_TIME_SINCE_DOSE] = _compute_time_since_dose(design)
    inputs: dict[Expr, np.ndarray | float] = {key: np.tile(c[rows], len(values)) for key, c in columns.items()}
    inputs |= zip(model.parameter_space.internal_symbols, fixed.tolist(), strict=False)
    inputs[model.parameter_space.internal_symbols[index]] = values.repeat(len(rows))
    branches = np.nan_to_num(evaluate_expressions([sym.ZERO, *_list_branch_conditions(model.predictor)], inputs))
    changes = np.diff(branches.reshape(len(branches), len(values), -1), axis=1).any(axis=(0, 2))
    if not len(kinks := np.flatnonzero(changes) + 0.5):
        return np.empty(0)
    edges = np.r_[kinks[0] - _OUTER_INTERVAL_WIDTH, kinks, kinks[-1] + _OUTER_INTERVAL_WIDTH]
    centres = np.delete((edges[:-1] + edges[1:]) / 2, np.searchsorted(kinks, len(values) // 2))
    centres = centres[np.unique(np.linspace(0, len(centres) - 1, _MAX_INTERVALS).round().astype(int))]
    return np.interp(centres, np.arange(len(values)), values)


def _list_branch_conditions(predictor: NonlinearPredictor) -> list[Expr]:
    """Return expressions of parameters and columns that are constant between kinks."""
    nodes = sym.sort_topologically([predictor.expression])
    conditions = [node for node in nodes if node.op in ("floor", "less", "less_equal")]
    conditions += [sym.less(node.args[0], 0) for node in nodes if node.op == "absolute"]
    if not isinstance(predictor, DynamicsPredictor):
        return conditions
    conditions = [condition for condition in conditions if predictor.call not in sym.sort_topologically([condition])]
    return [*conditions, sym.less(predictor.arguments.lag, _TIME_SINCE_DOSE)]


def _compute_time_since_dose(design: Design) -> np.ndarray:
    time, amount, repeats, interval = (design.columns[name] for name in ("TIME", "AMT", "ADDL", "II"))
    dose = np.maximum.accumulate(np.where(amount > 0, np.arange(len(time)), 0))
    elapsed = time - time[dose]
    repeat_counts = np.minimum(elapsed // np.where(interval[dose] > 0, interval[dose], np.inf), repeats[dose])
    return elapsed - repeat_counts * interval[dose]
