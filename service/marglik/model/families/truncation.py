"""Normal responses that are known to lie beyond a limit: methods M2 and M4 of Beal (2001).

With z the standardised response and a < z the standardised limit,

    M2, an observed response:  phi(z) / Phi(-a)
    M4, one censored below z:  (Phi(z) - Phi(a)) / Phi(-a)

Beal, "Ways to fit a PK model with some data below the quantification limit", J Pharmacokinet Pharmacodyn 28, 481-504.
"""

import math

from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr

LIMIT = sym.symbol("column", "response", "limit")
_MAX_CDF_ARGUMENT = 30  # above it, log Phi is 0 to within 1e-197
_MAX_RESIDUAL = 1e150  # the square of a larger one may overflow, as at a mean of 0 under proportional error


def build_log_cdf(z: Expr) -> Expr:
    """Return log Phi(z), with derivatives of 0, not NaN, at z = +inf."""
    return sym.where(sym.less(_MAX_CDF_ARGUMENT, z), 0, sym.log_ndtr(z))


def truncate_log_density(log_density: Expr, limit: Expr) -> Expr:
    """Return the log density under M2. A log density of -inf stays -inf."""
    return sym.where(sym.less(-math.inf, log_density), log_density - build_log_cdf(-limit), log_density)


def truncate_log_probability(z: Expr, limit: Expr) -> Expr:
    """Return the log probability under M4. The difference is taken in z's tail, where both terms are accurate."""
    log_above = build_log_cdf(-limit)
    log_below = build_log_cdf(z)
    in_lower_tail = log_below + sym.log(-sym.expm1(build_log_cdf(limit) - log_below)) - log_above
    in_upper_tail = sym.log(-sym.expm1(build_log_cdf(-z) - log_above))
    value = sym.where(sym.less(z, 0), in_lower_tail, in_upper_tail)
    return sym.where(sym.less(_MAX_RESIDUAL, z), 0, sym.where(sym.less(z, -_MAX_RESIDUAL), -math.inf, value))
