"""Posterior expectations, E[f] ≈ Σ w_k f(u_k), on the normalised nodes of an integral."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from marglik.execution.context import get_execution_context
from marglik.numerics.integrand import Query
from marglik.numerics.recurrence import Recurrence
from marglik.quadrature.integrand import Integrand
from marglik.quadrature.layer_integrator import LayerIntegrator, PosteriorNodes
from marglik.quadrature.program import compile_program
from marglik.quadrature.runner import average_over_nodes

_NO_DESIGNS, _NO_SLOTS, _NO_PRODUCTS = np.empty((0, 0, 0)), np.empty(0, np.int64), np.empty((0, 0))


@dataclass(frozen=True)
class ScoreLayout:
    """Maps a recurrence's first derivatives to the parameters."""

    designs: np.ndarray  # (channels, steps, the first parameters)
    slots: np.ndarray  # the parameter of each direction
    products: np.ndarray  # accumulates the gradient's second moments; empty if they are not needed


class RecurrenceAverager:
    """Averages one recurrence. `outputs` accumulates its outputs for each step, over all the calls."""

    def __init__(self, integrand: Integrand, recurrence: Recurrence, layout: ScoreLayout | None = None) -> None:
        program = compile_program(recurrence, integrand.width)
        self.integrand, self.loaded = integrand, program.load(integrand.inputs, integrand.kinds)
        self.layout = layout or ScoreLayout(_NO_DESIGNS, _NO_SLOTS, _NO_PRODUCTS)
        self.has_steps, self.sum_count = bool(recurrence.steps), program.sum_count
        self.outputs = np.zeros((program.output_count, len(integrand.kinds)))

    def compute_averages(
        self, posterior: PosteriorNodes, coordinates: tuple[int, ...], scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each task's mean sums, and its mean outputs multiplied by the layout's designs."""
        tasks, layout = posterior.tasks, self.layout
        query = Query(
            width=self.integrand.width, coordinates=np.array(coordinates, np.int64), dimension=len(coordinates)
        )
        rows = self.integrand.rows[tasks.groups] if self.has_steps else np.zeros((len(tasks), 3), np.int64)
        sums, linear = np.zeros((len(tasks), self.sum_count)), np.zeros((len(tasks), layout.designs.shape[2]))
        average_over_nodes(
            self.loaded.address,
            query.address,
            rows,
            tasks.points,
            scales,
            posterior.spans,
            posterior.nodes,
            posterior.weights,
            layout.designs,
            layout.slots,
            sums,
            self.outputs,
            linear,
            layout.products,
        )
        get_execution_context().check_cancellation()
        return sums, linear


class ExpectationAccumulator:
    """A visitor. `sums` has a row for each group of the last layer. The recurrence may read the outer coordinates."""

    def __init__(self, integrand: Integrand, recurrence: Recurrence, extras: np.ndarray | None = None) -> None:
        """`extras` gives each of those groups further coordinates, such as centres to take moments about."""
        self.extras = np.empty((len(integrand.rows), 0)) if extras is None else extras
        self.averager = RecurrenceAverager(replace(integrand, width=integrand.width + self.extras.shape[1]), recurrence)
        self.sums = np.zeros((len(integrand.rows), self.averager.sum_count))
        self.outputs = self.averager.outputs

    def __call__(self, integrator: LayerIntegrator, posterior: PosteriorNodes) -> None:
        for leaf, scales in iterate_leaf_posteriors(integrator, posterior, np.ones(len(posterior.tasks))):
            tasks = replace(leaf.tasks, points=np.hstack([leaf.tasks.points, self.extras[leaf.tasks.groups]]))
            sums = self.averager.compute_averages(
                replace(leaf, tasks=tasks), integrator.layers[-1].coordinates, scales
            )[0]
            np.add.at(self.sums, leaf.tasks.groups, scales[:, None] * sums)


def iterate_leaf_posteriors(
    integrator: LayerIntegrator, posterior: PosteriorNodes, scales: np.ndarray
) -> Iterator[tuple[PosteriorNodes, np.ndarray]]:
    """Yield the last layer's posteriors under this one, with the product of each task's outer weights."""
    if posterior.depth == len(integrator.layers) - 1:
        yield posterior, scales
        return
    owners, weights, nodes = integrator.expand_nodes(posterior)
    for node_indices, tasks in integrator.iterate_inner_tasks(nodes, posterior.depth):
        for inner in integrator.iterate_posteriors(tasks, posterior.depth + 1):
            outer = node_indices[inner.task_indices]
            yield from iterate_leaf_posteriors(integrator, inner, scales[owners[outer]] * weights[outer])
