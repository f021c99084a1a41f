"""Linear mixed models whose terms nearly cancel, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.analysis.likelihood.simulated_requests import request_likelihood


def compute_exact_log_density(covariance, residuals):
    rows, log_density = [[*row, residual] for row, residual in zip(covariance, residuals, strict=True)], 0.0
    for k in range(len(rows)):
        pivot = rows[k]
        log_density -= 0.5 * (math.log(2 * math.pi) + math.log(pivot[k]) + pivot[-1] ** 2 / pivot[k])
        rows[k + 1 :] = [[a - row[k] / pivot[k] * b for a, b in zip(row, pivot, strict=True)] for row in rows[k + 1 :]]
    return log_density


def build_covariance(first, slope, cor, inner, sd, times, visit):
    first, slope, cor, inner, sd, *t = map(Fraction, (first, slope, float(cor), inner, sd, *times))

    def entry(i, j):
        by_subject = first**2 + cor * first * slope * (t[i] + t[j]) + slope**2 * t[i] * t[j]
        return by_subject + inner**2 * int(visit[i] == visit[j]) + sd**2 * (i == j)

    return [[entry(i, j) for j in range(len(t))] for i in range(len(t))]


def compute_error_and_response(seed, nested):
    """Sds over six powers of ten, and times that may be calendar years.

    The error is that beyond what a change in the parameters' last bits makes.
    """
    rng = np.random.default_rng(seed)
    n, origin = rng.integers(1, 10), rng.choice([0, 100, 2020])
    visit, t = rng.integers(0, 3, n), origin + rng.normal(size=n) * 10 ** rng.uniform(-2, 2)
    (first, slope, inner), sd, cor = 10 ** rng.uniform(-3, 3, 3), 10 ** rng.uniform(-2, 1), rng.choice([0, 0.5])
    if origin and rng.random() < 0.5:  # the intercept is far away, and offsets the slope
        first, cor = origin * slope, -1 + 10 ** rng.uniform(-8, -3)
    u, inner = rng.normal(size=2), inner * nested
    y = first * u[0] + slope * (cor * u[0] + math.sqrt(1 - cor**2) * u[1]) * t + inner * rng.normal(size=3)[visit]
    y += sd * rng.choice([1, 30]) * rng.normal(size=n)

    parameters = {"(Intercept)": 0.25, "sd(residual)": sd, "sd(1|id)": first, "sd(t|id)": slope, "cor(1,t|id)": cor}
    response = request_likelihood(
        {"id": [1] * n, "visit": visit.tolist(), "t": t.tolist(), "y": y.tolist()},
        {"formula": "y ~ (1 + t | id)" + " + (1 | id:visit)" * nested, "family": "gaussian"},
        parameters | {"sd(1|id:visit)": inner} if nested else parameters,
    )
    exact, *nudged = (
        compute_exact_log_density(
            build_covariance(first * (1 + a), slope, cor * (1 + b), inner, sd, t, visit),
            [Fraction(value) - Fraction(1, 4) for value in y],
        )
        for a, b in [(0, 0), (2**-51, 0), (0, 2**-51)]
    )
    return abs(response["log_likelihood"] - exact) - sum(abs(value - exact) for value in nudged), response


@pytest.mark.parametrize("nested", [False, True])
def test_the_estimate_covers_the_rounding(nested):
    for seed in [*range(150), 263, 804]:
        error, response = compute_error_and_response(seed, nested)
        # The worst subjects are integrated at nodes, where the estimate does not see effects cancel each other.
        at_nodes = response["integration"]["evaluations"] > 0
        assert error <= (response["integration"]["tolerance"] if at_nodes else response["error_estimate"]), seed
