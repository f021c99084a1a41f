"""Quantiles of a row's shift, z'b, across subjects."""

import functools
import itertools
import math

import numpy as np
from scipy import special

from marglik.model.effects import Discrete, RandomEffectDistribution
from marglik.model.marginalized.shift import LayerBuilder, RandomShift, build_dot_product
from marglik.moments.row_moments import require_tolerance
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import Expr, symbol
from marglik.quadrature.expectations.adaptive import (
    ExpressionInputs,
    count_rows,
    find_distinct_rows,
    integrate_expectation,
    select_rows,
)
from marglik.quadrature.integrand import Shape

_QUANTILE = symbol("column", "quantile", "value")
_MAX_CHUNK_CELLS = 2**22  # support points times rows: 32 MiB for each array
_CDF_TOLERANCE = 1e-8  # relative; heuristic, and looser than MOMENT_TOLERANCE because the integrand can have a jump
_ROOT_TOLERANCES = {"xatol": 1e-13, "xrtol": 1e-13, "fatol": 1e-12}  # about the error of the integrals
_MASS_ROUNDING = 1e-12  # a cumulative mass within this relative distance of the tail probability equals it
_BRACKET_MARGIN = 1e-9  # keeps a root at a support point strictly inside the bracket


def compute_central_range(
    shift: RandomShift, inputs: ExpressionInputs, coverage: float, row_numbers: np.ndarray
) -> np.ndarray:
    """Return (lower and upper, rows), such that at most (1 - coverage) / 2 of the subjects lie beyond each."""
    tail = (1 - coverage) / 2
    if shift.is_normal:
        return _compute_normal_range(shift, inputs, tail)
    if len(shift.distributions) == 1 and shift.distributions[0].is_univariate:
        effects = _build_quantile_effects(shift.distributions[0], inputs, tail)
        quantiles = evaluate_expressions([build_dot_product(shift.z[0], effect) for effect in effects], inputs)
        return np.sort(quantiles, axis=0)
    distinct_rows, inverse = find_distinct_rows(inputs, [term for z in shift.z for term in z])
    inputs = select_rows(inputs, distinct_rows)
    if all(type(distribution) is Discrete for distribution in shift.distributions):
        lower, negated_upper = (_find_discrete_quantile(signed, inputs, tail) for signed in (shift, -shift))
    else:
        row_numbers = row_numbers[distinct_rows]
        lower, negated_upper = (_solve_quantile(signed, inputs, tail, row_numbers) for signed in (shift, -shift))
    return np.array([lower, -negated_upper])[:, inverse]


def _compute_normal_range(shift: RandomShift, inputs: ExpressionInputs, tail: float) -> np.ndarray:
    return special.ndtri(tail) * np.sqrt(evaluate_expressions([shift.normal_variance], inputs)) * [[1], [-1]]


def _build_quantile_effects(
    distribution: RandomEffectDistribution, inputs: ExpressionInputs, tail: float
) -> list[list[Expr]]:
    """Return a univariate effect at its quantiles `tail` and 1 - `tail`."""
    quantiles = distribution.compute_quantiles(np.array([tail, 1 - tail]), inputs).tolist()
    return [distribution.build_effects([sym.as_expression(quantile)]) for quantile in quantiles]


def _find_discrete_quantile(shift: RandomShift, inputs: ExpressionInputs, tail: float) -> np.ndarray:
    """Enumerate all sums of support points, and return the smallest whose cumulative mass exceeds `tail`."""
    distributions = [distribution for distribution in shift.distributions if isinstance(distribution, Discrete)]
    masses = functools.reduce(np.multiply.outer, [distribution.masses for distribution in distributions]).ravel()
    chunk_size, quantiles = max(1, _MAX_CHUNK_CELLS // len(masses)), []
    for start in range(0, count_rows(inputs), chunk_size):
        chunk, sums = select_rows(inputs, slice(start, start + chunk_size)), np.zeros((1, 1))
        for distribution, z in zip(distributions, shift.z, strict=True):
            columns = evaluate_expressions(z, chunk)
            terms = sum(points[:, None] * column for points, column in zip(distribution.points, columns, strict=True))
            sums = (sums[:, None] + terms).reshape(len(sums) * len(distribution.masses), -1)
        order = np.argsort(sums, axis=0)
        ranks = (np.cumsum(masses[order], axis=0) > tail * (1 + _MASS_ROUNDING)).argmax(axis=0)
        quantiles.append(np.take_along_axis(sums, order, axis=0)[ranks, np.arange(len(ranks))])
    return np.concatenate(quantiles)


def _solve_quantile(shift: RandomShift, inputs: ExpressionInputs, tail: float, row_numbers: np.ndarray) -> np.ndarray:
    """Solve P(z'b < q) = E[Phi((q - non-normal part) / normal sd)] = tail, by Chandrupatla's (1997) method."""
    from scipy.optimize import elementwise  # slow to import

    builder, variance = LayerBuilder(), shift.normal_variance
    distance = _QUANTILE - builder.add_non_normal_part(shift)
    log_indicator = sym.where(sym.less(0, distance), 0, -np.inf)
    log_cdf = sym.where(variance, sym.log_ndtr(distance / sym.sqrt(variance)), log_indicator)
    # 1 + cdf / tail is positive everywhere, and its expectation is 2 at the root.
    log_function = sym.softplus(log_cdf - math.log(tail))
    layers = builder.build_layers(Shape.GENERAL, has_kinks=True)

    def compute_residual(quantile: np.ndarray, indices: np.ndarray) -> np.ndarray:
        integrals = integrate_expectation(log_function, layers, {**select_rows(inputs, indices), _QUANTILE: quantile})
        require_tolerance("range across subjects", integrals.errors, _CDF_TOLERANCE, row_numbers[indices])
        return integrals.log_values - math.log(2)

    lower, upper = _bracket_quantile(shift, inputs, tail / (2 * len(shift.distributions) + 1))
    indices = np.arange(len(row_numbers))
    root = elementwise.find_root(compute_residual, (lower, upper), args=(indices,), tolerances=_ROOT_TOLERANCES)
    require_tolerance("range across subjects", np.where(root.success, 0, np.inf), _CDF_TOLERANCE, row_numbers)
    return root.x


def _bracket_quantile(shift: RandomShift, inputs: ExpressionInputs, tail: float) -> np.ndarray:
    """Sum the central ranges of the shift's n terms. By the union bound, at most n `tail` lies beyond each end."""
    bounds = _compute_normal_range(shift, inputs, tail)
    for distribution, z in zip(shift.distributions, shift.z, strict=True):
        if isinstance(distribution, Discrete):
            extremes = zip(distribution.points.min(axis=1), distribution.points.max(axis=1), strict=True)
            effects = [list(map(sym.as_expression, corner)) for corner in itertools.product(*extremes)]
        elif distribution.is_univariate:
            effects = _build_quantile_effects(distribution, inputs, tail)
        else:
            continue
        values = evaluate_expressions([build_dot_product(z, effect) for effect in effects], inputs)
        bounds += [values.min(axis=0), values.max(axis=0)]
    return bounds + _BRACKET_MARGIN * (1 + np.abs(bounds)) * [[-1], [1]]
