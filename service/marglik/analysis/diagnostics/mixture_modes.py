"""Find subjects whose posterior has modes in several components of a mixture distribution.

The integrator handles one component at a time, so it detects only modes within a component. Here each component's
posterior is approximated by the normal with its exact mass, mean and covariance. Their sum is evaluated on the segment
from the heaviest component's mean to each other mean, and a local minimum there indicates two modes.
"""

import numpy as np
from scipy import special

from marglik.analysis.diagnostics.budget import limit_nodes
from marglik.analysis.diagnostics.components import restrict_to_point
from marglik.analysis.diagnostics.reference import ReferenceEvaluation
from marglik.errors import Finding
from marglik.model.block import Block
from marglik.model.effects.discrete import Mixture
from marglik.numerics.recurrence import Recurrence
from marglik.quadrature.adaptive import integrate_groups
from marglik.quadrature.averages import ExpectationAccumulator
from marglik.quadrature.integrand import make_node_symbol

# Heuristics; tests/analysis/diagnostics/test_facts.py checks the result against a dense grid.
_SEGMENT_FRACTIONS = np.linspace(0, 1, 33)
_MIN_LOG_DENSITY_DROP = 0.01
_MIN_LOG_MASS_RATIO = np.log(1e-4)  # as in the integrator, a mode with less of the mass is not reported
_MAX_COMPONENTS = 4  # per subject, the heaviest first
_MIN_TOLERANCE = 1e-6  # far below _MIN_LOG_DENSITY_DROP
_MIN_EIGENVALUE_RATIO = 1e-12  # below this, a covariance is singular to rounding error
_MIN_VARIANCE = 1e-200  # makes an all-zero covariance singular too


def check_mixture_modes(reference: ReferenceEvaluation) -> list[Finding]:
    likelihood, distribution = reference.likelihood, reference.likelihood.model.distributions[0]
    if not isinstance(distribution, Mixture) or len(distribution.masses) < 2:
        return []
    tolerance = max(reference.options.tolerance, _MIN_TOLERANCE)
    with limit_nodes(reference):
        by_block = likelihood.map_blocks(_find_multimodal_subjects, reference.values.internal, tolerance)
    is_multimodal = np.concatenate(by_block)
    detail = (
        "The posterior of these subjects' effects has a mode in more than one of the mixture's components. All were "
        "integrated, but no single value describes their effects."
    )
    return [Finding("several_modes", detail, tuple(likelihood.labels[is_multimodal]))] if is_multimodal.any() else []


def _find_multimodal_subjects(block: Block, internal_parameters: np.ndarray, tolerance: float) -> np.ndarray:
    log_masses, means, covariances = _compute_component_moments(block, internal_parameters, tolerance)
    heaviest = np.argsort(-log_masses, axis=0)[:_MAX_COMPONENTS], np.arange(log_masses.shape[1])
    log_masses, means, covariances = log_masses[heaviest], means[heaviest], covariances[heaviest]
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    # A component with a singular covariance has no density, and so no mode.
    has_density = eigenvalues[..., 0] > _MIN_EIGENVALUE_RATIO * eigenvalues[..., -1].clip(min=_MIN_VARIANCE)
    is_included = (log_masses > log_masses[0] + _MIN_LOG_MASS_RATIO) & has_density
    eigenvalues = np.where(is_included[..., None], eigenvalues, 1)
    log_peaks = np.where(is_included, log_masses - 0.5 * np.log(eigenvalues).sum(axis=-1), -np.inf)

    def compute_log_density(effects: np.ndarray) -> np.ndarray:
        offsets = np.einsum("ksi,ksij->ksj", effects - means, eigenvectors)
        return special.logsumexp(log_peaks - 0.5 * (offsets**2 / eigenvalues).sum(axis=-1), axis=0)

    is_multimodal = np.zeros(log_masses.shape[1], bool)
    for other in range(1, len(log_masses)):
        segment = (means[0] + t * (means[other] - means[0]) for t in _SEGMENT_FRACTIONS)
        log_densities = np.array([compute_log_density(point) for point in segment])
        left_maxima = np.maximum.accumulate(log_densities)
        right_maxima = np.maximum.accumulate(log_densities[::-1])[::-1]
        has_minimum = (log_densities < np.minimum(left_maxima, right_maxima) - _MIN_LOG_DENSITY_DROP).any(axis=0)
        is_multimodal |= is_included[0] & is_included[other] & has_minimum
    return is_multimodal


def _compute_component_moments(
    block: Block, internal_parameters: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the posterior's unnormalized log mass, mean and covariance, by component and subject."""
    distribution, subject_count = block.model.distributions[0], block.design.n_subjects
    assert isinstance(distribution, Mixture)
    deviations = distribution.build_deviations([make_node_symbol(c) for c in range(distribution.coordinate_count)])
    moments = Recurrence(prior=(*deviations, *(a * b for a in deviations for b in deviations)))
    mixture_integrand, d = block.build_integrand(block.build_inputs(internal_parameters)), len(deviations)
    first_groups = np.searchsorted(block.step_ranges[:, 0], block.step_starts[:-1])
    parts = []
    for point, mass in zip(distribution.points.T, distribution.masses, strict=True):
        integrand = restrict_to_point(mixture_integrand, point)
        visitor = ExpectationAccumulator(integrand, moments)
        integrals = integrate_groups(integrand, np.full(subject_count, tolerance), visitor=visitor)
        mean, second_moments = np.split(visitor.sums[first_groups], [d], axis=1)
        covariance = second_moments.reshape(subject_count, d, d) - mean[:, :, None] * mean[:, None]
        log_mass = np.where(integrals.converged, integrals.values + np.log(mass), -np.inf)
        parts.append((log_mass, point + mean, covariance))
    log_masses, means, covariances = map(np.array, zip(*parts, strict=True))
    return log_masses, means, covariances
