"""Checks the lattices against the points of the mode search's scan.

Newton's method and flood fill can miss mass. Each uncovered scan point above the cutoff seeds a new lattice.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.lanes import LANES
from marglik.numerics.memory import Floats, Ints, allocate_on_stack
from marglik.quadrature.rules.lattice_segments import compute_segment_key, find_slot
from marglik.quadrature.rules.state import QuadratureState

_BELOW_CUTOFF, _UNCOVERED = -1, 1 << 62  # below and above every component's number


@inline
def copy_scan_point(state: QuadratureState, index: int, point: Floats) -> None:
    for c in range(state.dimension):
        point[c] = state.options.scan_points[c * state.options.scan_count + index]


@routine
def reset_coverage(state: QuadratureState, cutoff: float) -> None:
    workspace = state.workspace
    for k in range(state.options.scan_count):
        workspace.scan_components[k] = _UNCOVERED if workspace.scan_values[k] > cutoff else _BELOW_CUTOFF


@routine
def mark_covered(state: QuadratureState, grid: Floats, keys: Ints, table: Ints, mask: int) -> None:
    """Assign the points on this lattice to the current component.

    That replaces the marks of its earlier lattices, and those of later components that were discarded in a merge.
    """
    workspace, point = state.workspace, allocate_on_stack(LANES)
    for k in range(state.options.scan_count):
        if workspace.scan_components[k] >= workspace.component:
            copy_scan_point(state, k, point)
            is_covered = table[find_slot(compute_segment_key(grid, state.dimension, point), table, mask, keys)]
            workspace.scan_components[k] = workspace.component if is_covered else _UNCOVERED


@routine
def find_highest_uncovered(state: QuadratureState) -> int:
    """Return the index of the uncovered point with the largest log value, or -1 if there is none."""
    workspace, best, best_value = state.workspace, -1, -math.inf
    for k in range(state.options.scan_count):
        if workspace.scan_components[k] == _UNCOVERED and workspace.scan_values[k] > best_value:
            best, best_value = k, workspace.scan_values[k]
    return best
