"""Integrals that need no refinement: a weighted sum over given nodes, and a normal kernel."""

import math

import numpy as np

from marglik.numerics import special
from marglik.numerics.compiled import routine
from marglik.numerics.constants import HALF_LOG_2PI
from marglik.numerics.lanes import LANES, broadcast, load, reduce_sum, round_up_to_lanes, store
from marglik.numerics.memory import Floats, get_address, get_pointer
from marglik.quadrature.rules.affine_transforms import estimate_log_mass, get_centre
from marglik.quadrature.rules.evaluation import MAX_BATCH_NODES
from marglik.quadrature.rules.state import (
    QuadratureState,
    evaluate_log_integrand,
    is_storing_nodes,
    store_nodes,
    store_weights,
)


@routine
def _transform_nodes(state: QuadratureState, offsets: Floats, first: int, lanes: int, nodes: Floats) -> None:
    """Write the table's columns from `first` on to `nodes`, through `offsets` and the group's map if there is one."""
    d, options = state.dimension, state.options
    stride = round_up_to_lanes(options.node_count)
    for c in range(d):
        for k in range(0, lanes, LANES):
            u = load(options.node_table, c * stride + first + k)
            if get_address(options.node_maps):
                row = get_pointer(options.node_maps, (state.workspace.group * d + c) * (d + state.width + 1))
                u = broadcast(row[d + state.width])
                for j in range(d):
                    u += row[j] * (load(options.node_table, j * stride + first + k) + offsets[j])
                for j in range(state.width):
                    u += row[d + j] * state.point[j]
            store(nodes, c * MAX_BATCH_NODES + k, u)


@routine
def _sum_block(state: QuadratureState, offsets: Floats) -> float:
    """Return the log of the sum over one copy of the table. Its largest term's node is left in the state's `point`."""
    d, table, count = state.dimension, state.options.node_table, state.options.node_count
    nodes, stride = state.workspace.buffer, round_up_to_lanes(count)
    values, best = np.empty(stride), 0
    for first in range(0, count, MAX_BATCH_NODES):
        _transform_nodes(state, offsets, first, min(MAX_BATCH_NODES, stride - first), nodes)
        batch_size = min(MAX_BATCH_NODES, count - first)
        evaluate_log_integrand(state, nodes, MAX_BATCH_NODES, batch_size, get_pointer(values, first))
    for k in range(stride):
        values[k] = values[k] + table[d * stride + k] if k < count else -math.inf
        best = k if values[k] > values[best] else best
    for c in range(d):
        state.point[state.coordinates[c]] = table[c * stride + best]
    if values[best] == -math.inf:
        return -math.inf
    sums = broadcast(0.0)
    for k in range(0, stride, LANES):
        weights = special.exp(load(values, k) - values[best])
        sums += weights
        if is_storing_nodes(state):
            for c in range(d):
                store_nodes(state, c, load(table, c * stride + k))
            store_weights(state, weights)
    return values[best] + math.log(reduce_sum(sums)) + offsets[d]


@routine
def sum_fixed_nodes(state: QuadratureState) -> None:
    """Compute log Σ w_k exp(g(u_k)).

    The rows of `node_table` are the nodes' coordinates and then their log weights, padded to whole vectors. The table
    is used once for each row of `block_offsets`, which is added to every column: a large product rule is never held in
    memory. Nodes can be stored only if there is one block and no `node_maps`, as for a discrete distribution.
    """
    options, value = state.options, -math.inf
    for block in range(options.block_count):
        block_value = _sum_block(state, get_pointer(options.block_offsets, block * (state.dimension + 1)))
        value = np.logaddexp(value, block_value) if block else block_value
    state.result.value, state.result.error = value, 0.0


@routine
def integrate_normal_kernel(state: QuadratureState, mode: Floats) -> None:
    """Compute log I = g(centre) + log det A + (d / 2) log 2π, which is exact if g is quadratic.

    The stored nodes are the fully symmetric rule of degree 5 (McNamee and Stenger 1967), which is exact for scores and
    their products. In the mode's coordinates its 2d² + 1 nodes and their weights are

        0: 1 + d (d - 7) / 18,    ±√3 e_i: (4 - d) / 18,    √3 (±e_i ± e_j): 1 / 36.
    """
    d = state.dimension
    state.result.value, state.result.error = estimate_log_mass(mode, d) + d * HALF_LOG_2PI, 0.0
    if not is_storing_nodes(state):
        return
    nodes, stride = state.workspace.buffer, round_up_to_lanes(2 * d * d + 1)
    for c in range(d + 1):  # row d holds the weights
        row, centre, k = get_pointer(nodes, c * stride), get_centre(mode, d)[c] if c < d else 0.0, 1
        for first in range(0, stride, LANES):
            store(row, first, broadcast(centre))
        row[0] = centre if c < d else 1 + d * (d - 7) / 18
        for i in range(d):
            for j in range(-i, i + 1):  # the second axis is |j| - 1, with the sign of j; there is none if j is 0
                if c == d:
                    row[k] = row[k + 1] = 1 / 36 if j else (4 - d) / 18
                else:
                    shift = mode[c * d + i] + (math.copysign(1.0, j) * mode[c * d + abs(j) - 1] if j else 0.0)
                    row[k], row[k + 1] = centre + math.sqrt(3) * shift, centre - math.sqrt(3) * shift
                k += 2
    for k in range(0, stride, LANES):
        for c in range(d):
            store_nodes(state, c, load(nodes, c * stride + k))
        store_weights(state, load(nodes, d * stride + k))
