"""Test whether a per-subject quantity q, which has mean 0 under the model, has mean 0 in the data.

The part of q that is correlated with the scores s only measures error in the parameters, and a fit forces it to 0. So
we fit the weighted regression

    q_i = a + s_i' c + e_i

and test a = 0 (the C(alpha) test of Neyman 1959), with the HC3 variance (MacKinnon and White 1985). The test is then
valid at both the true and the fitted parameters. With too few subjects for the regression, the mean of q is tested,
which is conservative at fitted parameters.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from marglik.analysis.diagnostics.budget import limit_nodes
from marglik.analysis.diagnostics.reference import ReferenceEvaluation

SIGNIFICANCE_LEVEL = 0.01
# Heuristic minimum sample sizes, for any test and for the regression.
_MIN_SUBJECTS = 10
_MIN_SUBJECTS_PER_SCORE = 5
# A small sample often lacks the outliers that dominate the residual variance, and so underestimates it. The variance
# includes one more subject, this many sds from the mean. benchmarks/findings.py measures the resulting level.
_UNOBSERVED_OUTLIER_SDS = 4
_MIN_UNEXPLAINED_FRACTION = 1e-3  # heuristic: with less residual variance, q is treated as a function of the scores
_MIN_SCORE_EIGENVALUE = 1e-8  # of the normalized scores' Gram matrix: the square root of machine epsilon
_MAX_LEVERAGE = 0.99  # HC3 divides by 1 - leverage


@dataclass(frozen=True)
class ScoreTestResult:
    statistic: float  # Student's t
    upper_tail_probability: float  # its one-sided p-value
    contributions: np.ndarray  # q, by subject


@dataclass(frozen=True)
class ScoreTest:
    weights: np.ndarray
    basis: np.ndarray  # (subjects, columns): spans a constant and the scores, and is orthonormal under the weights
    intercept: np.ndarray  # the estimate of a is sum(weights * intercept * q)
    leverages: np.ndarray

    @staticmethod
    def from_reference(reference: ReferenceEvaluation) -> ScoreTest | None:
        weights = reference.likelihood.design.weights
        if weights.sum() < _MIN_SUBJECTS:
            return None
        scores = _compute_scores(reference)
        adjusted = None if scores is None else ScoreTest._from_scores(weights, scores)
        return adjusted or ScoreTest._from_scores(weights, np.empty((len(weights), 0)))

    @staticmethod
    def _from_scores(weights: np.ndarray, scores: np.ndarray) -> ScoreTest | None:
        """Return None if the scores span the constant, so that the intercept is not identified."""
        norms = np.sqrt(weights @ scores**2)
        scores = scores[:, norms > 0] / norms[norms > 0]
        eigenvalues, eigenvectors = np.linalg.eigh((scores.T * weights) @ scores)
        is_kept = eigenvalues > _MIN_SCORE_EIGENVALUE
        basis = scores @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))
        unexplained = 1 - basis @ (weights @ basis)
        sum_of_squares = weights @ unexplained**2
        if sum_of_squares < _MIN_UNEXPLAINED_FRACTION * weights.sum():
            return None
        basis = np.column_stack([basis, unexplained / np.sqrt(sum_of_squares)])
        leverages = np.einsum("ij,ij->i", basis, basis) * (weights > 0)
        return ScoreTest(weights, basis, unexplained / sum_of_squares, leverages.clip(max=_MAX_LEVERAGE))

    def __call__(self, quantity: np.ndarray, error: float) -> ScoreTestResult | None:
        """Test `quantity`, whose integration bias is at most `error`.

        Return None if no residual variance remains, as in a saturated model.
        """
        weights, total_weight = self.weights, self.weights.sum()
        residuals = quantity - self.basis @ ((weights * quantity) @ self.basis)
        sample_variance = weights @ (quantity - weights @ quantity / total_weight) ** 2 / total_weight
        if not weights @ residuals**2 / total_weight > max(_MIN_UNEXPLAINED_FRACTION * sample_variance, error**2):
            return None
        mean = (weights * self.intercept) @ quantity
        variance = weights @ (self.intercept * residuals / (1 - self.leverages)) ** 2
        variance += sample_variance * (_UNOBSERVED_OUTLIER_SDS / total_weight) ** 2
        statistic = float(np.sign(mean) * max(abs(mean) - error, 0) / np.sqrt(variance))
        return ScoreTestResult(
            statistic, float(special.stdtr(total_weight - self.basis.shape[1], -statistic)), quantity
        )


def _compute_scores(reference: ReferenceEvaluation) -> np.ndarray | None:
    likelihood, internal_parameters = reference.likelihood, reference.values.internal
    min_subjects = _MIN_SUBJECTS_PER_SCORE * (len(internal_parameters) + 1)
    if likelihood.design.weights.sum() < min_subjects or likelihood.find_kink_parameters(reference.values):
        return None
    with limit_nodes(reference):
        evaluation = likelihood.evaluate(internal_parameters, replace(reference.options, order=1, with_scores=True))
    assert evaluation.scores is not None
    return evaluation.scores if evaluation.subjects.converged.all() and np.isfinite(evaluation.scores).all() else None
