"""Globally adaptive quadrature in one coordinate, for kinks, jumps, sharp steps and several modes.

Each panel is integrated by the rule of Clenshaw and Curtis (1960), whose nodes include both ends, so no jump lies
outside them. A panel's error is its length times the absolute sum of its last Chebyshev coefficients. The panel with
the largest error is halved until the total meets the tolerance, as in QUADPACK's QAG (Piessens et al. 1983).
"""

import math

import numpy as np
from numpy.polynomial import chebyshev

from marglik.numerics import special
from marglik.numerics.compiled import routine
from marglik.numerics.lanes import LANES, broadcast, load, reduce_sum, select, store
from marglik.numerics.memory import Floats, allocate_on_stack, get_pointer
from marglik.quadrature.rules.concave_mode import MODE_CENTRE, MODE_LOG_VALUE, MODE_SIZE, MODE_WIDTH
from marglik.quadrature.rules.error_budget import (
    LOG_UNDERFLOW,
    compute_extra_cutoff,
    compute_log_tolerance,
    get_rule_tolerance,
)
from marglik.quadrature.rules.state import (
    QuadratureState,
    evaluate_log_integrand,
    is_cancelled,
    is_storing_nodes,
    store_nodes,
    store_weights,
)

_PANEL_NODES, _MAX_PANELS = 2 * LANES, 2048
_ERROR_COEFFICIENT_COUNT = 4  # two even and two odd, since a single coefficient can vanish by symmetry or by chance
_CHEBYSHEV_NODES = chebyshev.chebpts2(_PANEL_NODES)
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_CHEBYSHEV_NODES, _PANEL_NODES - 1))
_UNIT_NODES = (_CHEBYSHEV_NODES + 1) / 2
_WEIGHTS = np.array([0 if k % 2 else 1 / (1 - k * k) for k in range(_PANEL_NODES)]) @ _TO_COEFFICIENTS
_TO_LAST_COEFFICIENTS = np.ascontiguousarray(_TO_COEFFICIENTS[-_ERROR_COEFFICIENT_COUNT:])
_LOW, _HIGH, _MASS, _ERROR, _VALUES = 0, 1, 2, 3, LANES  # a panel's fields; a mass of -1 marks one to be evaluated
_MIN_RELATIVE_LENGTH = 1e-14  # the nodes of a shorter panel are not distinct doubles

# Heuristic: these trade panels against the risk of cutting a tail early.
_CUTOFF_MARGIN = 6  # in the log, below the tolerance
_SEEDED_TAIL_CHECKS = 4  # a density that needs a seed has deep minima, so one low value does not end a tail
# At a jump the recorded width is tiny. From 30 widths out to a distance of 1e-3, panels grow by 16 rather than 2.
_FAST_GROWTH, _FAST_GROWTH_WIDTHS, _FAST_GROWTH_DISTANCE = 16, 30, 1e-3


@routine
def _integrate_panel(state: QuadratureState, panel: Floats, log_scale: float) -> float:
    """Return the panel's largest log value. Write its mass and error relative to that or a larger `log_scale`."""
    nodes, terms, length = allocate_on_stack(_PANEL_NODES), allocate_on_stack(_PANEL_NODES), panel[_HIGH] - panel[_LOW]
    for k in range(0, _PANEL_NODES, LANES):
        store(nodes, k, panel[_LOW] + length * load(_UNIT_NODES, k))
    evaluate_log_integrand(state, nodes, _PANEL_NODES, _PANEL_NODES, get_pointer(panel, _VALUES))
    max_log_value = -math.inf
    for k in range(_PANEL_NODES):
        max_log_value = max(max_log_value, panel[_VALUES + k])
    for k in range(0, _PANEL_NODES, LANES):
        store(terms, k, length * special.exp(load(panel, _VALUES + k) - max(log_scale, max_log_value)))
    first, second = load(terms, 0), load(terms, LANES)
    panel[_MASS], panel[_ERROR] = reduce_sum(first * load(_WEIGHTS, 0) + second * load(_WEIGHTS, LANES)), 0.0
    for k in range(0, _ERROR_COEFFICIENT_COUNT * _PANEL_NODES, _PANEL_NODES):
        products = first * load(_TO_LAST_COEFFICIENTS, k) + second * load(_TO_LAST_COEFFICIENTS, k + LANES)
        panel[_ERROR] += abs(reduce_sum(products))
    return max_log_value


@routine
def _build_panel_edges(state: QuadratureState, modes: Floats, mode_count: int, cutoff: float, edges: np.ndarray) -> int:
    """Write the first panels' sorted edges, and return their number.

    The edges double their distance from each mode, up to half-way to the next mode or until the tail is below `cutoff`.
    """
    nodes, values, count = allocate_on_stack(LANES), allocate_on_stack(LANES), 0
    for m in range(mode_count):
        width, centre = modes[MODE_SIZE * m + MODE_WIDTH], modes[MODE_SIZE * m + MODE_CENTRE]
        edges[count] = centre
        count += 1
        for side in (-1.0, 1.0):
            max_distance = math.inf
            for other in range(mode_count):
                gap = side * (modes[MODE_SIZE * other + MODE_CENTRE] - centre)
                max_distance = min(max_distance, 0.5 * gap) if gap > 0 else max_distance
            distance, remaining_tail_checks = 2 * width, _SEEDED_TAIL_CHECKS if state.problem.seed_context else 1
            while distance < max_distance and count < _MAX_PANELS // 2:
                edges[count] = centre + side * distance
                count += 1
                if max_distance == math.inf:
                    store(nodes, 0, broadcast(edges[count - 1]))
                    evaluate_log_integrand(state, nodes, LANES, 1, values)
                    remaining_tail_checks -= values[0] + math.log(max(distance, 1.0)) < cutoff
                    if remaining_tail_checks == 0:
                        break
                doubles = distance > _FAST_GROWTH_DISTANCE or distance < _FAST_GROWTH_WIDTHS * width
                distance *= 2 if doubles else _FAST_GROWTH
    for i in range(1, count):
        while i > 0 and edges[i - 1] > edges[i]:
            edges[i - 1], edges[i] = edges[i], edges[i - 1]
            i -= 1
    return count


@routine
def integrate_by_bisection(state: QuadratureState, modes: Floats, mode_count: int) -> None:
    tolerance, log_scale, log_mass = get_rule_tolerance(state), -math.inf, -math.inf
    for m in range(mode_count):
        mode = get_pointer(modes, MODE_SIZE * m)
        log_scale = max(log_scale, mode[MODE_LOG_VALUE])
        log_mass = max(log_mass, mode[MODE_LOG_VALUE] + math.log(mode[MODE_WIDTH]))
    cutoff = log_mass + compute_log_tolerance(tolerance) - _CUTOFF_MARGIN - state.options.tail_margin
    cutoff -= compute_extra_cutoff(state, state.result.min_width)
    edges, panels = np.empty(_MAX_PANELS), np.empty((_MAX_PANELS, _VALUES + _PANEL_NODES))
    count = _build_panel_edges(state, modes, mode_count, cutoff, edges) - 1
    covers_tails = count < _MAX_PANELS // 2 - 1
    for i in range(count):
        panels[i, _LOW], panels[i, _HIGH], panels[i, _MASS] = edges[i], edges[i + 1], -1.0
    while True:
        for i in range(count):
            if panels[i, _MASS] < 0:
                max_log_value = _integrate_panel(state, get_pointer(panels, i * panels.shape[1]), log_scale)
                for other in range(count if max_log_value > log_scale else 0):
                    if other != i and panels[other, _MASS] >= 0:
                        panels[other, _MASS] *= math.exp(log_scale - max_log_value)
                        panels[other, _ERROR] *= math.exp(log_scale - max_log_value)
                log_scale = max(log_scale, max_log_value)
        mass, error, worst = 0.0, 0.0, 0
        for i in range(count):
            mass, error = mass + panels[i, _MASS], error + panels[i, _ERROR]
            worst = i if panels[i, _ERROR] > panels[worst, _ERROR] else worst
        error = error / mass + 2 * math.exp(cutoff - log_scale) / mass  # the panels and the two tails
        low, high = panels[worst, _LOW], panels[worst, _HIGH]
        is_exhausted = count == _MAX_PANELS or high - low < _MIN_RELATIVE_LENGTH * abs(high)
        if error <= tolerance or is_exhausted or is_cancelled(state):
            break
        panels[count, _LOW], panels[count, _HIGH], panels[count, _MASS] = 0.5 * (low + high), high, -1.0
        panels[worst, _HIGH], panels[worst, _MASS] = 0.5 * (low + high), -1.0
        count += 1
    state.result.value = log_scale + math.log(mass)
    state.result.error = error if covers_tails and mass > 0 else math.inf
    for i in range(count if is_storing_nodes(state) else 0):
        length = panels[i, _HIGH] - panels[i, _LOW]
        for k in range(0, _PANEL_NODES if panels[i, _MASS] > math.exp(cutoff - log_scale) else 0, LANES):
            value = load(panels, i * panels.shape[1] + _VALUES + k) - log_scale
            store_nodes(state, 0, panels[i, _LOW] + length * load(_UNIT_NODES, k))
            store_weights(state, select(value > LOG_UNDERFLOW, length * load(_WEIGHTS, k) * special.exp(value), 0.0))
