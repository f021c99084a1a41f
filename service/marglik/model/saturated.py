"""The saturated log likelihood and the surrogate density, which bound and seed the search for distant modes."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from marglik.model import residual_correlation
from marglik.model.model import Model
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.recurrence import Recurrence, RecurrenceStep
from marglik.numerics.symbolic import Expr, find_symbols

# The density of a zero response under proportional error is unbounded. This is -log of the smallest positive float.
_MAX_ROW_LOG_DENSITY = 745.0


def compute_saturated(
    model: Model,
    used_kinds: frozenset[int],
    inputs: Mapping[Expr, np.ndarray | float],
    kinds: np.ndarray,
    step_ranges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return sum_j max_mean log p(y_j | mean), and the number of scored rows, for each range in `step_ranges`.

    Returns None if no step in `used_kinds` scores a response.
    """
    terms, input_symbols = _build_saturated_terms(model, used_kinds)
    if not terms:
        return None
    by_kind = evaluate_expressions(terms.values(), {key: inputs[key] for key in input_symbols})
    totals = np.zeros((2, len(kinds) + 1))
    for kind, values in zip(terms, by_kind, strict=True):
        np.copyto(totals[0, 1:], np.fmin(values, _MAX_ROW_LOG_DENSITY), where=kinds == kind)
        totals[1, 1:] += kinds == kind
    log_densities, row_counts = totals.cumsum(axis=1)
    stop, first_scored = step_ranges[:, 1], step_ranges[:, 2]
    return log_densities[stop] - log_densities[first_scored], row_counts[stop] - row_counts[first_scored]


@functools.lru_cache(256)
def _build_saturated_terms(model: Model, used_kinds: frozenset[int]) -> tuple[dict[int, Expr], list[Expr]]:
    """Return the maximal log density of each used kind of scoring step, and the symbols that those read."""
    terms = model.family.build_saturated_log_densities()
    if model.correlation:
        terms = (terms[0] + residual_correlation.build_log_precision_gain(model.correlation),)
    first_kind = model.predictor.dynamics_kind_count
    by_kind = {kind: term for kind, term in enumerate(terms, first_kind) if kind in used_kinds}
    return by_kind, find_symbols(*by_kind.values())


@functools.lru_cache(256)
def build_surrogate(model: Model, used_kinds: frozenset[int]) -> Recurrence | None:
    """Return a log density that is not flat where the mean is near 0; None if the model's own is not flat there."""
    if model.predictor.is_additive or not _build_saturated_terms(model, used_kinds)[0]:
        return None
    terms = model.family.build_surrogate_log_densities(model.build_mean())
    terms = terms[:1] if model.correlation else terms  # correlated rows have one kind
    return build_scoring_recurrence(model, used_kinds, [(term,) for term in terms]) if terms else None


def build_scoring_recurrence(model: Model, used_kinds: frozenset[int], terms: Sequence[tuple[Expr, ...]]) -> Recurrence:
    """Return a recurrence that runs the dynamics and sums `terms[k]` at rows of kind k. Later kinds add nothing."""
    row_kind_count = max(used_kinds) + 1 - model.predictor.dynamics_kind_count
    steps = [RecurrenceStep(terms[kind] if kind < len(terms) else ()) for kind in range(row_kind_count)]
    return model.assemble_recurrence(used_kinds, steps)
