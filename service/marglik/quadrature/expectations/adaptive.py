"""log E[f(b)] for a positive function f of the effects, row by row, to a relative tolerance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.recurrence import Recurrence, RecurrenceStep
from marglik.numerics.symbolic import Expr, find_symbols
from marglik.quadrature.adaptive import integrate_groups
from marglik.quadrature.averages import ExpectationAccumulator
from marglik.quadrature.integrand import Integrand, Layer

ExpressionInputs = Mapping[Expr, np.ndarray | float]
MOMENT_TOLERANCE = 1e-10  # the documented relative accuracy of moments under a linear predictor
EPSILON = 2.0**-52
# A heuristic factor of 50 below MOMENT_TOLERANCE, since moments are differences and ratios of these integrals.
_INTEGRAL_TOLERANCE = 2e-12


@dataclass(frozen=True)
class LogExpectations:
    log_values: np.ndarray  # log E[f]
    errors: np.ndarray  # absolute errors of log_values
    averages: np.ndarray  # (outputs, rows): E[f g] / E[f] for each output g


def integrate_expectation(
    log_function: Expr,
    layers: Sequence[Layer],
    inputs: ExpressionInputs,
    outputs: Sequence[Expr] = (),
    *,
    has_reliable_curvature: bool = False,
) -> LogExpectations:
    """Integrate exp(log_function) over the layers' coordinates. Duplicate rows are integrated once.

    `has_reliable_curvature` asserts that every sharp feature of log_function shows in its second derivative.
    """
    if not layers:
        values = evaluate_expressions([log_function, *outputs], inputs)
        return LogExpectations(values[0], np.zeros(values.shape[1]), values[1:])
    distinct_rows, inverse = find_distinct_rows(inputs, [log_function, *outputs])
    count = len(distinct_rows)
    steps = np.arange(count)
    integrand = Integrand(
        tuple(layers),
        1 + max(coordinate for layer in layers for coordinate in layer.coordinates),
        Recurrence((RecurrenceStep((log_function,)),)),
        np.zeros(count, np.uint8),
        np.column_stack([steps, steps + 1, steps]),
        select_rows(inputs, distinct_rows),
        has_reliable_curvature=has_reliable_curvature,
    )
    visitor = ExpectationAccumulator(integrand, Recurrence((RecurrenceStep(tuple(outputs)),))) if outputs else None
    integrals = integrate_groups(integrand, np.full(count, _INTEGRAL_TOLERANCE), visitor=visitor)
    assert integrals.errors is not None
    averages = visitor.sums.T if visitor else np.empty((0, count))
    return LogExpectations(integrals.values[inverse], integrals.errors[inverse], averages[:, inverse])


def select_rows(inputs: ExpressionInputs, rows: np.ndarray | slice) -> dict[Expr, np.ndarray | float]:
    return {key: value[rows] if isinstance(value, np.ndarray) else value for key, value in inputs.items()}


def select_scalars(inputs: ExpressionInputs) -> dict[Expr, np.ndarray | float]:
    """Return the inputs that are not columns."""
    return {key: value for key, value in inputs.items() if not isinstance(value, np.ndarray)}


def count_rows(inputs: ExpressionInputs) -> int:
    return next(len(value) for value in inputs.values() if isinstance(value, np.ndarray))


def find_distinct_rows(inputs: ExpressionInputs, expressions: Sequence[Expr]) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique`'s index and inverse for the rows, comparing only the columns that `expressions` read."""
    values = (inputs.get(key) for key in find_symbols(*expressions))
    columns = np.array([value for value in values if isinstance(value, np.ndarray)] or [np.zeros(count_rows(inputs))])
    order = np.lexsort(columns)
    is_first = np.r_[True, (columns[:, order[1:]] != columns[:, order[:-1]]).any(axis=0)]
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse
