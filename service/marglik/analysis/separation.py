"""Detect complete and quasi-complete separation, under which no finite maximum likelihood estimate exists.

Let a_i be row i of the design times its sign. The likelihood increases without a maximum along a direction d != 0 if
a_i'd >= 0 for all signed rows and x_i'd = 0 for the others (Albert and Anderson 1984). By Stiemke's form of Farkas's
lemma, no such d exists exactly if sum(c_i a_i) = 0 for some c_i >= 1, in the subspace that the unsigned rows allow. So
we solve the non-negative least squares problem

    minimize |sum(c_i a_i)|  subject to  c_i >= 1.

The minimum is 0, or else the minimizing sum is a separating direction. In a basis where the rows are orthonormal, a
separating unit vector d has sum(c_i a_i'd) >= sum(a_i'd) >= sqrt(sum((a_i'd)^2)) = 1, so the minimum is either 0 or at
least 1.

Matrices are (coefficients, rows). A sample of the rows is tested first, since more rows only add constraints.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import null_space

from marglik.analysis.collinearity import (
    RANK_TOLERANCE,
    compute_null_space,
    compute_orthonormal_basis,
    compute_triangular_factor,
    find_null_directions,
    sample_rows,
)
from marglik.analysis.estimates import format_names
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.numerics.nonnegative import solve_nonnegative

# Any threshold between the two possible minima, 0 and at least 1, decides the test.
_SEPARATION_THRESHOLD = 0.5
# Heuristics that affect only the time. A wider design first tries projected gradient steps, which cost two
# matrix-vector products each, where a step of the active-set method costs a singular value decomposition.
_MAX_NARROW_WIDTH = 64
_MAX_CERTIFICATE_STEPS = 200
_BASE_BATCH_SIZE, _BATCH_SIZE_PER_COLUMN = 20, 4
# A heuristic iteration limit, past which the request is `not_converged`.
_BASE_ACTIVE_SET_STEPS, _ACTIVE_SET_STEPS_PER_COLUMN = 100, 20
# Heuristic tolerances, which trade detecting a slight overlap against mistaking rounding error for one.
# tests/analysis/test_separation.py checks the decisions against a linear programme.
_VIOLATION_TOLERANCE = RANK_TOLERANCE / 10
_ACTIVE_RANK_TOLERANCE = RANK_TOLERANCE / 100
_RIDGE = RANK_TOLERANCE / 1000
_ROUNDING_ERROR = 1e-14  # of an inner product of unit vectors: about 50 times machine epsilon

# Maps a direction d to a batch of constraints a (columns, of norm at most 2) that includes the least a'd.
ConstraintOracle = Callable[[np.ndarray], np.ndarray]


def get_constraint_batch_size(coefficient_count: int) -> int:
    """Return the number of constraints that a ConstraintOracle should return per call."""
    return _BASE_BATCH_SIZE + _BATCH_SIZE_PER_COLUMN * coefficient_count


def require_no_separation(x: np.ndarray, signs: np.ndarray, names: Sequence[str]) -> None:
    """Reject complete or quasi-complete separation. `x` must have full rank.

    A row's sign is +1 if its likelihood increases monotonically with its linear predictor, -1 if it decreases, and 0 if
    it has a finite maximum.
    """
    if not len(x) or not signs.any():
        return
    sample, is_wide = sample_rows(x), len(x) > _MAX_NARROW_WIDTH
    if len(signs[sample]) < len(signs) and not find_null_directions(x[:, sample]).size:
        sampled = _SignConstraints(x[:, sample], signs[sample])
        if (
            sampled.find_certificate()
            if is_wide
            else _find_separating_direction(sampled.total, sampled.find_violated, sampled.space) is None
        ):
            return
    if is_wide:
        separating_names = [name for name, term in zip(names, x, strict=True) if _separates_alone(term, signs)]
        if separating_names:
            raise _build_separation_error(separating_names)
    constraints = _SignConstraints(x, signs)
    if not (is_wide and constraints.find_certificate()):
        require_no_separating_direction(
            constraints.total, constraints.find_violated, constraints.basis, names, constraints.space
        )


def _separates_alone(term: np.ndarray, signs: np.ndarray) -> bool:
    """Return True if this one column separates, as the indicator of a level with a single outcome does."""
    signed_values = (np.sign(term) * signs)[term != 0]
    return bool((signed_values > 0).all() or (signed_values < 0).all())


def require_no_separating_direction(
    total: np.ndarray,
    find_violated: ConstraintOracle,
    basis: np.ndarray,
    names: Sequence[str],
    space: np.ndarray | None = None,
) -> None:
    """Reject the data if some d in the span of `space` has a'd >= 0 for all constraints a.

    `total` is the sum of the constraints. The coefficients change by basis' d, and sum((a'd)^2) must be at least d'd.
    """
    space = np.eye(len(names)) if space is None else space
    if (direction := _find_separating_direction(total, find_violated, space)) is None:
        return
    # Report a minimal set of terms: fix each coefficient at 0 in turn if the remaining ones still separate.
    axes = basis / np.linalg.norm(basis, axis=0)
    required_terms = []
    for term in np.argsort(np.abs(direction @ axes)):
        get_execution_context().check_cancellation()
        term_change = axes[:, term] @ space
        if np.linalg.norm(term_change) < RANK_TOLERANCE:
            continue
        subspace = space @ null_space(term_change[None])
        is_unused = abs(direction @ axes[:, term]) < RANK_TOLERANCE
        alternative = direction if is_unused else _find_separating_direction(total, find_violated, subspace)
        if alternative is None:
            required_terms.append(term)
        else:
            space, direction = subspace, alternative
    raise _build_separation_error([names[term] for term in sorted(required_terms)])


def _build_separation_error(names: Sequence[str]) -> MarglikError:
    return MarglikError(
        "no_finite_estimate",
        f"The responses are separated by {format_names(names)}: the likelihood "
        "keeps increasing as the estimate goes to infinity. Remove a term named or merge its levels.",
        "/model/formula",
    )


class _SignConstraints:
    """The signed rows, with their orthonormalizing `basis`, their `total` in it, and the allowed `space`."""

    def __init__(self, x: np.ndarray, signs: np.ndarray) -> None:
        # Scaling a row does not change its constraint. Unit norms keep an outlier from dominating the basis.
        sample = sample_rows(x)
        self._rows = rows = x / np.array([_compute_typical_magnitude(column, sample) for column in x])[:, None]
        norms = np.sqrt(np.einsum("pn,pn->n", rows, rows))
        rows *= np.where(signs < 0, -1, 1) / np.where(norms > 0, norms, 1)
        self.basis = compute_orthonormal_basis(rows)
        self.total = self.basis @ rows.sum(axis=1)
        self.space = (
            np.eye(len(x))
            if signs.all()
            else compute_null_space(compute_triangular_factor(rows[:, signs == 0]) @ self.basis.T)
        )

    def find_violated(self, direction: np.ndarray) -> np.ndarray:
        margins = direction @ self.basis @ self._rows
        # The most violated rows are often duplicates, so take an evenly spaced batch and the single worst row.
        violated = np.flatnonzero(margins < 0)
        batch = violated[:: 1 + len(violated) // get_constraint_batch_size(len(self._rows))]
        return self.basis @ self._rows[:, np.append(batch, margins.argmin())]

    def find_certificate(self) -> bool:
        """Return True if accelerated projected gradient descent (Nesterov 1983) proves that nothing separates.

        False is inconclusive. The rows are orthonormal, so the step size is 1.
        """
        multipliers = extrapolated = np.ones(self._rows.shape[1])
        for step in range(_MAX_CERTIFICATE_STEPS):
            get_execution_context().check_cancellation()
            if np.linalg.norm(self.basis @ (self._rows @ multipliers) @ self.space) < _SEPARATION_THRESHOLD:
                return True
            gradient = self.space @ (self.basis @ (self._rows @ extrapolated) @ self.space) @ self.basis @ self._rows
            multipliers, previous = np.maximum(extrapolated - gradient, 1), multipliers
            extrapolated = multipliers + step / (step + 3) * (multipliers - previous)
        return False


def _compute_typical_magnitude(column: np.ndarray, sample: slice | np.ndarray) -> float:
    magnitudes = np.abs(column[sample])
    return float(np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else np.abs(column).max())


def _find_separating_direction(
    total: np.ndarray, find_violated: ConstraintOracle, space: np.ndarray
) -> np.ndarray | None:
    """Return a unit direction in `space` that violates no constraint, or None if none exists.

    It solves the module's least squares problem by constraint generation: each step adds violated constraints to an
    active set, and solves for their multipliers by the method of Lawson and Hanson (1974).
    """
    target = residual = total @ space
    active = np.empty((len(target), 0))
    for _ in range(_BASE_ACTIVE_SET_STEPS + _ACTIVE_SET_STEPS_PER_COLUMN * len(total)):
        get_execution_context().check_cancellation()
        if (norm := np.linalg.norm(residual)) < _SEPARATION_THRESHOLD:
            return None
        direction = space @ residual / norm
        candidates = find_violated(direction)
        tolerance = _VIOLATION_TOLERANCE + _ROUNDING_ERROR * np.linalg.norm(target) / norm
        thresholds = -tolerance * np.linalg.norm(candidates, axis=0) - _ROUNDING_ERROR
        violated = candidates[:, direction @ candidates < thresholds]
        if not violated.size:
            return direction
        active = np.hstack([active, space.T @ violated / np.linalg.norm(violated, axis=0)])
        # Without the ridge, two opposite rows could take huge multipliers and fit their own rounding error.
        multipliers = solve_nonnegative(active, -target, ridge=_RIDGE)
        active = active[:, multipliers > 0]
        # Compute the residual as a projection, which avoids the cancellation that large multipliers cause.
        svd = np.linalg.svd(active)
        complement = svd.U[:, np.count_nonzero(svd.S > _ACTIVE_RANK_TOLERANCE) :]
        residual = complement @ (target @ complement)
    raise MarglikError(
        "not_converged",
        "The responses are so nearly separated that the test is within rounding error. Remove a term or merge levels.",
        "/model/formula",
    )
