"""A reference implementation of GEE with dense matrices, and simulated data for it."""

import numpy as np
from scipy import optimize, special
from scipy.linalg import block_diag, sqrtm

from marglik.analysis.gee import fit_gee
from marglik.language.spec import ModelSpec
from marglik.tables.inline import read_columns

INVERSES = {
    "logit": (special.expit, lambda eta: special.expit(eta) * special.expit(-eta)),
    "probit": (special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)),
    "cloglog": (lambda eta: -np.expm1(-np.exp(eta)), lambda eta: np.exp(eta - np.exp(eta))),
    "log": (np.exp, np.exp),
    "identity": (lambda eta: eta, np.ones_like),
}
VARIANCES = {
    "binomial": lambda m: m * (1 - m),
    "poisson": lambda m: m,
    "gaussian": np.ones_like,
    "gamma": np.square,
}
FORMULA = "y ~ x + arm + offset(o) + (1 | id)"
NAMES = ["(Intercept)", "x", "arm"]


def simulate_data(family, link, clusters=30, visits=5, trials=1, seed=0):
    """Return shuffled rows, with a fifth of the visits missing."""
    rng = np.random.default_rng(seed)
    id_, t = np.divmod(rng.permutation(clusters * visits)[: clusters * visits * 4 // 5], visits)
    x, o, n = rng.normal(size=len(t)), rng.normal(0, 0.2, len(t)), rng.integers(1, trials + 1, len(t))
    mean = INVERSES[link][0](0.4 * x + 0.3 * (id_ % 2) + o + rng.normal(0, 0.5, clusters)[id_])
    y = {
        "binomial": lambda: rng.binomial(n, mean),
        "poisson": lambda: rng.poisson(mean),
        "gaussian": lambda: rng.normal(mean),
        "gamma": lambda: rng.gamma(3, mean / 3),
    }[family]()
    return {"id": id_, "t": t, "x": x, "arm": id_ % 2, "o": o, "n": n, "y": y}


def build_table(data):
    return read_columns({name: np.asarray(data[name]).tolist() for name in data})


def fit_model(data, family, correlation="exchangeable", estimator="cr2", formula=FORMULA, time="t", **model):
    spec = ModelSpec(formula=formula, family=family, **model)
    options = {"working_correlation": correlation, "time": time, "variance_estimator": estimator}
    return fit_gee(build_table(data), spec, **options, confidence=0.95)


def get_vector(result, field, names=NAMES):
    return np.array([result[field][name] for name in names])


def compute_reference_gee(data, family, link, correlation, beta, columns=("x", "arm")):
    """Return the scoring step, the scale, the correlation, the covariances and cr2's degrees of freedom at `beta`."""
    x = np.column_stack([np.ones(len(data["y"])), *(data[name] for name in columns)])
    eta, t = x @ beta + data["o"], data["t"]
    mean, slope = (f(eta) for f in INVERSES[link])
    sd, e = np.sqrt(VARIANCES[family](mean) / data["n"]), data["y"] / data["n"] - mean
    scale = np.mean((e / sd) ** 2)
    groups = [np.flatnonzero(data["id"] == label) for label in np.unique(data["id"])]
    pairs = [(j, k) for rows in groups for j in rows for k in rows if t[j] < t[k]]
    first, second = np.array(pairs).T
    products, lags = (e / sd)[first] * (e / sd)[second] / scale, t[second] - t[first]
    if correlation == "ar1":
        grid = np.linspace(-0.99 if (lags % 1 == 0).all() else 1e-4, 0.99, 300)
        best = grid[np.argmin([np.sum((products - a**lags) ** 2) for a in grid])]
        alpha = optimize.brentq(
            lambda a: (lags * a ** (lags - 1)) @ (products - a**lags), best - 0.007, best + 0.007, xtol=1e-15
        )
        fitted, q = alpha**lags, 1
    elif correlation == "unstructured":
        pair_codes = np.unique(np.column_stack([t[first], t[second]]), axis=0, return_inverse=True)[1]
        alpha = np.bincount(pair_codes, products) / np.bincount(pair_codes)
        fitted, q = alpha[pair_codes], len(alpha)
    else:
        q = int(correlation == "exchangeable")
        alpha = fitted = q * products.mean()
    r = np.eye(len(e))
    r[first, second] = r[second, first] = fitted

    order = np.concatenate(groups)
    ds, es = [(x * slope[:, None])[rows] for rows in groups], [e[rows] for rows in groups]
    vs = [(r * np.outer(sd, sd))[np.ix_(rows, rows)] for rows in groups]
    ws = [np.linalg.solve(v, d).T for v, d in zip(vs, ds, strict=True)]
    bread = np.linalg.inv(sum(w @ d for w, d in zip(ws, ds, strict=True)))
    scores = {name: [] for name in ("sandwich", "mancl_derouen", "fay_graubard", "cr2")}
    adjustments = []
    for d, w, v, residual in zip(ds, ws, vs, es, strict=True):
        root = sqrtm(v)
        values, eigenvectors = np.linalg.eigh(root @ (v - d @ bread @ d.T) @ root)
        is_nonzero = values > 1e-11 * np.linalg.norm(v) ** 2
        adjustments.append(
            w
            @ root
            @ (eigenvectors[:, is_nonzero] / np.sqrt(values[is_nonzero]))
            @ eigenvectors[:, is_nonzero].T
            @ root
        )
        scores["sandwich"].append(w @ residual)
        scores["mancl_derouen"].append(w @ np.linalg.pinv(np.eye(len(d)) - d @ bread @ w) @ residual)
        scores["fay_graubard"].append(w @ residual / np.sqrt(1 - np.minimum(0.75, np.diag(w @ d @ bread))))
        scores["cr2"].append(adjustments[-1] @ residual)
    covariances = {name: bread @ np.transpose(u) @ np.array(u) @ bread for name, u in scores.items()}
    covariances["jackknife"] = covariances["mancl_derouen"] * (1 - (len(beta) + q + 1) / len(groups))
    d = (x * slope[:, None])[order]
    residual_covariance = block_diag(*vs) - d @ bread @ d.T
    degrees_of_freedom = []
    for contrast in bread:
        g = block_diag(*(contrast @ adjustment for adjustment in adjustments))
        p = g @ residual_covariance @ g.T
        degrees_of_freedom.append(np.trace(p) ** 2 / np.sum(p**2))
    return bread @ sum(scores["sandwich"]), scale, alpha, covariances, degrees_of_freedom
