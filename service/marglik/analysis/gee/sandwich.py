"""The five cluster-robust estimators of the coefficients' covariance.

Each is the sum of u u' over the clusters. In coordinates where the total information is the identity, with Z the
cluster's whitened Jacobian, e its whitened residual, K clusters and k parameters:

    sandwich        u = Z'e                                                Liang and Zeger (1986)
    mancl_derouen   u = (I - Z'Z)^-1 Z'e                                   Mancl and DeRouen (2001)
    jackknife       the same, with the sum multiplied by 1 - k / K         the one-step jackknife, as in geepack
    fay_graubard    each score over sqrt(1 - its share of the information) Fay and Graubard (2001)
    cr2             see `bias_reduction`                                   Bell and McCaffrey (2002)

A cluster of weight w counts as w copies, each with its own leverage.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marglik.analysis.cluster_leverage import LEVERAGE_TOLERANCE
from marglik.analysis.gee.batches import ClusterBatch, split_into_chunks
from marglik.analysis.gee.bias_reduction import compute_dense_adjustment, compute_semiseparable_adjustment
from marglik.analysis.gee.correlation import CorrelationStructure
from marglik.analysis.gee.equations import EstimatingEquationSolution
from marglik.analysis.gee.mean_model import MeanModel
from marglik.analysis.gee.satterthwaite import Satterthwaite
from marglik.analysis.options import VarianceEstimator
from marglik.analysis.products import transform_in_place
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context

FAY_GRAUBARD_BOUND = 0.75  # the authors' value, which at most doubles a score
MAX_DENSE_ROWS = 2500  # each of the dense method's size x size matrices then takes 50 MB
_MAX_BOUNDED_LEVERAGE = 0.5  # up to here the trace replaces the largest eigenvalue; only values near 1 must be exact
# The dense method is used up to a cluster size of slope * (p + 1 - offset). It is a heuristic for where its O(size^3)
# is cheaper than the quadrature's O(p^3) a node, and affects only the time.
_DENSE_SIZE_SLOPE, _DENSE_SIZE_OFFSET = 2, 8


@dataclass(frozen=True)
class RobustCovariance:
    covariance: np.ndarray
    satterthwaite: Satterthwaite | None
    unit_leverage_clusters: tuple[str, ...]  # the labels of clusters that alone determine some coefficient


@dataclass(frozen=True)
class _BatchTerms:
    """One batch of clusters, evaluated at the solution."""

    batch: ClusterBatch
    values: np.ndarray  # [X e] / sd, as (p + 1, clusters, size)
    sd: np.ndarray
    whitened: np.ndarray  # L^-1 [X e] for V = L L', as (clusters, size, p + 1)

    @property
    def z(self) -> np.ndarray:
        """The whitened Jacobian; Z'Z is a cluster's information."""
        return self.whitened[..., :-1]

    @cached_property
    def scores(self) -> np.ndarray:
        return np.einsum("knp,kn->kp", self.z, self.whitened[..., -1])

    @cached_property
    def leverages(self) -> np.ndarray:
        """The largest eigenvalue of each cluster's information, or an upper bound where that is small."""
        leverages = np.einsum("knp,knp->k", self.z, self.z)
        is_high = leverages > _MAX_BOUNDED_LEVERAGE
        leverages[is_high] = np.linalg.eigvalsh(_compute_smaller_gram(self.z[is_high]))[:, -1]
        return leverages


def compute_robust_covariance(
    model: MeanModel,
    correlation: CorrelationStructure,
    solution: EstimatingEquationSolution,
    estimator: VarianceEstimator,
) -> RobustCovariance:
    rotation = np.linalg.inv(np.linalg.cholesky(solution.information))
    get_execution_context().check_cancellation()
    contrasts = rotation @ model.basis  # column j gives coefficient j
    p, inverse = len(contrasts), np.linalg.inv(contrasts)
    scale_factor = _compute_jackknife_factor(model, correlation) if estimator == "jackknife" else 1.0
    # The degrees of freedom do not depend on a contrast's length, whose fourth power could overflow or underflow.
    lengths = np.hypot.reduce(contrasts, initial=0)
    unit_contrasts, satterthwaite = contrasts / lengths, Satterthwaite(p) if estimator == "cr2" else None
    meat = np.zeros((p, p))
    unit_leverage_clusters: list[str] = []
    for terms in _iterate_batch_terms(model, correlation, solution, rotation):
        get_execution_context().check_cancellation()
        labels = model.design.groupings[0].labels[terms.batch.subjects]
        unit_leverage_clusters += labels[np.abs(terms.leverages - 1) <= LEVERAGE_TOLERANCE].tolist()
        if satterthwaite is not None:
            _require_leverage_below(1 + LEVERAGE_TOLERANCE, terms, labels, estimator)
            adjusted, variances = _compute_bias_reduced_scores(terms, correlation, unit_contrasts)
            satterthwaite.add_clusters(terms.batch.weights, terms.leverages, adjusted[..., :-1], variances)
            influences = adjusted[..., -1] * lengths
        elif estimator in ("mancl_derouen", "jackknife"):
            _require_leverage_below(1 - LEVERAGE_TOLERANCE, terms, labels, estimator)
            influences = _compute_mancl_derouen_scores(terms) @ contrasts
        elif estimator == "fay_graubard":
            # Only this adjustment depends on the basis, so it is made in the original coefficients.
            information_shares = np.einsum("knj,knj->kj", terms.z @ inverse.T, terms.z @ contrasts)
            scaled = terms.scores @ inverse.T / np.sqrt(1 - np.minimum(information_shares, FAY_GRAUBARD_BOUND))
            influences = scaled @ contrasts.T @ contrasts
        else:
            influences = terms.scores @ contrasts
        meat += influences.T * terms.batch.weights @ influences
    return RobustCovariance(scale_factor * meat, satterthwaite, tuple(unit_leverage_clusters))


def _iterate_batch_terms(
    model: MeanModel, correlation: CorrelationStructure, solution: EstimatingEquationSolution, rotation: np.ndarray
) -> Iterator[_BatchTerms]:
    for batch in model.batches:
        get_execution_context().check_cancellation()
        values = model.build_standardised_columns(
            batch, *model.compute_slopes_and_residuals(batch, solution.coefficients)
        )
        transform_in_place(rotation, values[:-1].reshape(len(rotation), -1))
        whitened = np.ascontiguousarray(correlation.whiten(batch, values).transpose(1, 2, 0))
        yield _BatchTerms(batch, values, model.compute_relative_sd(batch, solution.coefficients), whitened)


def _compute_mancl_derouen_scores(terms: _BatchTerms) -> np.ndarray:
    """Return (I - Z'Z)^-1 Z'e = Z' (I - Z Z')^-1 e, from the smaller of the two systems."""
    gram = _compute_smaller_gram(terms.z)
    complement = np.eye(gram.shape[1]) - gram
    if gram.shape[1] == terms.z.shape[2]:
        return np.linalg.solve(complement, terms.scores[..., None])[..., 0]
    return (np.linalg.solve(complement, terms.whitened[..., -1:]).mT @ terms.z)[:, 0]


def _compute_smaller_gram(z: np.ndarray) -> np.ndarray:
    """Return the smaller of Z'Z and Z Z', which have the same nonzero eigenvalues."""
    return z @ z.mT if z.shape[1] < z.shape[2] else z.mT @ z


def _compute_bias_reduced_scores(
    terms: _BatchTerms, correlation: CorrelationStructure, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each contrast c, c' X' V^-1 A [X e] and the adjusted score's variance, by the cheaper method.

    Their shapes are (clusters, contrasts, p + 1) and (clusters, contrasts).
    """
    adjusted = np.empty((len(terms.sd), len(contrasts), len(contrasts) + 1))
    variances = np.empty(adjusted.shape[:2])
    size, structure = terms.sd.shape[1], correlation.build_semiseparable_form(terms.batch)
    is_dense = terms.leverages >= 1 - LEVERAGE_TOLERANCE
    if structure is None or size <= _DENSE_SIZE_SLOPE * (len(terms.values) - _DENSE_SIZE_OFFSET):
        is_dense[:] = True
    elif (clusters := np.flatnonzero(~is_dense)).size:
        whitened = terms.whitened[clusters]
        products = whitened.mT @ whitened[..., :-1]
        variances[clusters] = np.einsum("aj,kaj->kj", contrasts, products[:, :-1] @ contrasts)
        products += compute_semiseparable_adjustment(terms.values, terms.sd, structure, terms.leverages, clusters)
        adjusted[clusters] = (products @ contrasts).mT
    if size > MAX_DENSE_ROWS and is_dense.any():
        raise MarglikError(
            "too_large",
            f"cr2 takes at most {MAX_DENSE_ROWS} rows in a cluster that alone determines a coefficient, not "
            f"{size}. Remove the term that is specific to it, or choose the variance_estimator sandwich.",
            "/variance_estimator",
        )
    for clusters in split_into_chunks(np.flatnonzero(is_dense), size**2):
        get_execution_context().check_cancellation()
        adjusted[clusters], variances[clusters] = compute_dense_adjustment(
            terms.values[:, clusters], terms.sd[clusters], correlation.build_matrices(terms.batch, clusters), contrasts
        )
    return adjusted, variances


def _compute_jackknife_factor(model: MeanModel, correlation: CorrelationStructure) -> float:
    parameter_count = len(model.basis) + correlation.parameter_count + 1
    if model.cluster_count <= parameter_count:
        raise MarglikError(
            "not_identified",
            f"The jackknife needs more than {parameter_count} clusters for this model, and there are "
            f"{model.cluster_count:g}. Choose the variance_estimator cr2.",
            "/variance_estimator",
        )
    return 1 - parameter_count / model.cluster_count


def _require_leverage_below(limit: float, terms: _BatchTerms, labels: np.ndarray, estimator: str) -> None:
    if (leverage := terms.leverages.max()) >= limit:
        raise MarglikError(
            "not_identified",
            f"{estimator} is undefined, because subject '{labels[terms.leverages.argmax()]}' has a leverage "
            f"of {leverage:.3g}: a term is specific to it, or the subject weights are too small to be counts. "
            "Correct that, or choose the variance_estimator sandwich.",
            "/variance_estimator",
        )
