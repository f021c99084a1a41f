"""The conditional distribution of an unobserved standardised residual, given the observed ones."""

import numpy as np

from marglik.errors import MarglikError


def require_integer_lags(correlation: float, lags: np.ndarray) -> None:
    if correlation < 0 and (lags % 1).any():
        detail = "cor(residual) is negative and two times differ by a fraction, so cor(residual)^lag is undefined."
        raise MarglikError("invalid_parameters", detail, "/parameters")


def regress_residuals(
    correlation: float, targets: np.ndarray, lags: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each observed residual's regression weight, and the fraction of each target's variance explained.

    `targets` is the index of the unobserved row that each observed residual predicts, in ascending order. `lags` is
    the observed time minus the target's, ascending within a target, or None for an exchangeable correlation.

    Exchangeable, with n observed residuals: each weight is rho / (1 + (n - 1) rho).
    ar1: by the Markov property only the two neighbours count. If their correlations with the target are a and b, the
    weights are a (1 - b^2) / (1 - a^2 b^2) and b (1 - a^2) / (1 - a^2 b^2).
    """
    if lags is None:
        weights = (correlation / (1 + (np.bincount(targets) - 1) * correlation))[targets]
        return weights, correlation * np.bincount(targets, weights)
    require_integer_lags(correlation, lags)
    is_earlier, is_boundary = lags <= 0, np.diff(targets, prepend=-1, append=-1) != 0
    is_previous = is_earlier & (is_boundary[1:] | np.roll(~is_earlier, -1))
    is_next = ~is_earlier & (is_boundary[:-1] | np.roll(is_earlier, 1))
    a, b = (
        np.bincount(targets[mask], correlation ** np.abs(lags[mask]), targets[-1] + 1)
        for mask in (is_previous, is_next)
    )
    previous_weights, next_weights = np.array([a * (1 - b * b), b * (1 - a * a)]) / (1 - (a * b) ** 2)
    weights = is_previous * previous_weights[targets] + is_next * next_weights[targets]
    return weights, previous_weights * a + next_weights * b
