"""Textbook densities of a subject's rows given their linear predictor, whose last axis is the rows.

They keep the predictor's type, so long doubles absorb the cancellation of large counts and shapes.
"""

import numpy as np
from scipy import special

LOG_ROOT_2PI = np.log(2 * np.arccos(np.longdouble(-1))) / 2
_STIRLING = [(1, 12), (-1, 360), (1, 1260), (-1, 1680), (1, 1188), (-691, 360360), (1, 156)]


def log_gamma(x):
    x = np.asarray(x)
    if x.dtype != np.longdouble:
        return special.gammaln(x)
    shifted = x + 16
    series = sum(
        numerator / (denominator * shifted ** (2 * k + 1)) for k, (numerator, denominator) in enumerate(_STIRLING)
    )
    rising = np.prod([x + k for k in range(16)], axis=0)
    return (shifted - 0.5) * np.log(shifted) - shifted + LOG_ROOT_2PI + series - np.log(rising)


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def log_cdf(link, eta):
    """log h(eta), for the inverse link h."""
    if link == "logit":
        return -softplus(-eta)
    if link == "probit":
        return special.log_ndtr(np.asarray(eta, float))
    rate = np.exp(eta)
    return np.where(eta < -45, eta, np.where(eta > 0, np.log1p(-np.exp(-rate)), np.log(-np.expm1(-rate))))


def log_survival(link, eta):
    return -np.exp(eta) if link == "cloglog" else log_cdf(link, -eta)


def get_thresholds(parameters):
    return np.array([value for name, value in parameters.items() if name.startswith("threshold")])


def compute_residual_sd(parameters, mean):
    sd, cv = parameters.get("sd(residual)", 0.0), parameters.get("cv(residual)")
    return mean.dtype.type(sd) if cv is None else np.hypot(sd, cv * mean)


def build_residual_correlation(model, parameters, columns):
    cor, time = parameters["cor(residual)"], columns["time"]
    if model["residual_correlation"]["structure"] == "ar1":
        return cor ** np.abs(time[:, None] - time)
    return np.where(np.eye(len(time), dtype=bool), 1.0, cor)


def _binomial_logpmf(model, parameters, columns, y, eta):
    failures = np.asarray(columns["failures"], y.dtype) if "failures" in columns else 1 - y
    terms = np.zeros_like(eta)
    for count, log_probability in ((y, log_cdf), (failures, log_survival)):
        terms[..., count > 0] += count[count > 0] * log_probability(model["link"], eta[..., count > 0])
    return terms + (log_gamma(y + failures + 1) - log_gamma(y + 1) - log_gamma(failures + 1))


def _poisson_logpmf(model, parameters, columns, y, eta):
    return y * eta - np.exp(eta) - log_gamma(y + 1)


def _negative_binomial_logpmf(model, parameters, columns, y, eta):
    size = y.dtype.type(parameters["size(residual)"])
    odds = eta - np.log(size)
    log_coefficient = log_gamma(y + size) - log_gamma(size) - log_gamma(y + 1)
    return log_coefficient - y * softplus(-odds) - size * softplus(odds)


def _log_rising_factorial(log_x, count):
    """Return log(Gamma(x + count) / Gamma(x)), also where x underflows."""
    x = np.exp(log_x)
    return np.where(count > 0, log_gamma(x + np.maximum(count, 1)) - log_gamma(x + 1) + log_x, 0)


def _negative_binomial_1_logpmf(model, parameters, columns, y, eta):
    overdispersion = y.dtype.type(parameters["overdispersion(residual)"])
    log_size = eta - np.log(overdispersion)
    log_coefficient = _log_rising_factorial(log_size, y) - log_gamma(y + 1)
    return log_coefficient - y * np.log1p(1 / overdispersion) - np.exp(log_size) * np.log1p(overdispersion)


def _beta_binomial_logpmf(model, parameters, columns, y, eta):
    failures, log_precision = (
        np.asarray(columns["failures"], y.dtype),
        np.log(y.dtype.type(parameters["precision(residual)"])),
    )
    terms = log_gamma(y + failures + 1) - _log_rising_factorial(log_precision, y + failures)
    for count, log_probability in ((y, log_cdf), (failures, log_survival)):
        log_shape = log_precision + np.asarray(log_probability(model["link"], eta), y.dtype)
        terms = terms + _log_rising_factorial(log_shape, count) - log_gamma(count + 1)
    return terms


def _gamma_logpdf(model, parameters, columns, y, eta):
    shape = y.dtype.type(parameters["shape(residual)"])
    scaled = np.log(shape * y) - eta
    return shape * scaled - np.exp(scaled) - (log_gamma(shape) + np.log(y))


def _beta_logpdf(model, parameters, columns, y, eta):
    precision = y.dtype.type(parameters["precision(residual)"])
    terms = log_gamma(precision)
    for side, log_y in ((eta, np.log(y)), (-eta, np.log1p(-y))):
        log_shape = np.log(precision) - softplus(-side)
        shape = np.exp(log_shape)
        terms = terms + (shape - 1) * log_y - log_gamma(shape + 1) + log_shape
    return terms


def _ordinal_logpmf(model, parameters, columns, y, eta):
    bounds, link = np.concatenate([[-np.inf], get_thresholds(parameters), [np.inf]]), model["link"]
    low, high = bounds[y.astype(int) - 1] - eta, bounds[y.astype(int)] - eta
    # The difference is taken in the tail where both probabilities are small.
    larger = np.where(low > 0, log_survival(link, low), log_cdf(link, high))
    smaller = np.where(low > 0, log_survival(link, high), log_cdf(link, low))
    return larger + np.log(-np.expm1(smaller - larger))


def _gaussian_logpdf(model, parameters, columns, y, eta):
    if model["family"] == "lognormal":
        mean, y, jacobian = eta, np.log(y), -np.log(y)
    else:
        mean, jacobian = np.exp(eta) if model["link"] == "log" else eta, 0
    sd = compute_residual_sd(parameters, mean)
    residual, constant = (y - mean) / sd, jacobian - np.log(sd) - y.dtype.type(LOG_ROOT_2PI)
    if "residual_correlation" in model:
        factor = np.linalg.cholesky(build_residual_correlation(model, parameters, columns))
        residual, constant = residual @ np.linalg.inv(factor).T, constant - np.log(np.diag(factor))
    terms = constant - residual**2 / 2
    if "censoring" in model:
        side = columns["censored"]
        terms[..., side != 0] = log_cdf("probit", (side * residual)[..., side != 0])
    return terms


_FAMILIES = {
    "binomial": _binomial_logpmf,
    "poisson": _poisson_logpmf,
    "negative_binomial": _negative_binomial_logpmf,
    "negative_binomial_1": _negative_binomial_1_logpmf,
    "beta_binomial": _beta_binomial_logpmf,
    "gamma": _gamma_logpdf,
    "beta": _beta_logpdf,
    "ordinal": _ordinal_logpmf,
    "gaussian": _gaussian_logpdf,
    "lognormal": _gaussian_logpdf,
}


def compute_log_densities(model, parameters, columns, eta):
    """Return one term a row. Overflow far out in the tails counts as a density of 0."""
    with np.errstate(all="ignore"):
        y = np.asarray(columns["y"], eta.dtype)
        terms = _FAMILIES[model["family"]](model, parameters, columns, y, eta)
    return np.where(terms < np.inf, terms, -np.inf)


def estimate_cancellation(model, parameters, columns):
    """Return the size of the terms that cancel in those densities. Unequal rows round independently."""
    shapes = [parameters.get(f"{name}(residual)", 0) for name in ("size", "shape", "precision")]
    counted = model["family"] in ("binomial", "poisson", "negative_binomial", "negative_binomial_1", "beta_binomial")
    size = np.full(len(columns["y"]), sum(shapes)) + (columns["y"] + columns.get("failures", 0) if counted else 0)
    size = size + (columns["y"] + 1) / parameters.get("overdispersion(residual)", np.inf)
    size, repeats = np.unique(size, return_counts=True)
    return repeats.sum() + 3 * float(np.linalg.norm(repeats * size * np.log1p(size)))


def simulate_responses(rng, model, parameters, eta):
    """Return the response's columns, drawn at the predictor `eta`."""
    family, link, n = model["family"], model["link"], len(eta)
    with np.errstate(all="ignore"):
        if family == "binomial":
            return {"y": 1.0 * (rng.random(n) < np.exp(log_cdf(link, eta)))}
        if family == "beta_binomial":
            trials = rng.integers(1, 1 + int(np.exp(rng.uniform(1, 7))), n)
            shapes = parameters["precision(residual)"] * np.exp([log_cdf(link, eta), log_survival(link, eta)])
            successes = rng.binomial(trials, rng.beta(*np.maximum(shapes, 1e-300)))
            return {"y": 1.0 * successes, "failures": 1.0 * (trials - successes)}
        if family == "ordinal":
            below = np.exp(log_cdf(link, get_thresholds(parameters) - eta[:, None]))
            return {"y": 1.0 + (rng.random((n, 1)) > below).sum(axis=1)}
    # Means stay below 500,000, and below 100,000 residual sds: past that, doubles cannot hold a reference.
    max_eta = min(13, np.log(1e5 * parameters.get("sd(residual)", 5))) if family == "gaussian" else 13
    rate = np.exp(np.maximum(eta - max(eta.max() - max_eta, 0), -30))
    if family == "poisson":
        return {"y": 1.0 * rng.poisson(rate)}
    if family == "negative_binomial":
        size = parameters["size(residual)"]
        return {"y": 1.0 * rng.poisson(rng.gamma(size, rate / size))}
    if family == "negative_binomial_1":
        overdispersion = parameters["overdispersion(residual)"]
        return {"y": 1.0 * rng.poisson(rng.gamma(rate / overdispersion, overdispersion))}
    if family == "gamma":
        shape = parameters["shape(residual)"]
        return {"y": np.maximum(rng.gamma(shape, rate / shape), 1e-200)}
    if family == "beta":
        shapes = parameters["precision(residual)"] * special.expit(np.clip([eta, -eta], -30, 30))
        return {"y": np.clip(rng.beta(*shapes), 1e-12, 1 - 1e-12)}
    noise = rng.standard_normal(n)
    if family == "lognormal":
        return {"y": rate * np.exp(parameters["sd(residual)"] * noise)}
    mean = rate if link == "log" else eta
    return {"y": mean + compute_residual_sd(parameters, mean) * noise}
