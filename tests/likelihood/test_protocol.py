"""The search needs only the `Likelihood` protocol, and an evaluation leaves its inputs unchanged."""

import numpy as np
from pytest import approx
from scipy import stats

from marglik.analysis.fit.partial_parameters import PartialParameters
from marglik.analysis.fit.search.multistart import find_maxima
from marglik.language.spec import ModelSpec
from marglik.likelihood.dispatch import build_likelihood
from marglik.likelihood.grouped.sensitivity import add_direction_columns, build_sensitivity
from marglik.likelihood.options import EvaluationOptions
from marglik.likelihood.protocol import Evaluation, Likelihood
from marglik.quadrature.adaptive import Integrals
from marglik.tables.inline import read_csv

Y = np.array([[1.0, 2, 4], [6, 5, 9], [0, 2, 1], [7, 8, 6]])
TABLE = read_csv("id,t,y\n" + "".join(f"{i},{t},{y}\n" for (i, t), y in np.ndenumerate(Y)))


class DenseLikelihood(Likelihood):
    """A random-intercept model as a single multivariate normal term, without blocks or analytic derivatives."""

    labels, weights, nonsmooth_parameters = np.array(["all"], object), np.ones(1), frozenset()

    def __init__(self, model, design):
        self.model, self.design = model, design

    def evaluate(self, internal, options, effects=()):
        mean, residual_sd, subject_sd = internal
        codes = self.design.groupings[0].get_codes()
        covariance = residual_sd**2 * np.eye(len(codes)) + subject_sd**2 * (codes == codes[:, None])
        value = stats.multivariate_normal.logpdf(self.design.y - mean, cov=covariance)
        return Evaluation(Integrals.from_exact_values(np.array([value]), None, "dense"))

    def find_kink_parameters(self, values):
        return set(range(len(values.named)))

    def refine_options(self, options):
        return options


def test_search_maximises_a_likelihood_without_independent_subjects():
    grouped = build_likelihood(TABLE, ModelSpec(formula="y ~ (1 | id)", family="gaussian"))
    transform = grouped.model.parameter_space.get_transform((), "/hold")
    empty = PartialParameters.from_mapping({}, "/hold", transform)
    maxima = find_maxima(
        DenseLikelihood(grouped.model, grouped.design), transform, empty, empty, EvaluationOptions(1e-8)
    )
    within, between = Y.var(axis=1, ddof=1).mean(), Y.mean(axis=1).var()
    assert maxima.best.estimates == approx([Y.mean(), within**0.5, (between - within / 3) ** 0.5], rel=1e-4)


def test_sensitivity_does_not_change_its_inputs():
    spec = ModelSpec(formula="y ~ t + (1 | id)", family="gaussian", residual_correlation={"structure": "exchangeable"})
    (block,) = build_likelihood(TABLE, spec).blocks
    inputs = block.build_inputs(np.array([4, 0.5, 1, 0.3, 2]))
    original_keys = set(inputs)
    extended = add_direction_columns(block, inputs)
    build_sensitivity(block, inputs)
    assert set(inputs) == original_keys
    assert len(extended) == len(inputs) + 2
