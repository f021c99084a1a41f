"""A subject's normal effects given its rows, by a plain grid and a general optimiser."""

import numpy as np
from scipy import optimize, special

from benchmarks.calibration.references import compute_log_conditional


def build_effect_design(subject):
    """The design of all of a subject's effects, the inner groups' last, and their covariance's factor."""
    z, factor = subject.build_effect_design(), np.linalg.cholesky(subject.build_covariance())
    if "visit" in subject.columns:
        z = np.column_stack([z, np.eye(2)[subject.columns["visit"]]])
        factor = np.diag([factor[0, 0], *[subject.parameters["sd(1|id:visit)"]] * 2])
    return z, factor


def compute_grid_posterior(subject):
    """The effects' mode, mean and sd, and the predictor at that mode."""
    (z, factor), fixed = build_effect_design(subject), subject.compute_fixed_predictor().astype(float)

    def log_f(u):
        return compute_log_conditional(subject, fixed + u @ (z @ factor).T)[0] - (u * u).sum(axis=-1) / 2

    d = len(factor)
    mode = factor @ optimize.minimize(lambda u: -log_f(u), np.zeros(d), jac="3-point", tol=1e-10).x
    grid = np.stack(np.meshgrid(*[np.linspace(-7, 7, (1401, 141, 51)[d - 1])] * d), axis=-1).reshape(-1, d)
    weights, effects = special.softmax(log_f(grid)), grid @ factor.T
    mean = weights @ effects
    return mode, mean, np.sqrt(weights @ (effects - mean) ** 2), fixed + z @ mode
