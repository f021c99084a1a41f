"""The informative clusters: those with both outcomes. The others have a conditional likelihood of 1."""

import itertools
from dataclasses import dataclass

import numpy as np

from marglik.analysis.clusters import find_counted_rows
from marglik.analysis.separation import get_constraint_batch_size, require_no_separating_direction
from marglik.design.design import Design
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context


@dataclass(frozen=True)
class MatchedSets:
    x: np.ndarray  # (p, rows), centred in each cluster
    events: np.ndarray
    trials: np.ndarray
    offset: np.ndarray
    starts: np.ndarray  # the offset of each cluster's first row, followed by the row count
    weights: np.ndarray  # by cluster

    @staticmethod
    @np.errstate(over="ignore", invalid="ignore")  # require_moderate_scales rejects a column that overflows
    def from_design(design: Design, terms: list[int]) -> MatchedSets:
        starts = design.starts
        trials = np.broadcast_to(1.0, len(design.y)) if design.trials is None else design.trials
        events = np.add.reduceat(design.y, starts[:-1])
        is_informative = (events > 0) & (events < np.add.reduceat(trials, starts[:-1])) & (design.weights > 0)
        if not terms or not is_informative.any():
            cause = "cluster has both outcomes" if terms else "term is present besides the intercept"
            detail = f"No {cause}, so conditioning leaves nothing to estimate. Use /v1/fit or /v1/gee."
            raise MarglikError("not_identified", detail, "/model/formula")
        rows = np.flatnonzero(find_counted_rows(design) & np.repeat(is_informative, np.diff(starts)))
        starts = np.r_[np.searchsorted(rows, starts[:-1][is_informative]), len(rows)]
        x, sizes = np.empty((len(terms), len(rows))), np.diff(starts)
        first_rows = rows[starts[:-1]].repeat(sizes)
        for column, term in zip(x, terms, strict=True):
            get_execution_context().check_cancellation()
            column[:] = design.x[term, rows] - design.x[term, first_rows]  # so that a constant becomes exactly 0
            column -= (np.add.reduceat(column, starts[:-1]) / sizes).repeat(sizes)
        offset = np.zeros(len(rows)) if design.offset is None else design.offset[rows] - design.offset[first_rows]
        return MatchedSets(x, design.y[rows], trials[rows], offset, starts, design.weights[is_informative])

    def split(self, row_count: int) -> list[MatchedSets]:
        """Return views of whole clusters, with about `row_count` rows in each."""
        bounds = np.unique(np.searchsorted(self.starts, np.r_[: len(self.events) : row_count, len(self.events)]))
        parts = []
        for first, last in itertools.pairwise(bounds.tolist()):
            starts = self.starts[first : last + 1]
            by_row = (array[..., starts[0] : starts[-1]] for array in (self.x, self.events, self.trials, self.offset))
            parts.append(MatchedSets(*by_row, starts - starts[0], self.weights[first:last]))  # type: ignore[call-arg]
        return parts

    def require_no_separation(self, basis: np.ndarray, names: list[str]) -> None:
        """Reject a direction along which no event has a lower predictor than a non-event of its cluster.

        The constraints are the differences x_case - x_control within each cluster.
        """
        first_rows, sizes = self.starts[:-1], np.diff(self.starts)
        is_case, is_control = self.events > 0, self.events < self.trials
        n_cases, n_controls = (
            np.add.reduceat(mask, first_rows, dtype=float).repeat(sizes) for mask in (is_case, is_control)
        )

        def find_violated(direction: np.ndarray) -> np.ndarray:
            predictors = direction @ basis @ self.x
            case_values, control_values = (
                np.where(is_case, predictors, np.inf),
                np.where(is_control, -predictors, np.inf),
            )
            margins = np.minimum.reduceat(case_values, first_rows) + np.minimum.reduceat(control_values, first_rows)
            count = min(get_constraint_batch_size(len(names)), len(margins))
            worst_clusters = [slice(*self.starts[k : k + 2]) for k in np.argpartition(margins, count - 1)[:count]]
            case, control = (
                [cluster.start + values[cluster].argmin() for cluster in worst_clusters]
                for values in (case_values, control_values)
            )
            return basis @ (self.x[:, case] - self.x[:, control])

        require_no_separating_direction(
            basis @ (self.x @ (is_case * n_controls - is_control * n_cases)), find_violated, basis, names
        )
