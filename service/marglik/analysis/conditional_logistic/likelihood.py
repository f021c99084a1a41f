"""The conditional log-likelihood, log P(y | S = s) with S the cluster's event count, and its derivatives.

P(y | s) = P(y) / P(S = s) under any cluster intercept, so the intercept is chosen to make E[S] close to s (exponential
tilting). With p_i a row's probability and n_i its trials, P(S = s) is an inverse discrete Fourier transform (Fernandez
and Williams 2010; Hong 2013):

    P(S = s) = (1/m) sum over |k| < m/2 of exp(-i w s) prod_i (1 + p_i (exp(i w) - 1))^n_i,  w = 2 pi k / m.

After tilting, s is near the mode of S, so the sum has little cancellation, and at most 30 positive frequencies matter
in a cluster of any size. The score is X'(y - E[y | s]) and the information is X' Cov(y | s) X. Both come from the same
sum: each frequency shifts the rows' probabilities by a complex amount.
"""

import cmath
import math

import numpy as np
from scipy.special import gammaln

from marglik.analysis.conditional_logistic.sets import MatchedSets
from marglik.analysis.products import CACHE_CELLS, iterate_row_chunks
from marglik.execution.context import get_execution_context
from marglik.execution.pool import map_in_parallel
from marglik.numerics.compiled import kernel, routine

_LOG_TAIL_CUTOFF = 42.0  # exp(-42) = 6e-19 is below the rounding error of the sum
# Rows of `factors` per cluster: two per frequency, plus one. The sum is longest at a variance of 21, with 30 terms.
_MAX_SHIFT_ROWS = 64
_MAX_TASKS = 8  # fixed, so that the summation order does not depend on the thread count; each holds a p x p matrix
_ROW_WORKSPACE_CELLS = 8  # float64 values per row, besides its covariates
_MIN_CHUNK_ROWS = 256  # heuristic: amortizes the Python overhead of a chunk in a wide design
# The tilt is accepted once |E[S] - s| is below this. Under 1/2, s is the integer nearest to the mean.
_MAX_MEAN_ERROR = 0.4
_RELATIVE_ROUNDING_ERROR = 1e-14  # of E[S]
_MAX_TILT_STEPS = 200
_BISECTION_PERIOD = 4  # every fourth step bisects, so the bracket shrinks by at least 2^50 within _MAX_TILT_STEPS
_MIN_VARIANCE = 1e-30  # avoids division by zero; a Newton step that leaves the bracket is replaced by bisection


def sum_log_binomial_coefficients(sets: MatchedSets) -> float:
    """Return the weighted sum of log C(trials, events), the likelihood's constant term."""
    if (sets.trials == 1).all():
        return 0.0
    logs = gammaln(sets.trials + 1) - gammaln(sets.events + 1) - gammaln(sets.trials - sets.events + 1)
    return float(np.add.reduceat(logs, sets.starts[:-1]) @ sets.weights)


def compute_conditional_likelihood(sets: MatchedSets, coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log-likelihood without its binomial coefficients, the score and the information."""
    p = len(coefficients)
    chunks = sets.split(max(CACHE_CELLS // (p + _ROW_WORKSPACE_CELLS), _MIN_CHUNK_ROWS))

    def sum_chunks(task: int) -> tuple[float, np.ndarray, np.ndarray]:
        value, score, information = 0.0, np.zeros(p), np.zeros((p, p))
        for chunk in chunks[task::_MAX_TASKS]:
            get_execution_context().check_cancellation()
            x, (log_terms, variances) = np.ascontiguousarray(chunk.x.T), np.empty((2, len(chunk.events)))
            eta = x @ coefficients + chunk.offset
            # A cluster's sum has at most half as many terms as it has trials, and each takes two rows.
            capacity = min(chunk.trials.sum() + len(chunk.weights), _MAX_SHIFT_ROWS * len(chunk.weights))
            factors = np.empty((int(capacity), p + 1))
            count = _evaluate_clusters(
                x, eta, chunk.events, chunk.trials, chunk.starts, chunk.weights, log_terms, variances, score, factors
            )
            value += log_terms.sum()
            for columns, weights in ((chunk.x, variances), (factors[:count, :-1].T, factors[:count, -1])):
                for rows in iterate_row_chunks(columns):
                    information += columns[:, rows] * weights[rows] @ columns[:, rows].T
        return value, score, information

    values, scores, informations = zip(*map_in_parallel(sum_chunks, range(min(len(chunks), _MAX_TASKS))), strict=True)
    return float(sum(values)), np.sum(scores, axis=0), np.sum(informations, axis=0)


@routine
def _tilt_probabilities(eta: np.ndarray, trials: np.ndarray, total: float, probabilities: np.ndarray) -> float:
    """Add to `eta` the intercept at which E[S] is near `total`, and return Var[S].

    It uses Newton's method, safeguarded by bisection. `probabilities` receives each row's p and 1 - p.
    """
    trial_count, mean, minimum, maximum = 0.0, 0.0, math.inf, -math.inf
    for i in range(len(eta)):
        trial_count += trials[i]
        mean += trials[i] * eta[i]
        minimum, maximum = min(minimum, eta[i]), max(maximum, eta[i])
    observed_logit = math.log(total / (trial_count - total))
    low, high = observed_logit - maximum, observed_logit - minimum
    intercept, variance = observed_logit - mean / trial_count, 0.0
    for step in range(_MAX_TILT_STEPS):
        excess, variance = -total, 0.0
        for i in range(len(eta)):
            odds = math.exp(-abs(eta[i] + intercept))
            larger, smaller = 1 / (1 + odds), odds / (1 + odds)
            probabilities[i, 0], probabilities[i, 1] = (
                (larger, smaller) if eta[i] + intercept > 0 else (smaller, larger)
            )
            excess += trials[i] * probabilities[i, 0]
            variance += trials[i] * larger * smaller
        if abs(excess) <= _MAX_MEAN_ERROR + _RELATIVE_ROUNDING_ERROR * total or step == _MAX_TILT_STEPS - 1:
            break
        low, high = (intercept, high) if excess < 0 else (low, intercept)
        newton = intercept - excess / max(variance, _MIN_VARIANCE)
        use_newton = low < newton < high and (step + 1) % _BISECTION_PERIOD != 0
        intercept = newton if use_newton else (low + high) / 2
    for i in range(len(eta)):
        eta[i] += intercept
    return variance


@routine
def _choose_fourier_rule(total: float, trial_count: float, variance: float) -> tuple[float, int]:
    """Return the period m and the largest frequency index k of the module's Fourier sum."""
    # Aliasing adds P(S = total + j period) for j != 0, which is 0, or negligible by Bernstein's inequality.
    tail_distance = 1 + _LOG_TAIL_CUTOFF / 3 + math.sqrt(_LOG_TAIL_CUTOFF**2 / 9 + 2 * _LOG_TAIL_CUTOFF * variance)
    period = min(max(total, trial_count - total) + 1, np.ceil(tail_distance))
    period += 1 - period % 2  # odd, because at w = pi a trial's characteristic function can be 0
    # |E exp(i w S)| <= exp(-variance (1 - cos w)), so a large cluster needs only the first few terms.
    max_frequency = 2 * math.asin(math.sqrt(_LOG_TAIL_CUTOFF / max(2 * variance, _LOG_TAIL_CUTOFF)))
    last_index = max_frequency * period / (2 * math.pi)
    # Only NaN fails this test, and it must not cause a buffer overrun.
    return period, int(last_index) if 0 <= last_index < _MAX_SHIFT_ROWS // 2 else 0


@kernel("i8(f8[:, ::1], f8[::1], f8[::1], f8[::1], i8[::1], f8[::1], f8[::1], f8[::1], f8[::1], f8[:, ::1])")
def _evaluate_clusters(
    x: np.ndarray,
    eta: np.ndarray,
    events: np.ndarray,
    trials: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    log_terms: np.ndarray,
    variances: np.ndarray,
    score: np.ndarray,
    factors: np.ndarray,
) -> int:
    """Add to `score`, fill `log_terms`, `variances` and `factors`, and return the number of rows of `factors`.

    The log-likelihood is sum(log_terms). The information is X' diag(variances) X plus the sum of w d d' over the rows
    (d, w) of `factors`.
    """
    p, count = x.shape[1], 0
    probabilities, reciprocals, means = np.empty((len(eta), 2)), np.empty(len(eta), np.complex128), np.empty(p)
    for cluster in range(len(weights)):
        first, last, weight = starts[cluster], starts[cluster + 1], weights[cluster]
        total, trial_count = events[first:last].sum(), trials[first:last].sum()
        variance = _tilt_probabilities(eta[first:last], trials[first:last], total, probabilities[first:last])
        period, n_terms = _choose_fourier_rule(total, trial_count, variance)
        # Moments are centred on the unconditional ones, which are the term at frequency 0.
        probability, first_factor = 1 / period, count
        for i in range(first, last):
            variances[i] = probabilities[i, 0] / period
        for j in range(p):
            means[j] = 0.0
        for k in range(1, n_terms + 1):
            half_frequency = math.pi * k / period
            sine = math.sin(half_frequency)
            rotation = complex(-2 * sine * sine, 2 * sine * math.cos(half_frequency))  # exp(i w) - 1
            # Negative frequencies are the conjugates of the positive.
            term, exponent = complex(2 / period), complex(0, -2 * half_frequency * total)
            for i in range(first, last):
                characteristic = 1 + probabilities[i, 0] * rotation  # of one trial
                modulus_deficit = 4 * probabilities[i, 0] * probabilities[i, 1] * sine * sine  # 1 - |cf|^2
                squared_modulus = characteristic.real * characteristic.real + characteristic.imag * characteristic.imag
                reciprocals[i] = characteristic.conjugate() * (1 / squared_modulus)
                if trials[i] == 1:
                    term *= characteristic
                else:
                    log_square = math.log1p(-modulus_deficit) if modulus_deficit < 0.5 else math.log(squared_modulus)
                    exponent += trials[i] * complex(
                        0.5 * log_square, math.atan2(characteristic.imag, characteristic.real)
                    )
            term *= cmath.exp(exponent)
            probability += term.real
            # Re(term d d') is the difference of the outer products of the real and imaginary parts of sqrt(term) d.
            root = cmath.sqrt(term)
            for j in range(p):
                factors[count, j] = factors[count + 1, j] = 0.0
            for i in range(first, last):
                shift = probabilities[i, 0] * probabilities[i, 1] * rotation * reciprocals[i]
                variances[i] += (term * (probabilities[i, 0] + shift) * reciprocals[i]).real
                shift *= root * trials[i]
                for j in range(p):
                    factors[count, j] += shift.real * x[i, j]
                    factors[count + 1, j] += shift.imag * x[i, j]
            for j in range(p):
                means[j] += root.real * factors[count, j] - root.imag * factors[count + 1, j]
            count += 2
        for row in range(first_factor, count):
            factors[row, p] = weight / probability * (-1 if (row - first_factor) % 2 else 1)
        for j in range(p):
            factors[count, j] = means[j] / probability
            score[j] -= weight * factors[count, j]
        factors[count, p] = -weight
        count += 1
        for i in range(first, last):
            variances[i] *= probabilities[i, 1] * trials[i] * weight / probability
            failures, smaller = trials[i] - events[i], min(probabilities[i, 0], probabilities[i, 1])
            log_terms[i] = weight * (
                trials[i] * math.log1p(-smaller) - abs(eta[i]) * (failures if eta[i] > 0 else events[i])
            )
            residual = weight * (events[i] * probabilities[i, 1] - failures * probabilities[i, 0])
            for j in range(p):
                score[j] += residual * x[i, j]
        log_terms[first] -= weight * math.log(probability)
    return count
