"""Replaces the interpreted scores and Hessian with the fused kernel's, for the models that it supports."""

from dataclasses import replace

import numpy as np

from marglik.likelihood.grouped.fast_paths.features import SupportedFeatures, has_only_supported_features
from marglik.likelihood.grouped.fast_paths.fused.density import FUSED_DENSITY_FEATURES
from marglik.likelihood.grouped.fast_paths.fused.score_kernel import ScoreSums, compute_mean_scores
from marglik.model.block import Block
from marglik.model.effects import Mixture, Normal
from marglik.model.families import DensityKernel
from marglik.model.model import Model
from marglik.numerics.integrand import Query
from marglik.numerics.lanes import LANES
from marglik.numerics.memory import Record
from marglik.numerics.recurrence import list_index_pairs
from marglik.quadrature.integrand import Integrand
from marglik.quadrature.layer_integrator import PosteriorNodes
from marglik.quadrature.scores import Sensitivity

_FEATURES: SupportedFeatures = {
    **FUSED_DENSITY_FEATURES,
    # The only parameters may be the fixed effects and the entries of Cholesky factors.
    "density_kernel": (
        DensityKernel.BERNOULLI_LOGIT,
        DensityKernel.BERNOULLI_PROBIT,
        DensityKernel.BERNOULLI_CLOGLOG,
        DensityKernel.POISSON_LOG,
    ),
    "distribution": (Normal, Mixture),
}
# Heuristic: with more, most columns are usually a factor's indicators, whose zeros the interpreted Hessian skips.
_MAX_HESSIAN_COEFFICIENTS = 64


def fuse_scores(block: Block, integrand: Integrand, sensitivity: Sensitivity, order: int) -> Sensitivity:
    """Return `sensitivity` unchanged unless `integrand` has a fused density and the model is supported."""
    if integrand.fused_density is None or not has_only_supported_features(block, _FEATURES):
        return sensitivity
    if order > 1 and len(block.design.x) > _MAX_HESSIAN_COEFFICIENTS:
        return sensitivity
    return replace(sensitivity, fused=_FusedScoreAccumulator(block, integrand.fused_density[1](), order))


class _FusedScoreAccumulator:
    """Implements `FusedScores`. score_kernel.py has the equations."""

    def __init__(self, block: Block, rows: Record, order: int) -> None:
        model, x = block.model, block.design.x
        self.block, self.rows, self.loadings = block, rows, _list_loading_indices(model)
        self.parameter_count = len(x) + len(self.loadings)
        pair_count = len(list_index_pairs(model.coordinate_count + 1)) * (order > 1)
        self.sums = ScoreSums(
            x=x.ctypes.data,
            x_stride=x.strides[0] // x.itemsize,
            fixed_count=len(x),
            loading_count=len(self.loadings),
            loadings=np.array(self.loadings),
            padded_row_count=x.shape[1] + LANES,
        )
        self.sums.allocate_fields(
            multipliers=LANES * (model.coordinate_count + 1),
            slopes=LANES * rows.row_capacity,
            scores=LANES * self.parameter_count,
            y=rows.row_capacity,
            mean_slopes=LANES * rows.row_capacity,
            mean_scores=LANES * len(self.loadings),
            curvatures=LANES * pair_count * rows.row_capacity,
        )
        if order > 1:
            self.sums.score_products = np.zeros((len(list_index_pairs(self.parameter_count)), LANES))
            self.sums.mean_curvatures = np.zeros((pair_count, self.sums.padded_row_count))

    def compute_scores(self, posterior: PosteriorNodes, coordinates: tuple[int, ...], scales: np.ndarray) -> np.ndarray:
        tasks, scores = posterior.tasks, np.empty((len(posterior.tasks), self.parameter_count))
        width = self.block.model.coordinate_count
        query = Query(width=width, coordinates=np.array(coordinates, np.int64), dimension=len(coordinates))
        records = self.rows.address, query.address, self.sums.address
        nodes = posterior.spans, posterior.nodes, posterior.weights
        compute_mean_scores(*records, self.block.step_ranges[tasks.groups], tasks.points, scales, *nodes, scores)
        return scores

    def compute_second_moments(self) -> np.ndarray:
        design, width = self.block.design, self.block.model.coordinate_count
        moments = np.zeros((self.parameter_count, self.parameter_count))
        moments[np.tril_indices(self.parameter_count)] = self.sums.score_products.sum(axis=1)
        moments += np.tril(moments, -1).T
        terms, coordinates = np.array(self.loadings).T
        z = np.vstack([grouping.z for grouping in design.groupings])
        # For each multiplier: the indices of the parameters that have it, and their columns.
        indices = [*(len(design.x) + np.flatnonzero(coordinates == c) for c in range(width)), np.arange(len(design.x))]
        columns = [*(z[terms[coordinates == c]] for c in range(width)), design.x]
        for (a, b), curvatures in zip(list_index_pairs(width + 1), self.sums.mean_curvatures[:, :-LANES], strict=True):
            product = columns[a] @ (columns[b] * curvatures).T
            moments[np.ix_(indices[a], indices[b])] += product
            moments[np.ix_(indices[b], indices[a])] += product.T * (a != b)
        return moments


def _list_loading_indices(model: Model) -> list[tuple[int, int]]:
    """Return the term and the coordinate of each entry of the distributions' Cholesky factors."""
    indices, first_term = [], 0
    for distribution, end in zip(model.distributions, model.layout.first_coordinates[1:], strict=True):
        assert isinstance(distribution, Normal)
        indices += [(first_term + i, end - len(distribution.sds) + j) for i, j in distribution.factor]
        first_term += len(distribution.sds)
    return indices
