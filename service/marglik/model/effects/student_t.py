"""A scaled Student t effect."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from marglik.language.spec import EffectLaw
from marglik.model.effects.base import RandomEffectDistribution, RandomEffectTerms
from marglik.model.families.expressions import HALF_LOG_2PI
from marglik.model.parameter import Parameter, declare_standard_deviation
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr
from marglik.quadrature.integrand import Layer, Shape, make_node_symbol

# P(|t| > x) is of order x^-df. At the largest float that is 1e-31 for this df, but already 1e-3 for df = 0.01.
_MIN_DEGREES_OF_FREEDOM = 0.1


class StudentT(RandomEffectDistribution):
    """b = scale * t, where the coordinate t has Student's distribution with `df` degrees of freedom."""

    is_univariate = True
    missing_moment_advice = (
        "Student's t has a mean for df above 1 and a variance for df above 2, and its exponential has neither. "
        "Raise df, or use a normal mixture."
    )

    def __init__(self, effects: RandomEffectTerms, spec: EffectLaw) -> None:
        super().__init__(effects, spec)
        self.scale = declare_standard_deviation(
            f"scale({effects.format_name(0)})", "The effect is this times Student's t."
        )
        self.df = Parameter(
            f"df({effects.format_name(0)})",
            "The degrees of freedom.",
            "positive",
            _MIN_DEGREES_OF_FREEDOM,
            divergence_advice="The effects have no heavier tails than normal ones; use the normal distribution.",
        )
        self.parameters = (self.scale, self.df)

    def build_layers(self, first: int) -> list[Layer]:
        df, t = self.df.symbol, make_node_symbol(first)
        # log(Gamma((df + 1) / 2) / (Gamma(df / 2) sqrt(df / 2))), in Stirling's form to avoid cancellation.
        log_gamma_ratio = sym.stirling(0.5 * (df + 1)) - sym.stirling(0.5 * df) + 0.5 * (df * sym.log1p(1 / df) - 1)
        log_prior = log_gamma_ratio - HALF_LOG_2PI - 0.5 * (df + 1) * sym.log1p(t * t / df)
        return [Layer((first,), Shape.GENERAL, log_prior, is_heavy_tailed=True)]

    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        return [self.scale.symbol * coordinates[0]]

    def build_expectation(self, z: Sequence[Expr]) -> Expr:
        return sym.where(z[0] * self.scale.symbol, sym.where(sym.less(1, self.df.symbol), 0, math.inf), 0)

    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        df, scale_product = self.df.symbol, z[0] * w[0] * self.scale.symbol**2
        return sym.where(scale_product, sym.where(sym.less(2, df), scale_product * df / (df - 2), math.inf), 0)

    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        return sym.where(z[0] * self.scale.symbol, math.inf, 0)

    def compute_quantiles(self, probabilities: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
        return special.stdtrit(inputs[self.df.symbol], probabilities)
