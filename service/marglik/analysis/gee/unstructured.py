"""The unstructured working correlation: one parameter for each pair of times."""

from typing import Any

import numpy as np

from marglik.analysis.gee.batches import ClusterBatch, split_into_chunks
from marglik.analysis.gee.correlation import MIN_EIGENVALUE, CorrelationStructure, build_indefinite_correlation_error
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context


class Unstructured(CorrelationStructure):
    def __init__(self, batches: list[ClusterBatch], time: np.ndarray) -> None:
        self.times = np.unique(np.concatenate([np.unique(time[batch.rows]) for batch in batches]))
        if len(self.times) > (limit := get_execution_context().settings.max_dependence_rows):
            raise MarglikError(
                "too_large",
                f"An unstructured correlation takes at most {limit} distinct times, not {len(self.times)}. "
                "Give `time` a column of visit numbers, or choose ar1.",
                "/time",
            )
        self.time_indices = {batch: np.searchsorted(self.times, time[batch.rows]) for batch in batches}
        self.pair_counts = self._sum_pairwise_products({batch: np.ones(batch.rows.shape) for batch in batches})
        self.parameter_count = int(np.count_nonzero(np.triu(self.pair_counts, 1)))
        self.matrix = np.eye(len(self.times))
        # Clusters with the same times share a Cholesky factor. For each batch: the first cluster of each pattern of
        # times, and each cluster's pattern.
        self.patterns = {}
        for batch, time_indices in self.time_indices.items():
            keys = time_indices.view(f"V{time_indices[0].nbytes}").ravel()
            self.patterns[batch] = np.unique(keys, return_index=True, return_inverse=True)[1:]

    def fit(self, residuals: dict[ClusterBatch, np.ndarray]) -> None:
        self.matrix = self._sum_pairwise_products(residuals) / np.where(self.pair_counts > 0, self.pair_counts, 1)
        np.fill_diagonal(self.matrix, 1)

    def whiten(self, batch: ClusterBatch, values: np.ndarray) -> np.ndarray:
        first_clusters, pattern = self.patterns[batch]
        whitened = np.empty_like(values)
        for clusters in split_into_chunks(np.arange(len(pattern)), values.shape[-1] ** 2):
            get_execution_context().check_cancellation()
            distinct_patterns, pattern_indices = np.unique(pattern[clusters], return_inverse=True)
            inverses = np.linalg.inv(self._compute_cholesky_factors(batch, first_clusters[distinct_patterns]))
            whitened[:, clusters] = (values[:, clusters].swapaxes(0, 1) @ inverses.mT[pattern_indices]).swapaxes(0, 1)
        return whitened

    def build_matrices(self, batch: ClusterBatch, clusters: np.ndarray) -> np.ndarray:
        time_indices = self.time_indices[batch][clusters]
        return self.matrix[time_indices[:, :, None], time_indices[:, None]]

    def get_response_fields(self) -> dict[str, Any]:
        first, second = np.nonzero(np.triu(self.pair_counts, 1))
        table = {"time": self.times[first], "later_time": self.times[second]}
        return {"pairwise_correlations": table | {"correlation": self.matrix[first, second]}}

    def _compute_cholesky_factors(self, batch: ClusterBatch, clusters: np.ndarray) -> np.ndarray:
        try:
            factors = np.linalg.cholesky(self.build_matrices(batch, clusters))
            if np.einsum("knn->kn", factors).min() ** 2 >= MIN_EIGENVALUE:
                return factors
        except np.linalg.LinAlgError:
            pass
        raise build_indefinite_correlation_error(f"over {len(self.times)} times")

    def _sum_pairwise_products(self, values: dict[ClusterBatch, np.ndarray]) -> np.ndarray:
        """Return, for each pair of times, the weighted sum over clusters of the product of their `values`."""
        total = np.zeros((len(self.times), len(self.times)))
        for batch, value in values.items():
            get_execution_context().check_cancellation()
            by_time = np.zeros((len(value), len(self.times)))
            np.put_along_axis(by_time, self.time_indices[batch], value, axis=1)
            total += by_time.T * batch.weights @ by_time
        return total
