"""Inverts the marginal mean: solves E[h(delta + z'b)] = h(eta) for delta, where h is a bounded inverse link.

The equation is solved on the log of the smaller tail, which keeps its relative accuracy: log F(delta, v) = t(eta),
with F = E[h] and t = log h where eta <= 0, and F = E[1 - h] and t = log(1 - h) elsewhere. v is the variance of the
normal part of z'b. The model is that of Heagerty (1999).
"""

import functools
from typing import NamedTuple

import numpy as np

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.model.links import Link
from marglik.model.marginalized.location import compute_log_tails
from marglik.model.marginalized.shift import RandomShift, map_over_predictors
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import symbol
from marglik.quadrature.expectations.adaptive import ExpressionInputs, select_rows

_ETA = symbol("column", "marginalized", "eta")
# The starting point is eta sqrt(1 + c v) - E[z'b], where c is the reciprocal of the variance of a normal distribution
# function that approximates h. For the logit, c = (16 sqrt(3) / (15 pi))^2 (Zeger, Liang and Albert 1988); for the
# cloglog, c is about 6 / pi^2, the reciprocal of the Gumbel variance. Only the iteration count depends on c.
_ATTENUATION = {"logit": 0.346, "probit": 1.0, "cloglog": 0.6}
# The relative error allowed in log F and in an interpolated coefficient: a thousandth of the default tolerance for
# a subject's log likelihood, which sums over rows.
_TOLERANCE = 1e-11
# The error after a Halley step is about the cube of the step, but the derivatives are evaluated before the step, and
# their error is about the step itself.
_STEP_TOLERANCE = 1e-8
# Heuristic safeguards, which affect only the iteration count. A step is at most this multiple of 1 + |delta|, and
# Halley's correction changes the Newton step by at most this factor.
_MAX_RELATIVE_STEP, _MAX_HALLEY_FACTOR = 4, 2
# Several times the 53 bisections that exhaust the precision of a float.
_MAX_ITERATIONS = 200


class TaylorCoefficients(NamedTuple):
    """delta in each row, with its partial derivatives in eta (e) and in the normal variance (v)."""

    value: np.ndarray
    d_e: np.ndarray
    d_v: np.ndarray
    d_ee: np.ndarray
    d_ev: np.ndarray
    d_vv: np.ndarray


def solve_conditional_predictor(
    link: Link, shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray
) -> TaylorCoefficients:
    """Return delta for each marginal predictor in `eta`, or raise `tolerance_not_met`."""
    compute_coefficients = functools.partial(_compute_taylor_coefficients, link, shift)
    *coefficients, _ = map_over_predictors(
        compute_coefficients, shift, inputs, eta, lambda value: _TOLERANCE * (1 + np.abs(value))
    )
    if not (is_solved := np.isfinite(sum(coefficients))).all():
        detail = (
            f"No conditional predictor was found where the marginal one is {eta[~is_solved][0]:g}: the mean there "
            "is too near 0 or 1, or too flat in the predictor. Check the parameters."
        )
        raise MarglikError("tolerance_not_met", detail, "/parameters")
    return TaylorCoefficients(*coefficients)


def _compute_taylor_coefficients(
    link: Link, shift: RandomShift, inputs: ExpressionInputs, eta: np.ndarray
) -> np.ndarray:
    """Return the rows of `TaylorCoefficients`, NaN where no root was found, and a last row of zeros as their error."""
    log_tail = sym.where(sym.less(0, _ETA), link.log_complement(_ETA), link.log_inverse(_ETA))
    slope = differentiate_by(log_tail, _ETA)
    target, target_slope, target_curvature = evaluate_expressions(
        [log_tail, slope, differentiate_by(slope, _ETA)], {_ETA: eta}
    )
    start = _ETA * sym.sqrt(1 + _ATTENUATION[link.name] * shift.normal_variance)
    start -= shift.sum_moments(lambda distribution, z: distribution.build_expectation(z))
    inputs = {**inputs, _ETA: eta}
    inputs = {key: inputs[key] for key in sym.find_symbols(start, *(term for z in shift.z for term in z))}
    initial = evaluate_expressions([start], inputs)[0]
    root, (_, r1, r2, r3, r4) = _solve_halley(link, shift, inputs, initial, target, eta > 0)

    # Implicit differentiation of log F(delta, v) = t(eta), with r_k = (d^k F / d delta^k) / F. F is a convolution
    # with a normal density, so it satisfies the heat equation dF/dv = (d^2 F / d delta^2) / 2.
    with np.errstate(all="ignore"):
        curvature, mixed = r2 - r1 * r1, 0.5 * (r3 - r1 * r2)  # of log F: in delta twice, and in delta and v
        d_e, d_v = target_slope / r1, -0.5 * r2 / r1
        d_ee, d_ev = (target_curvature - curvature * d_e**2) / r1, -(curvature * d_v + mixed) * d_e / r1
        d_vv = -(curvature * d_v**2 + 2 * mixed * d_v + 0.25 * (r4 - r2 * r2)) / r1
    return np.array([root, d_e, d_v, d_ee, d_ev, d_vv, np.zeros(len(root))])


def _solve_halley(
    link: Link, shift: RandomShift, inputs: ExpressionInputs, root: np.ndarray, target: np.ndarray, is_upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve g = log F - target = 0 from the initial `root`, which is overwritten.

    Halley's method, x <- x - (g / g') / (1 - g g'' / (2 g'^2)), falls back to bisection when it leaves the bracket.
    Returns the root, NaN where none was found, and `compute_log_tails` to order 4 at the last iterate.
    """
    tails, active = np.empty((5, len(root))), np.arange(len(root))
    low, high = np.full(len(root), -np.inf), np.full(len(root), np.inf)
    if not np.isfinite(target).all():
        return np.where(np.isfinite(target), root, np.nan), np.ones_like(tails)
    if link.name == "logit" and shift.is_normal:
        # By symmetry the root has the sign of eta. The logistic-normal series is valid only on that side.
        low[is_upper], high[~is_upper] = 0.0, 0.0
    for _ in range(_MAX_ITERATIONS):
        get_execution_context().check_cancellation()
        x, side = root[active], is_upper[active]
        current, errors = compute_log_tails(link, shift, select_rows(inputs, active), x, side, order=4)
        tails[:, active], residual = current, current[0] - target[active]
        is_above = (residual > 0) != side
        low[active], high[active] = a, b = np.where(is_above, low[active], x), np.where(is_above, x, high[active])
        with np.errstate(all="ignore"):
            step = -residual / current[1]
            correction = 1 + 0.5 * step * (current[2] / current[1] - current[1])
            step /= correction.clip(1 / _MAX_HALLEY_FACTOR, _MAX_HALLEY_FACTOR)
            max_step = _MAX_RELATIVE_STEP * (1 + np.abs(x))
            is_accepted = (a <= x + step) & (x + step <= b) & (np.abs(step) < max_step)
            fallback = np.where(np.isinf(b - a), x + np.where(is_above, -max_step, max_step), 0.5 * (a + b))
            has_converged = (is_accepted & (np.abs(step) < _STEP_TOLERANCE)) | (np.abs(residual) <= errors)
        root[active] = np.where(is_accepted, x + step, np.where(has_converged, x, fallback))
        root[active[has_converged & ~(errors < _TOLERANCE * np.maximum(1, -target[active]))]] = np.nan
        if not (active := active[~has_converged]).size:
            break
    root[active] = np.nan
    return root, tails
