"""Kernels for the integrand of `bias_reduction`: Re C (I - Re C_x)^-1 Im C_x / t, for C = [X e]' (V - it)^-1 X.

Each pair of a cluster and a node t is a lane. The innermost loops run over lanes, so that they vectorise,
and for the same reason a complex array is held as its real and its imaginary part.
"""

import numpy as np

from marglik.numerics.compiled import kernel


@kernel("void(f8[:, :, ::1], f8, f8[:, ::1], i8[::1], f8[:, ::1], i8[::1], f8[::1], f8[:, :, :, ::1])")
def add_shifted_gram(
    values: np.ndarray,
    amplitude: float,
    lag_correlations: np.ndarray,
    cluster: np.ndarray,
    variances: np.ndarray,
    output_index: np.ndarray,
    t: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Add C's lower triangle to `gram`, by the LDL' factorisation of R - it / variance, which is a Kalman filter.

    Lane i reads `values` and `lag_correlations` at `cluster[i]`, and `variances` at `output_index[i]`.
    """
    p, lane_count = len(values) - 1, len(t)
    predicted, innovation = np.zeros((2, p + 1, lane_count)), np.zeros((2, p + 1, lane_count))
    state_variance, precision = np.zeros((2, lane_count)), np.zeros((2, lane_count))
    gain, scaled, correlation = np.zeros((2, lane_count)), np.zeros((2, lane_count)), np.zeros(lane_count)
    for j in range(values.shape[2]):
        for i in range(lane_count):
            correlation[i] = lag_correlations[cluster[i], j]
            propagated = correlation[i] * correlation[i] * complex(state_variance[0, i], state_variance[1, i])
            pivot = complex(1, -t[i] / variances[output_index[i], j]) - propagated
            inverse = pivot.conjugate() * (1 / (pivot.real * pivot.real + pivot.imag * pivot.imag))
            ratio = (amplitude - propagated) * inverse
            updated = propagated + ratio * (amplitude - propagated)
            precision[0, i], precision[1, i] = inverse.real, inverse.imag
            gain[0, i], gain[1, i] = ratio.real, ratio.imag
            state_variance[0, i], state_variance[1, i] = updated.real, updated.imag
        for a in range(p + 1):
            for i in range(lane_count):
                scaled[0, i] = values[a, cluster[i], j]
            for i in range(lane_count):
                innovation[0, a, i] = scaled[0, i] - correlation[i] * predicted[0, a, i]
                innovation[1, a, i] = -correlation[i] * predicted[1, a, i]
            # The products are written out, because a product of two complex() values is not vectorised.
            for i in range(lane_count):
                real, imaginary = innovation[0, a, i], innovation[1, a, i]
                predicted[0, a, i] = correlation[i] * predicted[0, a, i] + (gain[0, i] * real - gain[1, i] * imaginary)
                predicted[1, a, i] = correlation[i] * predicted[1, a, i] + (gain[0, i] * imaginary + gain[1, i] * real)
            for i in range(lane_count):
                real, imaginary = innovation[0, a, i], innovation[1, a, i]
                scaled[0, i] = precision[0, i] * real - precision[1, i] * imaginary
                scaled[1, i] = precision[0, i] * imaginary + precision[1, i] * real
            for b in range(min(a + 1, p)):
                for i in range(lane_count):
                    real, imaginary = innovation[0, b, i], innovation[1, b, i]
                    gram[0, a, b, i] += scaled[0, i] * real - scaled[1, i] * imaginary
                    gram[1, a, b, i] += scaled[0, i] * imaginary + scaled[1, i] * real


@kernel("void(f8[:, :, :, ::1], f8[::1], i8[::1], f8[:, :, ::1])")
def add_integrand(gram: np.ndarray, weight: np.ndarray, output_index: np.ndarray, out: np.ndarray) -> None:
    """Add weight * Re C (I - Re C_x)^-1 Im C_x of lane i to `out[output_index[i]]`. `gram` is C's lower triangle."""
    p, lane_count = gram.shape[2], len(weight)
    system, factor = np.zeros((p, 2 * p, lane_count)), np.zeros(lane_count)
    for a in range(p):
        for b in range(p):
            for i in range(lane_count):
                system[a, b, i] = (a == b) - gram[0, max(a, b), min(a, b), i]
                system[a, p + b, i] = weight[i] * gram[1, max(a, b), min(a, b), i]
    # Gauss-Jordan elimination; I - Re C_x is positive definite, so it needs no pivoting.
    for a in range(p):
        for i in range(lane_count):
            factor[i] = 1 / system[a, a, i]
        for c in range(a + 1, 2 * p):
            for i in range(lane_count):
                system[a, c, i] *= factor[i]
            for b in range(p):
                for i in range(lane_count if b != a else 0):
                    system[b, c, i] -= system[b, a, i] * system[a, c, i]
    for a in range(p + 1):
        for c in range(p):
            for b in range(p):
                for i in range(lane_count):
                    term = gram[0, max(a, b), min(a, b), i] * system[b, p + c, i]
                    factor[i] = factor[i] + term if b else term
            for i in range(lane_count):
                out[output_index[i], a, c] += factor[i]
