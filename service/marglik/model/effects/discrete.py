"""Discrete effects, and mixtures of normal components with given centres and a common covariance."""

import functools
from collections.abc import Sequence

import numpy as np

from marglik.errors import MarglikError
from marglik.language.spec import EffectLaw
from marglik.model.effects.base import RandomEffectDistribution, RandomEffectTerms
from marglik.model.effects.normal import Normal
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr
from marglik.quadrature.integrand import Layer, Shape


class Discrete(RandomEffectDistribution):
    """P(b = points[:, k]) = masses[k]. The coordinates are the effects themselves."""

    def __init__(self, effects: RandomEffectTerms, spec: EffectLaw) -> None:
        super().__init__(effects, spec)
        points, masses = np.array(spec.points, np.float64).T, np.array(spec.probabilities, np.float64)
        if len(points) != len(effects.terms):
            raise MarglikError(
                "invalid_request",
                f"Each of the points for {effects.group} needs {len(effects.terms)} values, "
                f"for the effects {', '.join(effects.terms)}; they have {len(points)}.",
                "/model/random_effects",
            )
        self.points, self.masses = points[:, masses > 0], masses[masses > 0] / masses.sum()

    def build_layers(self, first: int) -> list[Layer]:
        coordinates = tuple(range(first, first + len(self.points)))
        return [Layer(coordinates, Shape.GENERAL, points=self.points, masses=self.masses)]

    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        return list(coordinates)

    def build_expectation(self, z: Sequence[Expr]) -> Expr:
        return _build_dot_product(z, self.points @ self.masses)

    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        # The covariance matrix is R'R. A sum of products of R z and R w keeps a variance non-negative.
        centred = self.points.T - self.points @ self.masses
        factor = np.linalg.qr(centred * np.sqrt(self.masses)[:, None], "r")
        return sym.sum_terms(_build_dot_product(z, row) * _build_dot_product(w, row) for row in factor)

    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        log_terms = [
            _build_dot_product(z, point) + np.log(mass) for point, mass in zip(self.points.T, self.masses, strict=True)
        ]
        # Log-sum-exp. The result does not depend on the shift, so the shift needs no derivative.
        largest = sym.stop_gradient(functools.reduce(sym.maximum, log_terms))
        return largest + sym.log(sym.sum_terms(sym.exp(value - largest) for value in log_terms))


class Mixture(Discrete, Normal):
    """b = c + L u, the sum of an independent discrete centre c and a normal deviation."""

    def build_layers(self, first: int) -> list[Layer]:
        return [*Discrete.build_layers(self, first), *Normal.build_layers(self, first + len(self.points))]

    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        return [
            centre + deviation
            for centre, deviation in zip(coordinates, self.build_deviations(coordinates), strict=False)
        ]

    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        return Discrete.build_covariance(self, z, w) + Normal.build_covariance(self, z, w)

    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        return Discrete.build_cumulant(self, z) + Normal.build_cumulant(self, z)

    build_cross_cumulant = RandomEffectDistribution.build_cross_cumulant


def _build_dot_product(z: Sequence[Expr], point: np.ndarray) -> Expr:
    return sym.sum_terms(a * b for a, b in zip(z, point.tolist(), strict=True))
