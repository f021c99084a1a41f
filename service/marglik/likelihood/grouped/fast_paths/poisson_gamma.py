"""Poisson counts whose rate is multiplied by a gamma variable, in closed form.

The prior Gamma(shape, rate) is conjugate: the posterior is Gamma(shape + sum_j y_j, rate + sum_j e^eta_j). At any u,

    log p(y) = log p(y, u) - log p(u | y)        (Besag's 1989 candidate's formula).

It is evaluated at the posterior mode of the standardised log multiplier u. There the model's own expression for
p(y, u) avoids the cancellation between log gamma functions that the usual formula has at a large shape or count.
"""

import numpy as np

from marglik.likelihood.block_problem import BlockProblem, BlockSolution
from marglik.likelihood.grouped.fast_paths.features import COMMON_FEATURES
from marglik.likelihood.grouped.fast_paths.path import FastPath
from marglik.model.construction import Construction
from marglik.model.effects import LogGamma
from marglik.model.families import DensityKernel
from marglik.model.families.expressions import build_log_gamma_density
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.constants import EPSILON
from marglik.numerics.recurrence import Recurrence
from marglik.numerics.symbolic import ZERO, symbol
from marglik.quadrature.adaptive import Integrals
from marglik.quadrature.pointwise import PointwiseEvaluator

_POSTERIOR_SHAPE = symbol("posterior shape")
_ROUNDING_ALLOWANCE = 16  # heuristic, in units of 4 EPSILON: for the terms of the prior and the posterior


def _solve_poisson_gamma(problem: BlockProblem) -> BlockSolution | None:
    """Return the values only, or None unless the effect is an intercept."""
    block, inputs, distribution = problem.block, problem.inputs, problem.block.model.distributions[0]
    if distribution.effects.terms != ("1",):
        return None
    starts, integrand = block.step_ranges[:, 0], block.build_integrand(inputs)
    assert isinstance(distribution, LogGamma) and integrand.layers[0].log_prior
    shape, rate = inputs[distribution.shape.symbol], inputs[distribution.rate.symbol]
    counts = np.add.reduceat(block.design.y, starts)
    log_exposures = np.logaddexp.reduceat(inputs[block.model.predictor.column], starts) - np.log(rate)
    modes = np.sqrt(shape) * (np.log1p(counts / shape) - np.logaddexp(0, log_exposures))
    joint = PointwiseEvaluator(integrand, Recurrence(integrand.recurrence.steps, (integrand.layers[0].log_prior,)))
    values = joint.compute_sums(modes[:, None])[:, 0]
    log_posterior = build_log_gamma_density(ZERO, _POSTERIOR_SHAPE)
    values += 0.5 * np.log(shape) - evaluate_expressions([log_posterior], {_POSTERIOR_SHAPE: shape + counts})[0]
    errors = 4 * EPSILON * (np.abs(values) + integrand.magnitudes + _ROUNDING_ALLOWANCE)
    return BlockSolution(Integrals.from_exact_values(values, errors, "closed_form"))


POISSON_GAMMA = FastPath(
    "poisson_gamma",
    {
        **COMMON_FEATURES,
        "density_kernel": (DensityKernel.POISSON_LOG,),
        "construction": (Construction.SUBJECT, Construction.OBSERVATION),
        "level_count": (1,),
        "distribution": (LogGamma,),
    },
    _solve_poisson_gamma,
)
