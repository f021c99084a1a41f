"""Multivariate normal effects."""

import itertools
from collections.abc import Sequence

from marglik.language.spec import EffectLaw
from marglik.model.effects.base import RandomEffectDistribution, RandomEffectTerms
from marglik.model.naming import ParameterMatcher, build_safe_sqrt
from marglik.model.parameter import Parameter, declare_correlation, declare_standard_deviation
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import ONE, ZERO, Expr, symbol
from marglik.quadrature.integrand import Layer, Shape

# A squared pivot is 1 less a sum of squares of at most 1, so a value of a few machine epsilons is rounding error.
_ZERO_PIVOT = 1e-15


class Normal(RandomEffectDistribution):
    """b = L u, where u is standard normal and L is the block-diagonal Cholesky factor of the covariance matrix G.

    The likelihood does not invert L, so a variance of 0 and a correlation of 1 need no special case.
    """

    def __init__(self, effects: RandomEffectTerms, spec: EffectLaw) -> None:
        super().__init__(effects, spec)
        name = effects.format_name
        self.sds = [
            declare_standard_deviation(f"sd({name(t)})", f"The standard deviation of the effect {name(t)}.")
            for t in range(len(effects.terms))
        ]
        self.correlations: dict[tuple[int, int], Parameter] = {
            (a, b): declare_correlation(
                f"cor({name(a, b)})", f"The correlation of the effects {name(a)} and {name(b)}."
            )
            for block in effects.blocks
            for a, b in itertools.combinations(block, 2)
        }
        self.parameters = (*self.sds, *self.correlations.values())
        # The symbols of L's entries, by row and column.
        self.factor = {
            (i, j): symbol("factor", effects.group, i, j)
            for block in effects.blocks
            for i in block
            for j in block
            if j <= i
        }

    @property
    def internal_symbols(self) -> list[Expr]:
        return list(self.factor.values())

    def match_parameters(self, matcher: ParameterMatcher) -> list[Expr]:
        return self.build_cholesky_factor(*self.match_covariance_parameters(matcher))

    def match_covariance_parameters(self, matcher: ParameterMatcher) -> tuple[list[Expr], dict[tuple[int, int], Expr]]:
        """Return the sds, and the correlations by pair of terms, as expressions of the request's parameters."""
        sds = [matcher.match_parameter(sd) for sd in self.sds]
        return sds, {
            (a, b): matcher.match_correlation(parameter, f"cor({self.effects.format_name(b, a)})", sds[a] * sds[b])
            for (a, b), parameter in self.correlations.items()
        }

    def build_cholesky_factor(self, sds: list[Expr], correlations: dict[tuple[int, int], Expr]) -> list[Expr]:
        """Return the entries of L = diag(sds) chol(correlations). Below a zero pivot, a column is set to 0."""
        lower: dict[tuple[int, int], Expr] = {}
        for i, j in self.factor:
            remainder = ONE if i == j else correlations[j, i]
            remainder -= sym.sum_terms(lower[i, k] * lower[j, k] for k in range(j) if (j, k) in lower)
            if i == j:
                lower[i, j] = ONE if remainder is ONE else build_safe_sqrt(remainder, _ZERO_PIVOT)
            else:
                lower[i, j] = remainder if lower[j, j] is ONE else sym.where(lower[j, j], remainder / lower[j, j], 0)
        return [sds[i] * entry for (i, _), entry in lower.items()]

    def build_layers(self, first: int) -> list[Layer]:
        return [Layer(tuple(range(first, first + len(self.sds))), Shape.QUADRATIC)]

    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        return self.build_deviations(coordinates)

    def build_deviations(self, coordinates: Sequence[Expr]) -> list[Expr]:
        """Return L u, where u is the trailing part of `coordinates`."""
        u = coordinates[-len(self.sds) :]
        return [sym.sum_terms(self.factor.get((i, j), ZERO) * u[j] for j in range(i + 1)) for i in range(len(u))]

    def build_variance(self, z: Sequence[Expr]) -> Expr:
        """z' L L' z"""
        return Normal.build_covariance(self, z, z)

    def build_loadings(self, z: Sequence[Expr]) -> list[Expr]:
        """L' z"""
        return [sym.sum_terms(self.factor.get((i, j), ZERO) * z[i] for i in range(len(z))) for j in range(len(z))]

    def build_expectation(self, z: Sequence[Expr]) -> Expr:
        return ZERO

    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        return sym.sum_terms(a * b for a, b in zip(self.build_loadings(z), self.build_loadings(w), strict=True))

    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        return 0.5 * self.build_variance(z)

    def build_cross_cumulant(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        return Normal.build_covariance(self, z, w)

    def build_log_density(self, deviations: dict[int, Expr]) -> Expr:
        """Return -|u|^2 / 2 - log |det L| for L u = `deviations`, which must cover whole blocks of terms."""
        u: dict[int, Expr] = {}
        for i, deviation in deviations.items():
            remainder = deviation - sym.sum_terms(self.factor.get((i, j), ZERO) * u[j] for j in u)
            u[i] = remainder * (1 / self.factor[i, i])
        return -sym.sum_terms(0.5 * (u[i] * u[i]) + sym.log(sym.absolute(self.factor[i, i])) for i in u)
