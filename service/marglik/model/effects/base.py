"""The interface of a distribution of random effects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from marglik.language.spec import EffectLaw
from marglik.model.naming import ParameterMatcher
from marglik.model.parameter import Parameter
from marglik.numerics.symbolic import Expr
from marglik.quadrature.integrand import Layer, make_node_symbol


@dataclass(frozen=True)
class RandomEffectTerms:
    """The random terms of one grouping."""

    group: str
    terms: tuple[str, ...]
    blocks: tuple[tuple[int, ...], ...]  # the indices of each set of correlated terms

    def format_name(self, *terms: int) -> str:
        """Return the part of a parameter's name that identifies these `terms`, such as "1,time|id"."""
        return f"{','.join(self.terms[t] for t in terms)}|{self.group}"


class RandomEffectDistribution(ABC):
    """Effects b as an affine function of integration coordinates, which are standardised or lie on given points."""

    is_univariate: ClassVar[bool] = False  # it takes exactly one effect
    missing_moment_advice: ClassVar[str] = ""  # non-empty if a moment can be infinite: when, and the remedy
    parameters: tuple[Parameter, ...] = ()  # under the names that a request uses

    def __init__(self, effects: RandomEffectTerms, spec: EffectLaw) -> None:
        self.effects, self.spec = effects, spec

    @property
    def internal_symbols(self) -> list[Expr]:
        """The symbols that `build_effects` and the layers' priors read."""
        return [parameter.symbol for parameter in self.parameters]

    def match_parameters(self, matcher: ParameterMatcher) -> list[Expr]:
        """Return each of `internal_symbols` as an expression of the request's parameters."""
        return [matcher.match_parameter(parameter) for parameter in self.parameters]

    @abstractmethod
    def build_layers(self, first: int) -> list[Layer]:
        """Return the layers of its coordinates, numbered from `first`. A layer's shape is that of its log prior."""

    @abstractmethod
    def build_effects(self, coordinates: Sequence[Expr]) -> list[Expr]:
        """Return each effect as an expression of `coordinates`."""

    # The moments of z'b and w'b. A moment that does not exist evaluates to a non-finite value.
    @abstractmethod
    def build_expectation(self, z: Sequence[Expr]) -> Expr:
        """E[z'b]"""

    @abstractmethod
    def build_covariance(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        """Cov[z'b, w'b]"""

    @abstractmethod
    def build_cumulant(self, z: Sequence[Expr]) -> Expr:
        """log E[exp(z'b)]"""

    def build_cross_cumulant(self, z: Sequence[Expr], w: Sequence[Expr]) -> Expr:
        """log(E[exp(z'b + w'b)] / (E[exp(z'b)] E[exp(w'b)]))"""
        joint = self.build_cumulant([a + b for a, b in zip(z, w, strict=True)])
        return joint - self.build_cumulant(z) - self.build_cumulant(w)

    def compute_quantiles(self, probabilities: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]) -> np.ndarray:
        """Return the quantiles of one continuous coordinate; by default it is standard normal."""
        return special.ndtri(probabilities)

    @property
    def coordinate_count(self) -> int:
        return sum(len(layer.coordinates) for layer in self.build_layers(0))

    def build_effects_from(self, first: int) -> list[Expr]:
        """Return the effects in the coordinates numbered from `first`."""
        return self.build_effects([make_node_symbol(first + c) for c in range(self.coordinate_count)])
