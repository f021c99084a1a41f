"""Check that a design matrix has full rank, and compute a basis in which its columns are orthonormal.

Matrices are (coefficients, rows). The rank is first tested on a sample of the rows, since more rows cannot lower it.
The triangular factor R with R'R = X X' comes from a Cholesky factorization if X is well conditioned, and otherwise from
Householder QR, one chunk of rows at a time (Golub and Van Loan 2013, section 5.3).
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack, solve_triangular

from marglik.analysis.estimates import format_names
from marglik.analysis.products import compute_gram_matrix, iterate_row_chunks
from marglik.errors import MarglikError

# A singular value of unit-length columns below this counts as 0. Heuristic: it accepts calendar years with their
# squares, and leaves a coefficient about seven correct digits.
RANK_TOLERANCE = 1e-9
# A term is named as collinear if its weight in a unit null vector exceeds this: machine epsilon / RANK_TOLERANCE,
# which is the order of that vector's rounding error.
_MIN_NULL_WEIGHT = 1e-7
# The Gram matrix squares the condition number. With its scaled eigenvalues above this, R keeps about ten digits.
_MIN_GRAM_EIGENVALUE = 1e-6
# Its square, 1e240, leaves a factor of about 1e68 for the other terms of a variance before float64 overflows.
_MAX_COLUMN_SCALE = 1e120
# Heuristic sample size. A sample that lacks full rank only costs a second test on all rows.
_BASE_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN = 500, 20


def require_full_rank(x: np.ndarray, names: Sequence[str], context: str = "") -> None:
    """Reject `x` if a column is a linear combination of the others. The test is invariant to their scales."""
    if not find_null_directions(x[:, sample_rows(x)]).size or not (null_vectors := find_null_directions(x)).size:
        return
    involved = [name for name, row in zip(names, null_vectors, strict=True) if np.abs(row).max() > _MIN_NULL_WEIGHT]
    cause = "is 0 in every row" if len(involved) == 1 else "are collinear"
    raise MarglikError(
        "not_identified",
        f"{format_names(involved)} {cause}{context}, so not every coefficient is identified. "
        f"Remove {null_vectors.shape[1]} of the terms named, or centre a column that is nearly constant.",
        "/model/formula",
    )


def require_finite_squares(x: np.ndarray, names: Sequence[str]) -> None:
    """Reject a column whose sum of squares overflows or underflows. One cell can cause it, so read all rows."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.einsum("ij,ij->i", x, x)
    for name, column, total in zip(names, x, squares.tolist(), strict=True):
        if not total < np.inf or (total < np.finfo(float).tiny and column.any()):
            cause = "underflows" if total < 1 else "overflows"
            detail = f"The sum of squares of '{name}' {cause}. Change its units, or correct its cells."
            raise MarglikError("invalid_data", detail, "/data")


def require_moderate_scales(x: np.ndarray, names: Sequence[str]) -> None:
    """Reject a column whose coefficient's variance, which scales as its inverse square, may not be finite."""
    require_finite_squares(x, names)
    for name, size in zip(names, np.abs(x[:, sample_rows(x)]).max(axis=1, initial=0), strict=True):
        if size and not 1 / _MAX_COLUMN_SCALE < size < _MAX_COLUMN_SCALE:
            detail = f"'{name}' is of the order of {size:.0e}, too far from 1 for a standard error. Change its units."
            raise MarglikError("invalid_data", detail, "/data")


def compute_orthonormal_basis(x: np.ndarray) -> np.ndarray:
    """Return the lower triangular B for which B x has orthonormal rows. `x` must have full rank."""
    return solve_triangular(compute_triangular_factor(x), np.eye(len(x))).T


def sample_rows(x: np.ndarray) -> slice | np.ndarray:
    """Return an index of sampled rows, or of all rows if there are few."""
    # Random, because a fixed stride can alias with the visit schedule of a balanced design.
    size = _BASE_SAMPLE_ROWS + _SAMPLE_ROWS_PER_COLUMN * len(x)
    return slice(None) if x.shape[1] < 2 * size else np.random.default_rng(0).integers(x.shape[1], size=size)


def compute_triangular_factor(x: np.ndarray) -> np.ndarray:
    """Return a square upper triangular R with R'R = x x'."""
    factor = _factor_by_cholesky(x)
    return _factor_by_qr(x) if factor is None else factor


def _factor_by_cholesky(x: np.ndarray) -> np.ndarray | None:
    """Return R from the Gram matrix, or None if that matrix is ill-conditioned."""
    with np.errstate(all="ignore"):
        gram_matrix = compute_gram_matrix(x)
        norms = np.sqrt(np.diag(gram_matrix))
        cosines = gram_matrix / np.outer(norms, norms)
    if not np.isfinite(cosines).all() or lapack.dpotrf(cosines - _MIN_GRAM_EIGENVALUE * np.eye(len(x)))[1]:
        return None
    return np.linalg.cholesky(gram_matrix).T


def _factor_by_qr(x: np.ndarray) -> np.ndarray:
    factor = np.zeros((len(x), len(x)))
    for chunk in iterate_row_chunks(x):
        factor[:] = np.linalg.qr(np.vstack([factor, x[:, chunk].T]), mode="r")
    return factor


def find_null_directions(x: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, in columns, of the null space of the terms scaled to unit length."""
    if _factor_by_cholesky(x) is not None:
        return np.empty((len(x), 0))
    factor = _factor_by_qr(x)
    norms = np.hypot.reduce(factor, axis=0, initial=0)
    return compute_null_space(factor / np.where(norms > 0, norms, 1))


def compute_null_space(matrix: np.ndarray) -> np.ndarray:
    _, singular_values, directions = np.linalg.svd(matrix)
    return directions[singular_values < RANK_TOLERANCE].T
