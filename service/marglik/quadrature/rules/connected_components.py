"""Integrates each connected component of the region above the tail cutoff on its own lattice, and sums them.

Every mode starts as a component of its own. If its lattice reaches another mode, the two are merged and integrated
again. Separate lattices let a narrow mode and a wide one have different steps.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.memory import Floats
from marglik.quadrature.rules.affine_transforms import (
    estimate_log_mass,
    get_centre,
    get_log_value,
    get_transform,
    get_transform_size,
)
from marglik.quadrature.rules.error_budget import compute_log_tolerance, get_rule_tolerance
from marglik.quadrature.rules.lattice import integrate_lattice
from marglik.quadrature.rules.state import MAX_MODES, QuadratureState
from marglik.quadrature.rules.uncovered_points import copy_scan_point, find_highest_uncovered, reset_coverage

# Heuristic: each trades nodes for a margin of safety.
_SCAN_CUTOFF_MARGIN = 2  # a scan point must be covered unless it is this far below the tolerance, in the log
_COMPONENT_TOLERANCE_SHARE = 0.3  # the components' mass-weighted tolerances add up to about this share
_MAX_COMPONENT_TOLERANCE = 1e-3  # however small the component's estimated mass
_ABANDON_FACTOR = 10  # once the error is this many tolerances, uncovered points are not worth integrating


@routine
def _move_to_front(modes: Floats, size: int, index: int, front: int) -> None:
    """Move modes[index] to `front`, shifting the modes in between back by one."""
    for m in range(index, front, -1):
        for i in range(m * size, (m + 1) * size):
            modes[i], modes[i - size] = modes[i - size], modes[i]


@inline
def _find_dominant_mode(state: QuadratureState, modes: Floats, mode_count: int) -> int:
    d, index = state.dimension, 0
    for m in range(mode_count):
        index = m if estimate_log_mass(get_transform(modes, d, m), d) == state.workspace.log_scale else index
    return index


@routine
def _add_uncovered_point(state: QuadratureState, modes: Floats, mode_count: int, scan_index: int) -> None:
    """Insert a mode at this scan point, at the front. Its curvature is unknown, so it takes the dominant mode's."""
    d, size = state.dimension, get_transform_size(state.dimension)
    mode = get_transform(modes, d, mode_count)
    dominant = get_transform(modes, d, _find_dominant_mode(state, modes, mode_count))
    for i in range(size):
        mode[i] = dominant[i]
    mode[size - 1] -= 1  # a lower log value keeps the dominant mode unique
    copy_scan_point(state, scan_index, get_centre(mode, d))
    _move_to_front(modes, size, mode_count, 0)


@routine
def integrate_components(state: QuadratureState, modes: Floats, mode_count: int) -> None:
    """`modes` starts with the dominant one. The current component is modes[:member_count]; finished modes are last."""
    d, tolerance = state.dimension, get_rule_tolerance(state)
    workspace, result, nodes = state.workspace, state.result, state.result.nodes
    size, workspace.log_scale = get_transform_size(d), estimate_log_mass(modes, d)
    member_count, finished_count, mass, error = 1, 0, 0.0, 0.0
    reset_coverage(state, get_log_value(modes, d) + compute_log_tolerance(tolerance) - _SCAN_CUTOFF_MARGIN)
    while finished_count < mode_count:
        workspace.component, component_tolerance = finished_count, tolerance
        if member_count < mode_count:
            share = 0.0
            for m in range(member_count):
                share += math.exp(estimate_log_mass(get_transform(modes, d, m), d) - workspace.log_scale)
            weighted_tolerance = _COMPONENT_TOLERANCE_SHARE * tolerance / min(share * mode_count, 1.0)
            component_tolerance = min(weighted_tolerance, max(tolerance, _MAX_COMPONENT_TOLERANCE))
        previous_node_count = nodes.count
        overlap = integrate_lattice(state, modes, member_count, mode_count, component_tolerance)
        if overlap < 0:
            component_mass = math.exp(result.value - workspace.log_scale)
            mass, error = mass + component_mass, error + component_mass * result.error
            finished_count += member_count
            for _ in range(mode_count - member_count):
                _move_to_front(modes, size, mode_count - 1, 0)
            member_count = 1
        elif overlap < mode_count - finished_count:
            _move_to_front(modes, size, overlap, member_count)
            member_count, nodes.count = member_count + 1, previous_node_count
        else:
            # The lattice reached a finished component, so all the modes start again as one component.
            _move_to_front(modes, size, _find_dominant_mode(state, modes, mode_count), 0)
            member_count, finished_count, nodes.count = mode_count, 0, nodes.group_start
            mass, error = 0.0, 0.0
        is_finished = finished_count == mode_count and error < _ABANDON_FACTOR * tolerance * mass
        uncovered = find_highest_uncovered(state) if is_finished else -1
        if uncovered >= 0 and mode_count < MAX_MODES:
            _add_uncovered_point(state, modes, mode_count, uncovered)
            mode_count += 1
        elif uncovered >= 0:
            error = math.inf
    result.value = workspace.log_scale + math.log(mass)
    result.error = error / mass if 0 < mass < math.inf else math.inf
