"""The model without its random effects, which is quick to fit and locates the estimates approximately."""

import numpy as np

from marglik.design.design import Design
from marglik.likelihood.parameter_scales import MAGNITUDE_SHARE, estimate_nonlinear_scales
from marglik.likelihood.protocol import Likelihood
from marglik.model.families import Family
from marglik.model.links import SymbolicPredictor
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.products import sum_outer_products
from marglik.numerics.symbolic import ZERO, symbol

_ETA = symbol("column", "pooled", "eta")
# The constants are heuristics. The results are only starting values and scales, so they affect the iteration count.
_REWEIGHTING_ITERATIONS, _MAX_WORKING_RESIDUAL = 4, 4
_RANK_TOLERANCE = 1e-12  # of the normal equations
_PLACEHOLDER_VALUE = 1e-3  # valid for the other parameters, which do not enter the mean at zero effects
_MAX_RELATIVE_CHANGE, _SCALE_DIVISOR, _MIN_SCALE = 0.7, 4, 1e-12


def fit_pooled_regression(
    family: Family, sample: Design, x: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of `x` and the means, by iteratively reweighted least squares.

    Each iteration regresses eta + (y - mean) / mean' - `offset` on `x`, with weights mean'^2 / variance (Nelder and
    Wedderburn 1972).
    """
    trials = 1 if sample.trials is None else sample.trials
    y, mean = sample.y / np.maximum(trials, 1), family.link.inverse(_ETA)
    # One regression of link(y) suffices, unless a response is on the edge of its range and has no finite link.
    is_reweighted = sample.censoring is None and family.get_separation_signs(sample).any()
    variance = family.build_variance(SymbolicPredictor(family.link, _ETA, ZERO)) if is_reweighted else ZERO
    expressions = [mean, differentiate_by(mean, _ETA), variance]
    dispersions = {parameter.symbol: 1.0 for parameter in family.parameters}
    working_y = evaluate_expressions([family.link.forward(_ETA)], {_ETA: family.compute_initial_mean(sample)})[0]
    weighted_x = x
    for _ in range(_REWEIGHTING_ITERATIONS if is_reweighted else 1):
        right_side = weighted_x @ np.nan_to_num(working_y - offset)
        coefficients = np.linalg.lstsq(sum_outer_products(weighted_x, x), right_side, rcond=_RANK_TOLERANCE)[0]
        eta = coefficients @ x + offset
        means, slopes, variances = evaluate_expressions(expressions, dispersions | {_ETA: eta})
        if is_reweighted:
            with np.errstate(all="ignore"):
                residuals = np.nan_to_num((y - means) / slopes)
                working_y = eta + residuals.clip(-_MAX_WORKING_RESIDUAL, _MAX_WORKING_RESIDUAL)
                weighted_x = x * (np.nan_to_num(slopes**2 / variances, posinf=0) * trials)
    return coefficients, means


def compute_nonlinear_means(likelihood: Likelihood, fixed: np.ndarray) -> np.ndarray:
    """Return the scored rows' means at the parameters `fixed` and zero effects."""
    other_count = len(likelihood.model.parameter_space.internal_symbols) - len(fixed)
    return likelihood.compute_typical_means(np.r_[fixed, np.full(other_count, _PLACEHOLDER_VALUE)])


def compute_nonlinear_scales(likelihood: Likelihood, fixed: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return a change in each parameter that changes `mean` appreciably, but by less than its norm."""
    scales, mean_norm = estimate_nonlinear_scales(fixed), np.linalg.norm(mean)
    for index, direction in enumerate(np.eye(len(fixed))):
        while scales[index] > max(MAGNITUDE_SHARE * abs(fixed[index]), _MIN_SCALE) and mean_norm:
            with np.errstate(all="ignore"):
                change = np.linalg.norm(compute_nonlinear_means(likelihood, fixed + scales[index] * direction) - mean)
            if change < _MAX_RELATIVE_CHANGE * mean_norm:
                break
            scales[index] /= _SCALE_DIVISOR
    return scales
