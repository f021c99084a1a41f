"""Evaluates a recurrence at one point for each group, rather than at many nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.execution.context import get_execution_context
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.lanes import LANES
from marglik.numerics.recurrence import Recurrence
from marglik.numerics.symbolic import Expr, find_symbols
from marglik.quadrature.averages import RecurrenceAverager
from marglik.quadrature.integrand import Integrand, make_node_symbol
from marglik.quadrature.layer_integrator import IntegrationTasks, PosteriorNodes


@dataclass(frozen=True)
class _ExpressionBatch:
    """Expressions, with the inputs that they read at some of the steps."""

    expressions: Sequence[Expr]
    values_by_symbol: dict[Expr, np.ndarray | float]
    coordinates: list[int]

    @staticmethod
    def build(
        expressions: Sequence[Expr], integrand: Integrand, steps: np.ndarray | slice = slice(None)
    ) -> _ExpressionBatch:
        symbols = find_symbols(*expressions)
        inputs = {key: integrand.inputs[key] for key in symbols if key.value[0] != "node"}
        values_by_symbol = {
            key: value[steps] if isinstance(value, np.ndarray) else value for key, value in inputs.items()
        }
        return _ExpressionBatch(expressions, values_by_symbol, [key.value[1] for key in symbols if key not in inputs])

    def evaluate_at(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        get_execution_context().check_cancellation()
        values = evaluate_expressions(
            self.expressions,
            self.values_by_symbol | {make_node_symbol(c): points[:, c][owners] for c in self.coordinates},
        )
        return np.broadcast_to(values, (len(values), len(owners)))


class PointwiseEvaluator:
    """`points` has a row for each group of the last layer, or any number of rows if the recurrence has no steps.

    Steps that carry no state are vectorised across steps, which fills the lanes that a single node would leave empty.
    """

    def __init__(self, integrand: Integrand, recurrence: Recurrence) -> None:
        self._integrand, self._prior = integrand, _ExpressionBatch.build(recurrence.prior, integrand)
        has_unscored_steps = recurrence.steps and (integrand.rows[:, 0] < integrand.rows[:, 2]).any()
        is_sequential = has_unscored_steps or any(step.updates for step in recurrence.steps)
        self._sequential_averager = RecurrenceAverager(integrand, recurrence) if is_sequential else None
        self._sum_count = max([len(recurrence.prior), *(len(step.terms) for step in recurrence.steps)])
        self._output_count = max((len(step.outputs) for step in recurrence.steps), default=0)
        self._kinds = []
        for kind, step in enumerate(() if self._sequential_averager else recurrence.steps):
            if len(steps := np.flatnonzero(integrand.kinds == kind)):
                sizes = np.diff(np.searchsorted(steps, integrand.rows[:, 0]), append=len(steps))
                self._kinds.append(
                    (step, steps, sizes, _ExpressionBatch.build([*step.terms, *step.outputs], integrand, steps))
                )

    def compute_sums(self, points: np.ndarray) -> np.ndarray:
        """Return an array of shape (groups, sums)."""
        if self._sequential_averager:
            return self._run_sequentially(self._sequential_averager, points)
        groups, sums = np.arange(len(points)), np.zeros((self._sum_count, len(points)))
        sums[: len(self._prior.expressions)] = self._prior.evaluate_at(points, groups)
        for step, _, sizes, batch in self._kinds:
            terms, starts = batch.evaluate_at(points, groups.repeat(sizes))[: len(step.terms)], np.cumsum(sizes) - sizes
            with np.errstate(invalid="ignore", over="ignore"):
                sums[: len(terms), sizes > 0] += np.add.reduceat(terms, starts[sizes > 0], axis=1)
        return sums.T

    def compute_outputs(self, points: np.ndarray) -> np.ndarray:
        """Return an array of shape (outputs, steps)."""
        outputs = np.zeros((self._output_count, len(self._integrand.kinds)))
        if self._sequential_averager:
            self._sequential_averager.outputs = outputs
            self._run_sequentially(self._sequential_averager, points)
        for step, steps, sizes, batch in self._kinds:
            values = batch.evaluate_at(points, np.arange(len(points)).repeat(sizes))[len(step.terms) :]
            outputs[: len(values), steps] = values
        return outputs

    @staticmethod
    def _run_sequentially(averager: RecurrenceAverager, points: np.ndarray) -> np.ndarray:
        groups = np.arange(len(points))
        tasks, spans = IntegrationTasks(groups, np.empty(len(groups)), points), np.tile([0, LANES], (len(groups), 1))
        single = PosteriorNodes(0, groups, tasks, np.empty(0), spans, np.empty((0, LANES)), np.eye(LANES)[0])
        return averager.compute_averages(single, (), np.ones(len(groups)))[0]
