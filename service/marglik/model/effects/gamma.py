"""The logarithm of a gamma variable: a frailty that multiplies a rate."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from marglik.language.spec import EffectLaw
from marglik.model.effects.base import RandomEffectDistribution, RandomEffectTerms
from marglik.model.families.expressions import build_log_gamma_density
from marglik.model.naming import ParameterMatcher
from marglik.model.parameter import declare_positive
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr
from marglik.quadrature.integrand import Layer, Shape, make_node_symbol

# Below this log quantile, P(U < u) = u^shape / Gamma(shape + 1) has a relative error under u = 4e-18.
_ASYMPTOTIC_LOG_QUANTILE = -40


class LogGamma(RandomEffectDistribution):
    """b = log U with U ~ Gamma(shape, rate), written as b = log(shape / rate) + u / sqrt(shape).

    The coordinate u tends to a standard normal variable as the shape grows. The moments E[b] = digamma(shape) -
    log(rate) and Var[b] = trigamma(shape) are computed from the derivatives of Stirling's remainder.
    """

    is_univariate = True
    missing_moment_advice = "The power -k of a gamma variable has a mean only if the shape is above k. Raise the shape."

    def __init__(self, effects: RandomEffectTerms, spec: EffectLaw) -> None:
        super().__init__(effects, spec)
        self.shape = declare_positive(
            f"shape({effects.format_name(0)})",
            "The shape of the gamma variable.",
            "The groups do not differ; under the normal distribution that is an sd of 0.",
        )
        self.rate = declare_positive(f"rate({effects.format_name(0)})", "Its rate; left out, it equals the shape.")
        self.parameters = (self.shape, self.rate)

    def match_parameters(self, matcher: ParameterMatcher) -> list[Expr]:
        shape = matcher.match_parameter(self.shape)
        return [shape, matcher.match_parameter(self.rate) if matcher.has_parameter(self.rate.name) else shape]

    def build_layers(self, first: int) -> list[Layer]:
        shape = self.shape.symbol
        log_prior = build_log_gamma_density(make_node_symbol(first) / sym.sqrt(shape), shape) - 0.5 * sym.log(shape)
        return [Layer((first,), Shape.CONCAVE, log_prior)]

    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        shape = self.shape.symbol
        return [sym.log(shape / self.rate.symbol) + coordinates[0] / sym.sqrt(shape)]

    def build_expectation(self, z: Sequence[Expr]) -> Expr:
        shape = self.shape.symbol
        return z[0] * (sym.log(shape / self.rate.symbol) - 0.5 / shape + sym.apply_operation("stirling_slope", shape))

    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        shape = self.shape.symbol
        return z[0] * w[0] * ((1 + 0.5 / shape) / shape + sym.apply_operation("stirling_curvature", shape))

    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        """log(Gamma(shape + z) / Gamma(shape) / rate^z), in Stirling's form to avoid cancellation."""
        shape, power = self.shape.symbol, z[0]
        remainders = sym.stirling(shape + power) - sym.stirling(shape)
        log_gamma_ratio = (shape + power - 0.5) * sym.log1p(power / shape) - power + remainders
        return sym.where(
            sym.less(0, shape + power), log_gamma_ratio + power * sym.log(shape / self.rate.symbol), math.inf
        )

    def compute_quantiles(self, probabilities: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
        shape = float(inputs[self.shape.symbol])
        # At a small shape the quantile of U underflows, so its log comes from the asymptotic form.
        asymptotic = (np.log(probabilities) + special.gammaln(shape + 1)) / shape
        exact = np.log(special.gammaincinv(shape, probabilities).clip(min=1e-300))
        log_quantiles = np.where(asymptotic < _ASYMPTOTIC_LOG_QUANTILE, asymptotic, exact)
        return (log_quantiles - math.log(shape)) * math.sqrt(shape)
