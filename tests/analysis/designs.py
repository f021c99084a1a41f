"""Helpers for testing the checks that take a design matrix and its column names."""

import numpy as np

from marglik.errors import MarglikError


def get_error_summary(check, x, *rest):
    try:
        check(np.array(x, float), *rest, [f"x{k}" for k in range(len(x))])
    except MarglikError as error:
        return error.code, [k for k in range(len(x)) if f"'x{k}'" in error.detail]
    return None


def simulate_regular_design(n, p=4):
    rng = np.random.default_rng(1)
    return np.vstack([np.ones(n), rng.normal(size=(p - 1, n))]), rng.choice([-1, 1], n)
