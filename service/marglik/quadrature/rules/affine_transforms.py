"""A mode is stored as an affine transform u = centre + A t, under which the integrand is near a standard normal in t.

In d dimensions that is d² + d + 1 floats: the upper triangular A by rows, the centre, and the log integrand there.
The columns of A are the mode's axes, and A A' is the inverse of the negative Hessian.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.memory import Floats, get_pointer


@inline
def get_transform_size(d: int) -> int:
    return d * d + d + 1


@inline
def get_transform(transforms: Floats, d: int, index: int) -> Floats:
    return get_pointer(transforms, index * get_transform_size(d))


@inline
def get_centre(transform: Floats, d: int) -> Floats:
    return get_pointer(transform, d * d)


@inline
def get_log_value(transform: Floats, d: int) -> float:
    return transform[d * d + d]


@inline
def compute_log_determinant(transform: Floats, d: int) -> float:
    value = 0.0
    for i in range(d):
        value += math.log(transform[i * d + i])
    return value


@inline
def estimate_log_mass(transform: Floats, d: int) -> float:
    """Return Laplace's approximation to the log of the mode's mass, without the term (d / 2) log 2π."""
    return get_log_value(transform, d) + compute_log_determinant(transform, d)


@routine
def apply_inverse(transform: Floats, d: int, vector: Floats) -> float:
    """Replace the displacement `vector` by A^-1 vector, and return the result's squared norm."""
    squared_norm = 0.0
    for i in range(d - 1, -1, -1):
        for j in range(i + 1, d):
            vector[i] -= transform[i * d + j] * vector[j]
        vector[i] /= transform[i * d + i]
        squared_norm += vector[i] ** 2
    return squared_norm


@routine
def factorise_cholesky(matrix: Floats, d: int, ridge: float, factor: Floats) -> float:
    """Write the lower Cholesky factor of matrix + ridge I, reading the lower triangle of `matrix`.

    Returns the factor's smallest diagonal element, or 0 if the sum is not positive definite.
    """
    min_pivot = math.inf
    for i in range(d):
        for j in range(i + 1):
            value = matrix[i * d + j] + (ridge if i == j else 0.0)
            for k in range(j):
                value -= factor[i * d + k] * factor[j * d + k]
            if i == j and not value > 0:
                return 0.0
            factor[i * d + j] = math.sqrt(value) if i == j else value / factor[j * d + j]
        min_pivot = min(min_pivot, factor[i * d + i])
    return min_pivot


@routine
def whiten_axes(transform: Floats, d: int, factor: Floats) -> None:
    """Replace A by A L'^-1, where L is `factor`. A precision matrix L L' in the old t is the identity in the new."""
    for i in range(d):
        for j in range(i, d):
            for k in range(i, j):
                transform[i * d + j] -= transform[i * d + k] * factor[j * d + k]
            transform[i * d + j] /= factor[j * d + j]
