"""E[f(b)] as the likelihood of a synthetic subject whose last row adds log f(b) in place of a log density.

Dosing, nesting, the effect distributions, the mode search and the error estimates are then all the likelihood's.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from marglik.model.block import Block, Inputs
from marglik.model.links import SymbolicPredictor
from marglik.model.model import Model, get_model
from marglik.moments.synthetic.subjects import FIRST_TARGET, LAST_TARGET, ORDINARY_ROW, SyntheticSubjects
from marglik.numerics import symbolic as sym
from marglik.numerics.recurrence import Recurrence, RecurrenceStep
from marglik.numerics.symbolic import ZERO, Expr, symbol
from marglik.quadrature.adaptive import Integrals, Visitor, integrate_groups
from marglik.quadrature.integrand import Integrand, Shape

# In an ExpectationTerm: the target row's linear predictor or nonlinear mean, given the effects.
TARGET_ETA = symbol("row")
FIRST_TARGET_VALUE = symbol("state", "expectation", "first target")
# Under residual correlation: the sum of the ordinary rows' standardised residuals, weighted by this column.
WEIGHTED_RESIDUALS, RESIDUAL_WEIGHT_COLUMN = symbol("state", "expectation", "residuals"), "`weight"


@dataclass(frozen=True)
class ExpectationTerm:
    expression: Expr  # evaluated at the LAST_TARGET row
    first_target_value: Expr = ZERO  # evaluated at the FIRST_TARGET row, and stored in FIRST_TARGET_VALUE
    shape: Shape = Shape.GENERAL  # of `expression` as a function of the effects


@dataclass(frozen=True)
class ExpectationOptions:
    tolerance: float | None = None  # None selects the model's default
    force_sampling: bool = False
    seed: int = 0


def build_target_predictor(model: Model) -> SymbolicPredictor:
    """Return the predictor from which the family builds a target row's conditional mean and variance."""
    return SymbolicPredictor(model.build_mean().link, ZERO, TARGET_ETA)


class SyntheticBlock(Block):
    """A block with two more kinds of step, for the two target roles."""

    def __init__(self, subjects: SyntheticSubjects, options: ExpectationOptions) -> None:
        super().__init__(get_model(subjects.design), subjects.design)
        self.subject_indices, self.options = subjects.indices, options
        self.tolerance = options.tolerance or self.model.default_tolerance
        steps, roles = np.arange(len(self.kinds))[self.scored_steps], subjects.roles[self.scored_rows]
        is_target = roles != ORDINARY_ROW
        self.kinds = self.kinds.copy()
        self.kinds[steps[is_target]] = _count_ordinary_kinds(self.model) + roles[is_target] - FIRST_TARGET
        self.used_kinds = frozenset(np.unique(self.kinds).tolist())
        self.last_steps = steps[roles == LAST_TARGET]
        self.row_numbers = self.design.rows[self.scored_rows][roles == LAST_TARGET]

    def add_subject_columns(self, inputs: Inputs, by_subject: Mapping[Expr, np.ndarray]) -> Inputs:
        return inputs | {key: np.repeat(values, np.diff(self.step_starts)) for key, values in by_subject.items()}

    def build_term_recurrence(self, term: ExpectationTerm, centred: tuple[int, ...] = ()) -> Recurrence:
        return _build_term_recurrence(self.model, self.used_kinds, term, centred)

    def build_target_output_recurrence(self, output: Expr) -> Recurrence:
        """Return a recurrence that sums no terms, and reports `output` at the LAST_TARGET row."""
        *steps, last = self.build_term_recurrence(ExpectationTerm(output)).steps
        return Recurrence((*(replace(step, terms=()) for step in steps), RecurrenceStep(outputs=last.terms)))

    def build_term_integrand(self, term: ExpectationTerm, inputs: Inputs) -> Integrand:
        integrand = self.build_integrand(inputs)
        return replace(
            integrand,
            recurrence=self.build_term_recurrence(term),
            layers=tuple(replace(layer, shape=max(layer.shape, term.shape)) for layer in self.layers),
            has_reliable_curvature=False,
            is_concave=integrand.is_concave and term.shape != Shape.GENERAL,
            has_unimodal_rows=False,
        )

    def integrate_subjects(
        self, integrand: Integrand, tolerances: np.ndarray, visitor: Visitor | None = None, tail_margin: float = 0.0
    ) -> Integrals:
        force_sampling, seed = self.options.force_sampling, self.options.seed
        return integrate_groups(
            integrand, tolerances, visitor=visitor, tail_margin=tail_margin, force_sampling=force_sampling, seed=seed
        )


@functools.lru_cache(256)
def _count_ordinary_kinds(model: Model) -> int:
    return len(model.build_recurrence(frozenset()).steps)


@functools.lru_cache(256)
def _build_term_recurrence(
    model: Model, used_kinds: frozenset[int], term: ExpectationTerm, centred: tuple[int, ...]
) -> Recurrence:
    steps, predictor = list(model.build_recurrence(used_kinds, centred).steps), model.build_mean(centred)
    if model.correlation and (normal_residual := model.family.normal_residual) and steps[-1].terms:
        residual = normal_residual.build_standardised_residual(predictor)[0]
        update = (WEIGHTED_RESIDUALS, WEIGHTED_RESIDUALS + symbol("column", RESIDUAL_WEIGHT_COLUMN) * residual)
        steps[-1] = replace(steps[-1], updates=(*steps[-1].updates, update))
    last, first = sym.substitute([term.expression, term.first_target_value], {TARGET_ETA: predictor.eta})
    return Recurrence((*steps, RecurrenceStep(updates=((FIRST_TARGET_VALUE, first),)), RecurrenceStep((last,))))
