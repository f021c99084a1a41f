"""Link functions, and a row's linear predictor as an expression."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr

type ExpressionFunction = Callable[[Expr], Expr]

# The variances of the distributions whose distribution function is the inverse link: logistic, normal and Gumbel.
LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}
# The start is furthest from the root at p = 1/2, where it is -1.18, and convergence is quadratic.
_QUANTILE_NEWTON_STEPS = 7


@dataclass(frozen=True)
class Link:
    name: str
    forward: ExpressionFunction  # mean -> linear predictor
    inverse: ExpressionFunction
    # log(mean) and log(1 - mean) from the predictor, accurate where the mean rounds to 0 or 1.
    log_inverse: ExpressionFunction
    log_complement: ExpressionFunction


def _build_normal_quantile(p: Expr) -> Expr:
    """Return the normal quantile by Newton's method on log Phi, which is concave: the iterates rise to the root."""
    target = sym.log(sym.minimum(p, 1 - p))
    x = -sym.sqrt(-2 * target)
    for _ in range(_QUANTILE_NEWTON_STEPS):
        x = x - (sym.log_ndtr(x) - target) / sym.apply_operation("mills", x)
    return sym.where(sym.less(0.5, p), -x, x)


def _build_log_abs(value: Expr) -> Expr:
    """Return log |value|, expanded over products and quotients."""
    match value.op, value.args:
        case "exp", (exponent,):
            return exponent
        case "negate", (operand,):
            return _build_log_abs(operand)
        case "multiply", (left, right) if left is not right:
            return _build_log_abs(left) + _build_log_abs(right)
        case "divide", (numerator, denominator):
            return _build_log_abs(numerator) - _build_log_abs(denominator)
    return sym.log(sym.absolute(value))


LINKS = {
    link.name: link
    for link in [
        Link("identity", lambda mean: mean, lambda eta: eta, sym.log, lambda eta: sym.log1p(-eta)),
        Link("log", sym.log, sym.exp, lambda eta: eta, lambda eta: sym.log(-sym.expm1(eta))),
        Link(
            "logit",
            lambda p: sym.log(p) - sym.log1p(-p),
            sym.logistic,
            lambda eta: -sym.softplus(-eta),
            lambda eta: -sym.softplus(eta),
        ),
        Link(
            "probit",
            _build_normal_quantile,
            lambda eta: sym.exp(sym.log_ndtr(eta)),
            sym.log_ndtr,
            lambda eta: sym.log_ndtr(-eta),
        ),
        Link(
            "cloglog",
            lambda p: sym.log(-sym.log1p(-p)),
            lambda eta: sym.exp(sym.log_gumbel(eta)),
            sym.log_gumbel,
            lambda eta: -sym.exp(eta),
        ),
    ]
}


@dataclass(frozen=True)
class SymbolicPredictor:
    """eta = fixed + random, for one row given the effects. A nonlinear mean is `random` under the identity link."""

    link: Link
    fixed: Expr
    random: Expr

    @property
    def eta(self) -> Expr:
        return self.fixed + self.random

    @property
    def mean(self) -> Expr:
        return self.link.inverse(self.eta)

    @property
    def log_mean(self) -> Expr:
        return self.link.log_inverse(self.eta)

    @property
    def log_abs_mean(self) -> Expr:
        """log |mean|, which stays finite where an exponential factor of the mean underflows."""
        return _build_log_abs(self.eta) if self.link.name == "identity" else self.log_mean

    @property
    def log_complement(self) -> Expr:
        return self.link.log_complement(self.eta)

    # The two methods below subtract from `fixed` before adding `random`. The rounding error of a large `fixed` is
    # then the same at every quadrature node.
    def build_difference(self, value: Expr) -> Expr:
        """Return mean - `value`."""
        return self.fixed - value + self.random if self.link.name == "identity" else self.mean - value

    def build_log_ratio(self, log_value: Expr) -> Expr:
        """Return log(mean) - `log_value`."""
        return self.fixed - log_value + self.random if self.link.name == "log" else self.log_mean - log_value
