"""Reference values that share no code with the service: effect distributions as dense grids, and family moments."""

import numpy as np
from scipy import special, stats

from marglik.analysis.dependence import compute_dependence
from marglik.analysis.predictions import compute_predictions
from marglik.language.spec import ModelSpec
from marglik.tables.inline import read_columns

INVERSES = {
    "identity": lambda x: x,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda x: -np.expm1(-np.exp(np.minimum(x, 700))),
}
COMPLEMENTS = {
    "logit": lambda x: special.expit(-x),
    "probit": lambda x: special.ndtr(-x),
    "cloglog": lambda x: np.exp(-np.exp(np.minimum(x, 700))),
}


def build_table(**columns):
    return read_columns({name: np.asarray(values).tolist() for name, values in columns.items()})


def run_analysis(function, columns, formula, family, parameters, model=None, **options):
    return function(
        build_table(**columns), ModelSpec(formula=formula, family=family, **(model or {})), parameters, **options
    )


def predict_rows(*args, **options):
    return run_analysis(compute_predictions, *args, **options)["rows"]


def run_dependence(*args, **options):
    return run_analysis(compute_dependence, *args, **options)


def build_normal_grid(sd, step=0.05, max_distance=12):
    u = np.arange(-round(max_distance / step), round(max_distance / step) + 1) * step
    return sd * u, step * stats.norm.pdf(u)


def build_student_grid(scale, df, step=0.01):
    s = np.arange(-round(25 / step), round(25 / step)) * step
    return scale * np.sinh(s), step * np.cosh(s) * stats.t.pdf(np.sinh(s), df)


def build_log_gamma_grid(shape, rate, step=0.04):
    x = np.arange(-round(75 / shape / step), round(5 / step)) * step
    return x - np.log(rate), step * stats.loggamma.pdf(x, shape)


def convolve_grids(first, second):
    return np.add.outer(first[0], second[0]).ravel(), np.outer(first[1], second[1]).ravel()


POINTS = np.array([-1.0, 0.5, 2.0]), np.array([0.3, 0.5, 0.2])
_SPEC = {"points": POINTS[0][:, None].tolist(), "probabilities": POINTS[1].tolist()}


def build_distribution(name, group="id", term="1", step=1):
    """Return the distribution's specification, its parameters, and its grid as (points, weights)."""
    suffix = f"({term}|{group})"
    return {
        "normal": ({}, {f"sd{suffix}": 0.9}, build_normal_grid(0.9, 0.05 * step)),
        "discrete": ({"distribution": "discrete", **_SPEC}, {}, POINTS),
        "mixture": (
            {"distribution": "mixture", **_SPEC},
            {f"sd{suffix}": 0.6},
            convolve_grids(POINTS, build_normal_grid(0.6, 0.1 * step)),
        ),
        "gamma": (
            {"distribution": "gamma"},
            {f"shape{suffix}": 3, f"rate{suffix}": 2},
            build_log_gamma_grid(3, 2, 0.04 * step),
        ),
        "student_t": (
            {"distribution": "student_t"},
            {f"scale{suffix}": 0.7, f"df{suffix}": 5},
            build_student_grid(0.7, 5, 0.01 * step),
        ),
    }[name]


DISTRIBUTIONS = ["normal", "discrete", "mixture", "gamma", "student_t"]
# family, link, options, parameters, E[Y | b] / inverse link, and Var[Y | b] as a function of E[Y | b]
FAMILIES = [
    *(("binomial", link, {}, {}, 1, lambda m: m * (1 - m)) for link in COMPLEMENTS),
    ("poisson", "log", {}, {}, 1, lambda m: m),
    ("negative_binomial", "log", {}, {"size(residual)": 2}, 1, lambda m: m + m * m / 2),
    ("gamma", "log", {}, {"shape(residual)": 4}, 1, lambda m: m * m / 4),
    ("beta", "logit", {}, {"precision(residual)": 9}, 1, lambda m: m * (1 - m) / 10),
    ("lognormal", "log", {}, {"sd(residual)": 0.5}, np.exp(0.125), lambda m: m * m * np.expm1(0.25)),
    ("gaussian", "identity", {}, {"sd(residual)": 0.5}, 1, lambda m: 0.25 + 0 * m),
    (
        "gaussian",
        "log",
        {"residual_error": "combined"},
        {"sd(residual)": 0.5, "cv(residual)": 0.2},
        1,
        lambda m: 0.25 + 0.04 * m * m,
    ),
]
FAMILY_IDS = [f"{family}-{link}" for family, link, *_ in FAMILIES]
