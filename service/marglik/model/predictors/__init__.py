"""Predictors: how a family's mean depends on the covariates, the parameters and the random effects.

Code that depends on the kind of predictor reads one of `Predictor`'s properties. Where the algorithms differ, it
uses one `match` on the type, whose default case raises `Predictor.build_unsupported_error`.
"""

from collections.abc import Sequence

from marglik.errors import MarglikError
from marglik.language.kinetics_call import find_kinetics_call
from marglik.model.effects import RandomEffectDistribution
from marglik.model.families import Family
from marglik.model.predictors.base import Predictor
from marglik.model.predictors.dynamics import DynamicsPredictor
from marglik.model.predictors.linear import LinearPredictor
from marglik.model.predictors.marginalized import MarginalizedPredictor
from marglik.model.predictors.nonlinear import NonlinearPredictor
from marglik.numerics.symbolic import Expr

__all__ = [
    "DynamicsPredictor",
    "LinearPredictor",
    "MarginalizedPredictor",
    "NonlinearPredictor",
    "Predictor",
    "build_mean_predictor",
]


def build_mean_predictor(
    family: Family,
    distributions: Sequence[RandomEffectDistribution],
    parameter_names: Sequence[str],
    expression: Expr | None,
    *,
    is_marginalized: bool,
) -> Predictor:
    """Return the predictor of the family's mean. `expression` is a nonlinear formula's mean, or None."""
    name = "mean"
    if expression is None:
        if is_marginalized:
            return MarginalizedPredictor(name, parameter_names, family, distributions)
        return LinearPredictor(name, parameter_names, family.link)
    if is_marginalized:
        detail = "A marginalized model needs a linear predictor; a nonlinear mean has no population-averaged form."
        raise MarglikError("unsupported_model", detail, "/model/marginalized")
    if (call := find_kinetics_call(expression)) is not None:
        return DynamicsPredictor(name, parameter_names, family, expression, call)
    return NonlinearPredictor(name, parameter_names, family, expression)
