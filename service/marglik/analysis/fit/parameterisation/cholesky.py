"""Axes for a block of normal effects, through the lower triangular factor L of their covariance LL'.

With nothing held, the axes are linear combinations of the entries of L. Otherwise each row of L is an sd times a unit
vector in spherical coordinates, in which single sds and correlations can be held (Pinheiro and Bates 1996).
"""

import math
from dataclasses import dataclass

import numpy as np

from marglik.analysis.fit.parameterisation.axes import BOUNDARY_OFFSET, AxisList
from marglik.model.naming import build_safe_sqrt
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import ONE, ZERO, Expr

FactorRows = list[list[Expr]]  # row i has i + 1 entries

# Heuristic distances from a boundary. A start nearer than the first two is on it, and is moved by BOUNDARY_OFFSET.
_ZERO_DIAGONAL, _ZERO_SINE, _MIN_START_ANGLE = 1e-4, 1e-6, 1e-3
# Allowances for rounding error, in quantities of magnitude 1.
_COSINE_ROUNDING, _CORRELATION_ROUNDING, _SQUARED_NORM_ROUNDING = 1e-15, 1e-14, 1e-12


@dataclass(frozen=True)
class CholeskyBlock:
    """The arrays are square. `parameters` and `held` have the sds on the diagonal and the correlations off it."""

    parameters: np.ndarray
    held: np.ndarray  # NaN where the parameter is free
    start: np.ndarray  # L
    basis: np.ndarray  # columns: the changes of the effects that have unit size
    max_distance: float

    @property
    def names(self) -> frozenset[str]:
        return frozenset(parameter.name for parameter in self.parameters.flat)

    def is_held(self, i: int, j: int) -> bool:
        return not math.isnan(self.held[i, j])


def build_factor(axes: AxisList, block: CholeskyBlock) -> FactorRows:
    """Append the block's axes to `axes`, and return L as expressions of them."""
    return _build_free_factor(axes, block) if np.isnan(block.held).all() else _build_constrained_factor(axes, block)


def build_named_parameter(rows: FactorRows, i: int, j: int) -> Expr:
    """Return the sd of effect i if i == j, and otherwise the correlation, which is 0 if either sd is."""
    if i == j:
        return build_safe_sqrt(_build_dot(rows[i], rows[i]))
    variances = _build_dot(rows[i], rows[i]) * _build_dot(rows[j], rows[j])
    correlation = sym.where(variances, _build_dot(rows[i], rows[j]) / sym.sqrt(variances), 0)
    is_perfect = sym.less(1 - _CORRELATION_ROUNDING, sym.absolute(correlation))
    return sym.where(is_perfect, sym.less(0, correlation) * 2 - 1, correlation)


def _build_dot(a: list[Expr], b: list[Expr]) -> Expr:
    return sym.sum_terms(x * y for x, y in zip(a, b, strict=False))


def _build_free_factor(axes: AxisList, block: CholeskyBlock) -> FactorRows:
    """The axes are the entries of the factor that the effects would have if their design columns were orthonormal."""
    basis = np.linalg.qr(block.basis.T).R.T
    basis *= np.sign(np.diag(basis))
    start, size = np.linalg.solve(basis, block.start), len(basis)
    largest = np.abs(start).max()
    entries = {(i, j): _add_entry(axes, block, i, j, start[i, j], largest) for i in range(size) for j in range(i + 1)}
    return [
        [sym.sum_terms(basis[i, k] * entries[k, j] for k in range(j, i + 1)) for j in range(i + 1)] for i in range(size)
    ]


def _add_entry(axes: AxisList, block: CholeskyBlock, i: int, j: int, start: float, largest_start: float = 0.0) -> Expr:
    start, requested = (BOUNDARY_OFFSET, start) if i == j and abs(start) < _ZERO_DIAGONAL else (start, None)
    return axes.add_axis(
        block.parameters[i, j],
        start,
        max_distance=block.max_distance + largest_start,
        period=math.inf,
        scaled_by=None if i == j else block.parameters[j, j].name,
        block_names=block.names,
        requested_start=requested,
    )


def _build_constrained_factor(axes: AxisList, block: CholeskyBlock) -> FactorRows:
    """Build each row so that its held parameters keep their values, whatever the rows above it."""
    rows: FactorRows = []
    unit_rows: FactorRows = []
    for i in range(len(block.start)):
        covariances = [j for j in range(i) if block.parameters[i, j].kind == "cov" and block.held[i, j]]
        correlations = [j for j in range(i) if block.is_held(i, j) and j not in covariances]
        if covariances and not correlations and not block.is_held(i, i):
            rows.append(_build_row_with_covariances(axes, block, i, rows))
            unit_rows.append([entry / build_named_parameter(rows, i, i) for entry in rows[i]])
            continue
        sd = _build_sd(axes, block, i)
        cosines = {j: sym.as_expression(block.held[i, j]) for j in correlations}
        cosines |= {j: block.held[i, j] / (sd * build_named_parameter(rows, j, j)) for j in covariances}
        # A correlation with an effect whose sd is held at 0 is undefined, and gets no axis.
        cosines |= {j: ZERO for j in range(i) if block.held[i, i] == 0 or block.held[j, j] == 0}
        unit_rows.append(_build_unit_row(axes, block, i, cosines, unit_rows))
        rows.append([sd * entry for entry in unit_rows[i]])
    return rows


def _build_row_with_covariances(axes: AxisList, block: CholeskyBlock, i: int, above: FactorRows) -> list[Expr]:
    """Solve (LL')[i, j] = held covariance for L[i, j], by forward substitution. The other entries are axes."""
    unit, row = float(np.linalg.norm(block.basis[i])), list[Expr]()
    for j in range(i + 1):
        if block.is_held(i, j):
            row.append((block.held[i, j] - _build_dot(row, above[j])) / above[j][j])
        else:
            row.append(unit * _add_entry(axes, block, i, j, block.start[i, j] / unit))
    return row


def _build_sd(axes: AxisList, block: CholeskyBlock, i: int) -> Expr:
    sd, unit = float(np.linalg.norm(block.start[i])), float(np.linalg.norm(block.basis[i]))
    if block.is_held(i, i):
        return sym.as_expression(sd)
    if not np.nan_to_num(block.held[i]).any():
        return axes.add_scale(block.parameters[i, i], sd, unit, block.max_distance)
    # A change of sign would reverse a held correlation, so the axis is the sd's square root.
    return unit * axes.add_scale(block.parameters[i, i], math.sqrt(sd / unit), 1.0, math.sqrt(block.max_distance)) ** 2


def _build_unit_row(
    axes: AxisList, block: CholeskyBlock, i: int, cosines: dict[int, Expr], above: FactorRows
) -> list[Expr]:
    """Return a unit vector whose dot product with `above[j]` is `cosines[j]`."""
    start = block.start[i, : i + 1]
    if len(cosines) != 1 or 0 in cosines or not block.start[(j := next(iter(cosines)))].any():
        return _build_spherical_row(axes, block, i, cosines, above, start)
    # After the Householder reflection that maps above[j] to the first axis, all values of the angles are feasible.
    start_j = block.start[j, : i + 1] / np.linalg.norm(block.start[j])
    sign = math.copysign(1, start_j[0])
    start_normal, normal = start_j + sign * np.eye(i + 1)[0], [above[j][0] + sign, *above[j][1:], *[ZERO] * (i - j)]
    reflected_start = start - 2 * start_normal * (start_normal @ start) / (start_normal @ start_normal)
    reflected = _build_spherical_row(axes, block, i, {0: -sign * cosines[j]}, [[ONE]], reflected_start)
    coefficient = 2 * _build_dot(normal, reflected) / _build_dot(normal, normal)
    return [entry - coefficient * component for entry, component in zip(reflected, normal, strict=True)]


def _build_spherical_row(
    axes: AxisList, block: CholeskyBlock, i: int, cosines: dict[int, Expr], above: FactorRows, start: np.ndarray
) -> list[Expr]:
    """Entry j is solved from `cosines[j]` if that is given, and is otherwise the remaining norm times cos(angle)."""
    row, remaining_norm = list[Expr](), ONE
    for j in range(i):
        if j in cosines:
            residual = cosines[j] - _build_dot(row, above[j])
            is_satisfied = sym.less(sym.absolute(residual), _COSINE_ROUNDING)
            row.append(sym.where(is_satisfied, 0, residual / above[j][j]) if j else residual)
            square = remaining_norm * remaining_norm - row[j] * row[j]
            remaining_norm = sym.where(sym.less(square, -_SQUARED_NORM_ROUNDING), math.nan, build_safe_sqrt(square))
            continue
        requested = math.atan2(np.linalg.norm(start[j + 1 :]), start[j]) if start.any() else math.pi / 2
        start_angle = min(max(requested, _MIN_START_ANGLE), math.pi - _MIN_START_ANGLE)
        start_angle = start_angle if math.sin(requested) > _ZERO_SINE else abs(requested - BOUNDARY_OFFSET)
        angle = axes.add_axis(
            block.parameters[i, j], start_angle, period=math.pi, block_names=block.names, requested_start=requested
        )
        row.append(remaining_norm * sym.cos(angle))
        remaining_norm *= sym.where(sym.equal(angle, math.pi), 0, sym.sin(angle))
    return [*row, remaining_norm]
