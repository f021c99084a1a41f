"""Conditional logistic regression (Breslow and Day 1980).

Conditioning on each cluster's number of events removes the cluster's intercept from the likelihood.
"""

from typing import Any

import numpy as np

from marglik.analysis.clusters import build_count_fields, prepare_clustered_design
from marglik.analysis.collinearity import compute_orthonormal_basis, require_full_rank, require_moderate_scales
from marglik.analysis.conditional_logistic.likelihood import (
    compute_conditional_likelihood,
    sum_log_binomial_coefficients,
)
from marglik.analysis.conditional_logistic.sets import MatchedSets
from marglik.analysis.estimates import build_estimate_fields, format_names
from marglik.analysis.products import transform_in_place
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES, DensityKernel
from marglik.tables.table import Table

_MAX_STEPS = 200
# The maximizer's heuristics. Step lengths are the largest change in any row's linear predictor. They affect the
# number of iterations; tests/analysis/test_conditional_logistic.py checks the maximum against enumeration.
_INITIAL_RADIUS = 8.0
_RADIUS_GROWTH, _RADIUS_SHRINKAGE = 2, 4
_MAX_SLOPE_REVERSAL = 0.1  # the fraction of the initial slope by which an accepted step may overshoot
# Newton's method converges quadratically, so adding a step of this length leaves only rounding error.
_STEP_TOLERANCE = 1e-9
_DECREMENT_TOLERANCE = 1e-20  # of score' information^-1 score per unit weight: a step of 1e-10 standard errors
_MIN_CURVATURE = 1e-14  # per unit weight, in the orthonormal basis, where the largest possible is of order 1


def fit_conditional_logistic(table: Table, spec: ModelSpec, *, confidence: float) -> dict[str, Any]:
    _require_logistic_model(spec)
    design = prepare_clustered_design(table, spec, "Conditional logistic regression")
    terms = [k for k, name in enumerate(design.fixed_names) if name != "(Intercept)"]
    names = [design.fixed_names[k] for k in terms]
    sets = MatchedSets.from_design(design, terms)
    x = sets.x
    if constant := [name for name, column in zip(names, x, strict=True) if not column.any()]:
        raise MarglikError(
            "not_identified",
            f"No cluster with both outcomes varies in {format_names(constant)}, so conditioning removes that "
            "effect with the intercept. Leave it out, or use /v1/fit or /v1/gee.",
            "/model/formula",
        )
    require_moderate_scales(x, names)
    require_full_rank(x, names, " within the clusters that have both outcomes")
    basis = compute_orthonormal_basis(x)
    sets.require_no_separation(basis, names)
    transform_in_place(basis, x)
    coefficients, value, information = _maximize_likelihood(sets)
    covariance = basis.T @ np.linalg.solve(information, basis)
    return {
        **build_estimate_fields(names, coefficients @ basis, covariance, confidence),
        "estimand": "subject_specific",
        "log_likelihood": value + sum_log_binomial_coefficients(sets),
        "n_informative": len(sets.weights),
        **build_count_fields(design),
        "model": design.spec.model_dump(exclude_none=True),
        "findings": [],
    }


def _require_logistic_model(spec: ModelSpec) -> None:
    """The event count is sufficient for a cluster's intercept only in a binomial model with the logit link."""
    family = FAMILIES[spec.family]
    if DensityKernel.BERNOULLI_LOGIT not in family.kernels.values():
        detail = f"Conditional logistic regression takes the family binomial, not {spec.family}; /v1/fit takes others."
        raise MarglikError("unsupported_model", detail, "/model/family")
    if family.kernels.get(spec.link or family.links[0]) is not DensityKernel.BERNOULLI_LOGIT:
        detail = f"Conditioning removes a cluster's intercept under the logit link only, not {spec.link}."
        raise MarglikError("unsupported_model", detail, "/model/link")


def _maximize_likelihood(sets: MatchedSets) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the estimate, the maximum and the information, by Newton's method with a bounded step length."""
    coefficients, mean_weight = np.zeros(len(sets.x)), sets.weights.mean()
    value, score, information = compute_conditional_likelihood(sets, coefficients)
    radius = _INITIAL_RADIUS
    for _ in range(_MAX_STEPS):
        # Far from the maximum the information can vanish; the lower bound affects only the step.
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        min_eigenvalue = _MIN_CURVATURE * mean_weight
        step = eigenvectors @ (score @ eigenvectors / np.maximum(eigenvalues, min_eigenvalue))
        step_length = np.abs(step @ sets.x).max()
        has_converged = step_length < _STEP_TOLERANCE or step @ score < _DECREMENT_TOLERANCE * mean_weight
        if has_converged and eigenvalues[0] > min_eigenvalue:
            return coefficients + step, float(value), information
        if has_converged:
            break
        trial = coefficients + step * min(1, radius / step_length)
        trial_value, trial_score, trial_information = compute_conditional_likelihood(sets, trial)
        # The slope test accepts a step whose gain is below the rounding error of the value.
        if trial_value >= value or trial_score @ step > -_MAX_SLOPE_REVERSAL * (score @ step):
            coefficients, value, score, information = trial, trial_value, trial_score, trial_information
            radius *= _RADIUS_GROWTH
        else:
            radius = min(radius, step_length) / _RADIUS_SHRINKAGE
    raise MarglikError(
        "not_converged",
        "The conditional likelihood is too flat for its maximum to be found. Check the offset, or remove "
        "terms that nearly separate the responses.",
        "/model/formula",
    )
