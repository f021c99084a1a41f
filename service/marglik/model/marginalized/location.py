"""The marginal location link(E[h(eta + z'b)]), where h is the inverse link.

On the link's scale a probability and its complement both keep their relative accuracy, and neither underflows.
The identity and log links, and the probit link with normal effects, have closed forms (Zeger, Liang and Albert 1988).
The logit link with normal effects or mixtures uses the logistic-normal integral. Every other case is integrated.
"""

import functools
import itertools
import math

import numpy as np
from scipy import special

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.model.effects import Normal
from marglik.model.effects.discrete import Mixture
from marglik.model.links import Link
from marglik.model.marginalized.shift import LayerBuilder, RandomShift, map_over_predictors
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import Expr, symbol
from marglik.quadrature.expectations import logistic_normal, logistic_patches
from marglik.quadrature.expectations.adaptive import (
    EPSILON,
    MOMENT_TOLERANCE,
    ExpressionInputs,
    integrate_expectation,
    select_rows,
)
from marglik.quadrature.integrand import Layer, Shape

_ETA = symbol("column", "location", "eta")
# Below this log probability, rounding error in the log integrand exceeds the tolerance. If the integrator fails there,
# the probability is taken to be 0.
_UNDERFLOW_LOG_PROBABILITY = -1e6
# A heuristic bound on the relative rounding error of a closed form, which takes a few operations.
_ROUNDING_ERROR = 8 * EPSILON
# The fraction of the tolerance that interpolation may use. A heuristic: the rest is left for the quantities derived
# from the location.
_INTERPOLATION_TOLERANCE = 0.4 * MOMENT_TOLERANCE
# A tail probability p above this is recomputed as its complement. An error in log p then moves the logit by at most
# 1 / (1 - p) = 4 times as much.
_MAX_TAIL_PROBABILITY = 0.75
_MAX_ERROR_AMPLIFICATION = 1 / (1 - _MAX_TAIL_PROBABILITY)
# Below this log p, cloglog(p) = log p + p / 2 + ... equals log p in floating point.
_ASYMPTOTIC_LOG_PROBABILITY = -40
_MAX_EXPONENT = 700  # exp overflows just above 709


@functools.lru_cache(256)
def build_closed_form_location(link: Link, shift: RandomShift, eta: Expr) -> Expr | None:
    """Return eta + E[z'b], eta + log E[exp(z'b)] or eta / sqrt(1 + z'Gz); None if there is no closed form."""
    if not shift.distributions:
        return eta
    if link.name == "identity":
        return eta + shift.sum_moments(lambda distribution, z: distribution.build_expectation(z))
    if link.name == "log":
        return eta + shift.sum_moments(lambda distribution, z: distribution.build_cumulant(z))
    return eta / sym.sqrt(1 + shift.normal_variance) if link.name == "probit" and shift.is_normal else None


def require_moment(
    moment_name: str, link: Link, shift: RandomShift, inputs: ExpressionInputs, rows: np.ndarray | None = None
) -> None:
    """Raise if the marginal "mean" or "variance" is infinite under the identity or log link; `rows` labels rows."""
    for distribution, z in zip(shift.distributions, shift.z, strict=True):
        if not distribution.missing_moment_advice:
            continue
        if link.name == "log":
            moment = distribution.build_cumulant(z if moment_name == "mean" else [2 * term for term in z])
        else:
            moment = distribution.build_expectation(z) if moment_name == "mean" else distribution.build_covariance(z, z)
        if (is_infinite := ~np.isfinite(evaluate_expressions([moment], inputs)[0])).any():
            where = "" if rows is None else f" in row {rows[is_infinite].min()}"
            detail = (
                f"The marginal {moment_name}{where} does not exist under the {link.name} link, because of the effect "
                f"{distribution.effects.format_name(0)}. {distribution.missing_moment_advice}"
            )
            raise MarglikError("integral_diverges", detail, "/model/random_effects")


def compute_location(
    link: Link, shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the location and its absolute error. The location is not finite where the mean does not exist."""
    if (exact := build_closed_form_location(link, shift, _ETA)) is not None:
        value = evaluate_expressions([exact], {**inputs, _ETA: eta})[0]
        return value, _ROUNDING_ERROR * (np.abs(value) + np.abs(eta))
    if link.name == "logit" and shift.is_normal:
        return _compute_normal_logit(shift, inputs, eta)
    if link.name == "logit" and all(isinstance(distribution, Normal) for distribution in shift.distributions):
        function = functools.partial(_compute_mixture_logit, shift)
    else:
        function = functools.partial(_integrate_location, link, shift)
    value, error = map_over_predictors(
        function,
        shift,
        inputs,
        eta,
        lambda location: _INTERPOLATION_TOLERANCE / _estimate_log_tail_slope(link, location),
    )
    return value, error


def _compute_normal_logit(
    shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    value = logistic_patches.compute_marginal_logit(
        eta, evaluate_expressions([shift.normal_variance], {**inputs, _ETA: eta})[0]
    )
    return value, logistic_patches.ABSOLUTE_ERROR + logistic_patches.ABSOLUTE_ERROR / 100 * np.abs(value)


def _compute_mixture_logit(shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray) -> np.ndarray:
    """Return the location and its error. Each tail probability is the weighted sum of the components' tails."""
    mixtures = [
        (distribution, z)
        for distribution, z in zip(shift.distributions, shift.z, strict=True)
        if isinstance(distribution, Mixture)
    ]
    log_tails = np.full((2, len(eta)), -np.inf)
    for components in itertools.product(*(range(len(distribution.masses)) for distribution, _ in mixtures)):
        get_execution_context().check_cancellation()
        centre, log_mass = eta, 0.0
        for (distribution, z), k in zip(mixtures, components, strict=True):
            centre = centre + sum(distribution.points[:, k, None] * evaluate_expressions(z, inputs))
            log_mass += math.log(distribution.masses[k])
        component_logit = {_ETA: _compute_normal_logit(shift, inputs, centre)[0]}
        component_tails = evaluate_expressions([-sym.softplus(-_ETA), -sym.softplus(_ETA)], component_logit)
        log_tails = np.logaddexp(log_tails, log_mass + component_tails)
    value = log_tails[0] - log_tails[1]
    # Each of the two log tails inherits at most the components' error; the third multiple is a margin.
    return np.array([value, 3 * logistic_patches.ABSOLUTE_ERROR * (1 + (np.abs(value) + np.abs(eta)) / 100)])


def _integrate_location(link: Link, shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray) -> np.ndarray:
    """Return the location and its error, from an integral of the smaller tail probability."""
    is_upper = eta > 0
    log_tails, errors = compute_log_tails(link, shift, inputs, eta, is_upper)
    # Effects that are not centred on 0 can make the other tail the smaller.
    if (larger := np.flatnonzero(log_tails[0] > np.log(_MAX_TAIL_PROBABILITY))).size:
        is_upper[larger] ^= True
        log_tails[:, larger], errors[larger] = compute_log_tails(
            link, shift, select_rows(inputs, larger), eta[larger], is_upper[larger]
        )
    value = apply_link_to_log_tail(link, log_tails[0], is_upper)
    with np.errstate(invalid="ignore"):
        error = _MAX_ERROR_AMPLIFICATION * errors / _estimate_log_tail_slope(link, value)
        error += _ROUNDING_ERROR * np.abs(value)
    # A tail probability of exactly 0 gives an infinite location, with no error.
    return np.array([value, np.where(np.isinf(value) & (errors == 0), 0, error)])


def _estimate_log_tail_slope(link: Link, value: np.ndarray) -> np.ndarray:
    """Return the asymptotic value of |d log(smaller tail) / d location|, bounded below by 1."""
    if link.name == "logit":
        return np.ones_like(value)
    return np.maximum(np.abs(value) if link.name == "probit" else np.exp(value.clip(max=_MAX_EXPONENT)), 1)


def compute_log_tails(
    link: Link, shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray, is_upper: np.ndarray, order: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows log F, F' / F, ..., F^(order) / F, and the error of log F.

    F is E[h(eta + z'b)], or E[1 - h] where `is_upper`. The derivatives are in eta.
    """
    if link.name == "logit" and shift.is_normal:
        sign, variance = np.where(is_upper, -1.0, 1.0), evaluate_expressions([shift.normal_variance], inputs)[0]
        tails = logistic_normal.compute_lower_tail(sign * eta, variance, order)
        tails[1::2] *= sign
        return tails, logistic_normal.RELATIVE_ERROR - 4 * EPSILON * tails[0]  # the rounding error of log F < 0
    tails, errors = np.empty((order + 1, len(eta))), np.empty(len(eta))
    for side in np.unique(is_upper).tolist():
        rows, log_tail = np.flatnonzero(is_upper == side), link.log_complement if side else link.log_inverse
        side_inputs = {**select_rows(inputs, rows), _ETA: eta[rows]}
        log_function, layers, ratios = _build_tail_integrand(link, shift, side, order)
        result = integrate_expectation(log_function, layers, side_inputs, ratios, has_reliable_curvature=True)
        has_failed = ~(result.errors < 1) | np.isinf(result.log_values)
        is_zero = has_failed & (evaluate_expressions([log_tail(_ETA)], side_inputs)[0] < _UNDERFLOW_LOG_PROBABILITY)
        tails[0, rows], tails[1:, rows] = np.where(is_zero, -np.inf, result.log_values), result.averages
        errors[rows] = np.where(is_zero, 0, np.where(has_failed, np.inf, result.errors))
    return tails, errors


@functools.lru_cache(256)
def _build_tail_integrand(
    link: Link, shift: RandomShift, is_upper: bool, order: int
) -> tuple[Expr, tuple[Layer, ...], list[Expr]]:
    """Return log f for the conditional tail f, the layers, and the ratios f^(k) / f for k = 1 to `order`."""
    builder = LayerBuilder()
    log_function = (link.log_complement if is_upper else link.log_inverse)(_ETA + builder.add_shift(shift))
    ratios = [differentiate_by(log_function, _ETA)][:order]
    while len(ratios) < order:
        ratios.append(differentiate_by(ratios[-1], _ETA) + ratios[-1] * ratios[0])
    return log_function, builder.build_layers(Shape.CONCAVE), ratios


def apply_link_to_log_tail(link: Link, log_tail: np.ndarray, is_upper: np.ndarray) -> np.ndarray:
    """Return link(p), where `log_tail` is log p, or log(1 - p) where `is_upper`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_complement = np.log1p(-np.exp(log_tail))
        if link.name == "cloglog":
            lower = np.where(log_tail < _ASYMPTOTIC_LOG_PROBABILITY, log_tail, np.log(-log_complement))
            return np.where(is_upper, np.log(-log_tail), lower)
        lower = log_tail - log_complement if link.name == "logit" else special.ndtri_exp(log_tail)
    return np.where(is_upper, -lower, lower)
