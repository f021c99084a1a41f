"""The error of the trapezoid rule, estimated from its own nodes.

By Poisson's summation formula, the rule with step h has an error of about 2 |F(2π/h)|, where F is the integrand's
Fourier transform (Trefethen and Weideman 2014). The alternating sum h Σ (-1)^k f(x_k) measures 2 F(π/h), which is the
error of step 2h. We extrapolate from one to the other:

    error(h) = 2 * max(exp(-spectral_decay / sqrt(c)), min_error_ratio) * error(2h),

where c is the largest curvature, 2 g(x) - g(x - h) - g(x + h), at a node of significant weight.
"""

import math

from marglik.numerics.compiled import inline
from marglik.numerics.lanes import Lanes, select, vector_min
from marglik.quadrature.rules.error_budget import MAX_PLANNING_TOLERANCE
from marglik.quadrature.rules.state import GENERAL

# The logistic step 1 / (1 + exp(-a x)) has poles at ±iπ/a, so F(2π/h) / F(π/h) is about exp(-π² / (a h)). Its largest
# curvature is c = (a h)² / 4, which makes that ratio exp(-(π²/2) / sqrt(c)). This is π²/2, rounded down.
SPECTRAL_DECAY = 4.9

# Values of `min_error_ratio`. Heuristic: a smaller one saves nodes, and relies more on the curvature.
_RATIO_WITH_KINKS = 1.0
_RATIO_UNRELIABLE_CURVATURE = 0.15
_RATIO_NOT_CONCAVE = 1e-2
_RATIO_CONCAVE = 1e-4
_MAX_EXPONENT = 9.3  # exp(-9.3) is below all of those, so the exponential need not be computed beyond it

_EXTRAPOLATION_SAFETY = 2
_MOMENT_WEIGHT = 0.25  # heuristic: a larger one is safer against an unlucky phase, and costs nodes
_CURVATURE_RAMP = 1.3  # heuristic: curvature counts fully in the top 1 - 1 / 1.3 = 23% of the range above the cutoff
_INITIAL_STEP_SAFETY = 30  # heuristic: a larger one costs nodes, and a smaller one repeats the rule more often


def select_min_error_ratio(shape: int, has_kinks: bool, has_reliable_curvature: bool) -> float:
    if has_kinks:
        return _RATIO_WITH_KINKS
    if not has_reliable_curvature:
        return _RATIO_UNRELIABLE_CURVATURE
    return _RATIO_NOT_CONCAVE if shape == GENERAL else _RATIO_CONCAVE


@inline
def estimate_nyquist_amplitude(alternating_sum: float, alternating_moment: float) -> float:
    """Estimate 2 |F(π/h)| / h from Σ (-1)^k f_k and Σ (-1)^k (k - mean) f_k.

    The first sum is only the real part, which vanishes for some offsets of the grid. The second is out of phase.
    """
    return abs(alternating_sum) + _MOMENT_WEIGHT * abs(alternating_moment)


@inline
def weight_curvature(curvature: Lanes, relative_log_value: Lanes, log_tail_cutoff: float) -> Lanes:
    """Scale `curvature` by a weight that falls linearly to 0 as `relative_log_value` falls to -log_tail_cutoff."""
    weight = vector_min(_CURVATURE_RAMP + relative_log_value * (_CURVATURE_RAMP / log_tail_cutoff), 1.0)
    return select(relative_log_value > -log_tail_cutoff, curvature * weight, 0.0)


@inline
def compute_extrapolation_factor(max_curvature: float, spectral_decay: float, min_error_ratio: float) -> float:
    """Return the estimate of error(h) / error(2h)."""
    if _MAX_EXPONENT**2 * max_curvature < spectral_decay**2:
        return _EXTRAPOLATION_SAFETY * min_error_ratio
    return _EXTRAPOLATION_SAFETY * max(math.exp(-spectral_decay / math.sqrt(max_curvature)), min_error_ratio)


@inline
def compute_log_precision(tolerance: float) -> float:
    """Return L, such that an initial step aims at an error of exp(-L)."""
    return math.log(_INITIAL_STEP_SAFETY / min(tolerance, MAX_PLANNING_TOLERANCE))


@inline
def compute_initial_step(tolerance: float, min_error_ratio: float) -> float:
    """Return the step h, in standard deviations, at which the estimate for a normal integrand meets `tolerance`.

    There F(π/h) = exp(-π² / (2h²)) and c = h², so h must satisfy both

        π² / (2h²) + SPECTRAL_DECAY / h >= L    and    π² / (2h²) - log(min_error_ratio) >= L.
    """
    precision = compute_log_precision(tolerance)
    step = (math.sqrt(SPECTRAL_DECAY**2 + 2 * math.pi**2 * precision) + SPECTRAL_DECAY) / (2 * precision)
    return min(step, math.pi / math.sqrt(2 * max(precision + math.log(min_error_ratio), 1.0)))
