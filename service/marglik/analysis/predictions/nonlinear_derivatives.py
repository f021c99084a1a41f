"""Derivatives of marginal means in the parameters, on the general path.

d E[f] = E[f] d log E[f], and log E[f] is the log-likelihood of a synthetic subject. The likelihood's scores therefore
apply, with their treatment of parameters in which the mean is not smooth.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marglik.analysis.predictions.delta_method import DIFFERENCE_STEP, DeltaMethod
from marglik.likelihood.derivatives import evaluate_with_derivatives
from marglik.likelihood.grouped.likelihood import GroupedLikelihood
from marglik.likelihood.grouped.sensitivity import add_direction_columns, build_sensitivity, find_centred_terms
from marglik.likelihood.options import EvaluationOptions
from marglik.likelihood.protocol import Evaluation
from marglik.model.parameters import ParameterValues
from marglik.moments.nonlinear.rows import NonlinearRows
from marglik.moments.synthetic.signed_parts import SMOOTHING_SCALE
from marglik.moments.synthetic.terms import ExpectationTerm, SyntheticBlock
from marglik.numerics.symbolic import Expr
from marglik.quadrature.scores import ScoreAccumulator

_DIFFERENCE_TOLERANCE_FACTOR = DIFFERENCE_STEP  # a finite difference divides the integrals' errors by the step


def differentiate_means(rows: NonlinearRows, delta: DeltaMethod) -> np.ndarray:
    """Return (delta.other_indices, rows)."""
    derivatives = np.zeros((len(delta.other_indices), len(rows.row_numbers)))
    for sign, term in rows.signed_terms:
        likelihood = _SyntheticLikelihood(rows.block, term, {SMOOTHING_SCALE: rows.smoothing_scales})
        options = EvaluationOptions(rows.tolerance, order=1, with_scores=True)
        evaluation = evaluate_with_derivatives(likelihood, rows.values, options)
        assert evaluation.scores is not None
        scores = evaluation.scores.T[delta.other_indices]
        # In a heavy tail the chain rule can overflow where the mean does not. Finite differences replace those scores.
        if not (is_finite := np.isfinite(scores)).all():
            differences = delta.differentiate(likelihood.compute_precise_logs, rows.model, rows.values)
            scores = np.where(is_finite, scores, differences)
        derivatives += sign * np.exp(evaluation.subjects.values) * scores
    return derivatives


class _SyntheticLikelihood(GroupedLikelihood):
    """log E[exp(term)] for each subject of one block."""

    def __init__(self, block: SyntheticBlock, term: ExpectationTerm, columns: dict[Expr, np.ndarray]) -> None:
        self.block, self.term, self.columns = block, term, columns
        self.design, self.model, self.blocks = block.design, block.model, [block]

    def evaluate(
        self, internal: np.ndarray, options: EvaluationOptions, effects: Sequence[np.ndarray] = ()
    ) -> Evaluation:
        block, weights = self.block, self.design.weights
        inputs = add_direction_columns(block, block.add_subject_columns(block.build_inputs(internal), self.columns))
        integrand, visitor = block.build_term_integrand(self.term, inputs), None
        if options.order:
            recurrence = block.build_term_recurrence(self.term, find_centred_terms(block, inputs))
            sensitivity = replace(build_sensitivity(block, inputs), recurrence=recurrence)
            visitor = ScoreAccumulator(integrand, sensitivity, weights, 1)
        integrals = block.integrate_subjects(integrand, options.tolerance * weights, visitor)
        return Evaluation(integrals, scores=visitor.scores if visitor else None)

    def compute_precise_logs(self, values: ParameterValues) -> np.ndarray:
        options = EvaluationOptions(_DIFFERENCE_TOLERANCE_FACTOR * self.block.tolerance)
        return evaluate_with_derivatives(self, values, options).subjects.values
