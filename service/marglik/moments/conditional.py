"""The properties of a family's conditional mean and variance that the closed forms require.

They follow from the family's declared functions and traits. A family that lacks them takes the general path.
"""

import functools
from dataclasses import dataclass

import numpy as np

from marglik.model.families import Family
from marglik.model.links import LINKS, SymbolicPredictor
from marglik.model.model import Model
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import ZERO, Expr, symbol
from marglik.quadrature.expectations.adaptive import ExpressionInputs

_LOCATION = symbol("column", "conditional", "location")
# Inside every family's range. The third is twice the second, so a variance c mean^2 scales without rounding.
_TEST_LOCATIONS = np.array([0.0, 0.25, 0.5])


@functools.lru_cache(256)
def has_link_mean(family: Family) -> bool:
    """Return True if E[Y | b] = h(eta + mean_shift), where h is the inverse link and only the log link has a shift."""
    predictor = SymbolicPredictor(family.link, _LOCATION, ZERO)
    mean = family.build_mean(predictor)
    if family.mean_shift is ZERO:
        return mean is predictor.mean
    return family.link.name == "log" and mean is predictor.mean * sym.exp(family.mean_shift)


def has_additive_mean(model: Model) -> bool:
    """Return True if E[Y | b] = x'beta + offset + z'b."""
    return model.predictor.is_additive and has_link_mean(model.family)


def has_quadratic_moments(family: Family) -> bool:
    """Return True if the family has a link mean, and a variance that is a quadratic polynomial in that mean."""
    return family.has_quadratic_variance and has_link_mean(family)


@dataclass(frozen=True)
class QuadraticVariance:
    """Var[Y | b] = V(mu) = a0 + a1 mu + a2 mu^2 for mu = E[Y | b], so that E[V(mu)] = V(E[mu]) + a2 Var[mu]."""

    quadratic_coefficient: float  # a2
    is_constant: bool  # a1 = a2 = 0
    is_proportional: bool  # a0 = a1 = 0: the standard deviation is proportional to |mu|

    @staticmethod
    def from_family(family: Family, inputs: ExpressionInputs) -> QuadraticVariance:
        assert has_quadratic_moments(family)
        parameters = {parameter.symbol: inputs[parameter.symbol] for parameter in family.parameters}
        values = evaluate_expressions(_build_variance_terms(family), {**parameters, _LOCATION: _TEST_LOCATIONS})
        (at_zero, at_quarter, at_half), (_, _, coefficient) = values.tolist()
        is_constant = coefficient == 0 and at_quarter == at_half
        return QuadraticVariance(coefficient, is_constant, is_proportional=at_zero == 0 and 4 * at_quarter == at_half)


@functools.lru_cache(256)
def _build_variance_terms(family: Family) -> list[Expr]:
    """Return V and a2 = V'' / 2. Under the identity link the mean is a constant multiple of the location."""
    predictor = SymbolicPredictor(LINKS["identity"], _LOCATION, ZERO)
    variance, mean_slope = family.build_variance(predictor), differentiate_by(family.build_mean(predictor), _LOCATION)
    return [variance, 0.5 * differentiate_by(differentiate_by(variance, _LOCATION), _LOCATION) / mean_slope**2]
