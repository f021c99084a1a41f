"""The values that a request gives for some of the parameters, in `start` or `hold`."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from marglik.errors import MarglikError
from marglik.model.effects import Normal
from marglik.model.parameter import Parameter
from marglik.model.parameters import ParameterTransform

# The target for a completed matrix's smallest eigenvalue. It falls as the iterations go on, so a well-conditioned
# completion is preferred, and a singular one is still found.
_EIGENVALUE_FLOORS = np.geomspace(0.1, 1e-14, 300)


@dataclass(frozen=True)
class PartialParameters:
    """Both fields are in the order of the fit's parameters."""

    parameters: list[Parameter]  # under the request's names, and so possibly as var or cov
    values: np.ndarray  # NaN where the request gives none

    @staticmethod
    def from_mapping(values: Mapping[str, float], pointer: str, fitted: ParameterTransform) -> PartialParameters:
        requested = fitted.space.get_transform(tuple(values), pointer)
        requested.validate_names(allow_missing=True)
        parameters: list[Parameter] = []
        for given, estimated in zip(_split_sections(requested), _split_sections(fitted), strict=True):
            # A distribution's last parameter may be optional, as the gamma's rate is.
            for extra in given[len(estimated) :]:
                detail = f"A fit does not estimate {extra.name}; give it in `hold`, or leave it out."
                raise MarglikError("invalid_parameters", detail, pointer)
            parameters += given + estimated[len(given) :]
        numbers = np.array([values.get(parameter.name, np.nan) for parameter in parameters], float)
        return PartialParameters(parameters, numbers)

    @property
    def is_known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    def match_kind(self, kind: str) -> np.ndarray:
        """Return a mask of the parameters of this `kind`."""
        return np.array([parameter.kind == kind for parameter in self.parameters], bool)

    def merge_into(self, base: np.ndarray, transform: ParameterTransform) -> np.ndarray:
        """Return `base` with the known values inserted, and the others adjusted to keep the model valid.

        Both `base` and the result hold sds and correlations, also for parameters that are named var or cov.
        """
        is_known, is_covariance = self.is_known, self.match_kind("cov")
        merged = np.where(is_known & ~is_covariance, self.values, base)
        is_variance = is_known & self.match_kind("var") & (merged > 0)
        merged[is_variance] = np.sqrt(merged[is_variance])
        is_threshold = self.match_kind("threshold")
        if (is_anchor := is_threshold & is_known).any():  # the free thresholds shift with these, and stay ordered
            shifts = np.interp(base, base[is_anchor], (merged - base)[is_anchor])
            merged[is_threshold & ~is_known] += shifts[is_threshold & ~is_known]
        for indices in iterate_correlated_blocks(transform):
            upper = np.triu_indices(len(indices), 1)
            pairs = [(a, b) for a, b in zip(*upper, strict=True) if is_covariance[indices[a, b]]]
            covariances = [(indices[a, b], np.diag(indices)[[a, b]]) for a, b in pairs]
            for index, sds in covariances:
                _increase_free_sds(merged, sds[~is_known[sds]], merged[sds], abs(self.values[index]))
            for index, sds in covariances:
                with np.errstate(divide="ignore"):
                    merged[index] = self.values[index] and self.values[index] / merged[sds].prod()
            if is_known[indices[upper]].any():
                merged[indices[upper]] = _complete_correlation_matrix(merged[indices], is_known[indices])[upper]
        return merged

    def complete_correlations(self, estimates: np.ndarray, transform: ParameterTransform) -> np.ndarray:
        """A correlation with an effect whose sd is 0 is undefined. It is 0, unless held correlations forbid that."""
        estimates = estimates.copy()
        for indices in iterate_correlated_blocks(transform):
            has_variance, upper = estimates[np.diag(indices)] > 0, np.triu_indices(len(indices), 1)
            if self.is_known[indices[upper]].any() and not self.match_kind("cov")[indices].any():
                is_determined = self.is_known[indices] | np.outer(has_variance, has_variance)
                estimates[indices[upper]] = _complete_correlation_matrix(estimates[indices], is_determined)[upper]
        return estimates


def iterate_correlated_blocks(transform: ParameterTransform) -> Iterator[np.ndarray]:
    """Yield the part of `build_index_matrix` for each block of correlated normal effects."""
    for distribution, section in zip(transform.space.distributions, transform.sections.distributions, strict=True):
        if isinstance(distribution, Normal):
            indices = build_index_matrix(distribution, section.start)
            yield from (indices[np.ix_(block, block)] for block in distribution.effects.blocks)


def build_index_matrix(distribution: Normal, first: int) -> np.ndarray:
    """Return a symmetric matrix of parameter indices, counted from `first`, with the sds on the diagonal."""
    indices = np.diag(first + np.arange(len(distribution.sds)))
    for index, (a, b) in enumerate(distribution.correlations, first + len(distribution.sds)):
        indices[a, b] = indices[b, a] = index
    return indices


def _split_sections(transform: ParameterTransform) -> list[list[Parameter]]:
    """Return the parameters that precede the effects' distributions, and then those of each distribution."""
    starts = [0, *(section.start for section in transform.sections.distributions), len(transform.parameters)]
    return [transform.parameters[start:stop] for start, stop in itertools.pairwise(starts)]


def _increase_free_sds(values: np.ndarray, free_indices: np.ndarray, sds: np.ndarray, covariance: float) -> None:
    """Scale `values[free_indices]` up until `covariance` is a correlation of at most 1/2 between the two `sds`."""
    if len(free_indices) and sds.all() and 2 * covariance > abs(sds.prod()):
        values[free_indices] *= (2 * covariance / abs(sds.prod())) ** (1 / len(free_indices))


def _complete_correlation_matrix(correlations: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Move the unknown entries towards a positive definite matrix, by alternating projections (Higham 2002)."""
    is_diagonal = np.eye(len(is_known), dtype=bool)
    matrix, is_known = np.where(is_diagonal, 1.0, correlations), is_known | is_diagonal
    if is_known.all() or np.abs(matrix).max() > 1:
        return matrix
    for floor in _EIGENVALUE_FLOORS:
        eigenvalues, vectors = np.linalg.eigh(matrix)
        if eigenvalues[0] > floor / 2:
            break
        matrix = np.where(is_known, matrix, np.clip((vectors * eigenvalues.clip(min=floor)) @ vectors.T, -1, 1))
    return matrix
