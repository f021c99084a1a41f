"""Do a fit's intervals cover, and does every fit end in an answer or a true refusal?"""

import sys
from collections import Counter
from typing import Any

import numpy as np
from scipy.optimize import linprog
from scipy.special import expit

from benchmarks.harness import SEED
from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood, evaluate_likelihood_batch
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_columns
from marglik.tables.table import Table

TRIAL_COUNT = 12  # of each beta_binomial row
# Each family's own parameters, and its responses given the linear predictor.
FAMILIES: dict[str, tuple[dict[str, float], Any]] = {
    "binomial": ({}, lambda rng, eta: (rng.logistic(eta) > 0) * 1),
    "poisson": ({}, lambda rng, eta: rng.poisson(np.exp(eta.clip(max=12)))),
    "gaussian": ({"sd(residual)": 0.7}, lambda rng, eta: rng.normal(eta, 0.7)),
    "lognormal": ({"sd(residual)": 0.5}, lambda rng, eta: rng.lognormal(eta, 0.5)),
    "negative_binomial": (
        {"size(residual)": 2},
        lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta.clip(max=12)) / 2)),
    ),
    "negative_binomial_1": (
        {"overdispersion(residual)": 1.5},
        lambda rng, eta: rng.poisson(rng.gamma(np.exp(eta.clip(max=12)) / 1.5, 1.5)),
    ),
    "beta_binomial": (
        {"precision(residual)": 6},
        lambda rng, eta: rng.binomial(TRIAL_COUNT, rng.beta(6 * expit(eta), 6 * expit(-eta))),
    ),
    "gamma": ({"shape(residual)": 3}, lambda rng, eta: rng.gamma(3, np.exp(eta) / 3)),
    "beta": (
        {"precision(residual)": 20},
        lambda rng, eta: rng.beta(20 * expit(eta), 20 * expit(-eta)).clip(1e-12, 1 - 1e-12),
    ),
    "ordinal": (
        {"threshold(1)": -0.7, "threshold(2)": 0.9},
        lambda rng, eta: np.digitize(rng.logistic(eta), [-0.7, 0.9]),
    ),
}


def adapt_response(formula: str, family: str) -> str:
    """Return `formula`, whose response is y, with the trials that `FAMILIES` draws for this family."""
    return formula.replace("y ~", f"cbind(y, {TRIAL_COUNT} - y) ~", 1) if family == "beta_binomial" else formula


def simulate_study(
    rng: np.random.Generator,
    family: str,
    subjects: int,
    rows: int,
    sd: float,
    effects: str = "intercept",
    unit: float = 1.0,
) -> tuple[dict[str, np.ndarray], ModelSpec, dict[str, float]]:
    """The columns, the model and its true parameters. `unit` is the covariate's."""
    ids, x = np.arange(subjects).repeat(rows), rng.standard_normal(subjects * rows)
    columns = {"id": ids, "x": x * unit, "arm": ids % 2, "visit": np.arange(len(ids)) % 2}
    truth = {"x": 0.5 / unit, "arm": -0.4, "sd(1|id)": sd} | ({} if family == "ordinal" else {"(Intercept)": 0.3})
    u = rng.standard_normal((4, subjects))
    eta = truth.get("(Intercept)", 0) + 0.5 * x - 0.4 * columns["arm"] + sd * u[0, ids]
    if effects == "slope":
        eta += 0.6 * sd * (0.3 * u[0] + 0.91**0.5 * u[1])[ids] * x
        truth |= {"sd(x|id)": 0.6 * sd / unit, "cor(1,x|id)": 0.3}
    elif effects == "nested":
        eta += 0.7 * sd * u[2 + columns["visit"], ids]
        truth["sd(1|id:visit)"] = 0.7 * sd
    term = {"intercept": "(1 | id)", "slope": "(1 + x | id)", "nested": "(1 | id/visit)"}[effects]
    own, draw = FAMILIES[family]
    levels = {"y": ["0", "1", "2"]} if family == "ordinal" else None
    return (
        columns | {"y": draw(rng, eta)},
        ModelSpec(formula=adapt_response(f"y ~ x + arm + {term}", family), family=family, levels=levels),
        truth | own,
    )


def build_table(columns: dict[str, np.ndarray]) -> Table:
    return read_columns({name: column.tolist() for name, column in columns.items()})


def measure_coverage(family: str, effects: str, count: int, seed: int = SEED) -> dict[str, float]:
    """Each parameter's share of 95% intervals that hold it, over data sets of 200 subjects with 8 rows."""
    rng, held = np.random.default_rng(seed), Counter[str]()
    for _ in range(count):
        columns, spec, truth = simulate_study(rng, family, 200, 8, 1.0, effects)
        found = fit_model(build_table(columns), spec)
        held.update(
            {k: found["lower"].get(k, np.inf) <= value <= found["upper"].get(k, -np.inf) for k, value in truth.items()}
        )
    return {name: times / count for name, times in held.items()}


def check_random_fit(index: int, seed: int = SEED) -> str:
    """What came of one small, difficult problem. A outcome in capitals is a fault."""
    rng = np.random.default_rng([seed, index])
    family, effects = rng.choice(list(FAMILIES)), rng.choice(["intercept", "slope", "nested"], p=[0.55, 0.3, 0.15])
    subjects, rows = int(10 ** rng.uniform(0.6, 2)), int(rng.integers(2 if effects == "intercept" else 4, 9))
    sd, unit = rng.choice([0, 0.1, 0.5, 1, 2]), 10 ** rng.uniform(-4, 4)
    columns, spec, truth = simulate_study(rng, str(family), subjects, rows, sd, str(effects), unit)
    table, tight = build_table(columns), Integration(tolerance=1e-9)
    try:
        found = fit_model(table, spec)
    except MarglikError as refusal:
        return (
            f"{refusal.code}, confirmed" if _confirm_refusal(refusal, columns, spec) else f"{refusal.code}, UNCONFIRMED"
        )
    # No higher at the truth, nor a little way along any parameter.
    best = found["parameters"]
    moved = [
        best | {name: value + sign * 0.02 * found["standard_errors"].get(name, 0.1 * abs(truth[name]))}
        for name, value in best.items()
        for sign in (-1, 1)
    ]
    top = evaluate_likelihood(table, spec, best, integration=tight)["log_likelihood"]
    rivals = [
        r["log_likelihood"]
        for r in evaluate_likelihood_batch(table, spec, [truth, *moved], integration=tight)
        if isinstance(r, dict)
    ]
    if max(rivals) > top + 1e-6 or abs(top - found["log_likelihood"]) > found["error_estimate"] + 1e-9 * subjects:
        return "answered, NOT A MAXIMUM"
    return "answered, on a boundary" if found["on_boundary"] else "answered"


def _confirm_refusal(refusal: MarglikError, columns: dict[str, np.ndarray], spec: ModelSpec) -> bool:
    """By other means: an empty category, separation by linear programming, or a profile that keeps rising."""
    y, table = columns["y"], build_table(columns)
    if refusal.code != "no_finite_estimate":
        return False
    if spec.family == "ordinal" and len(set(y)) < 3:
        return True
    ladders = {"size(residual)": (30, 1e3, 1e5), "precision(residual)": (30, 1e3, 1e5)}
    ladders |= {"overdispersion(residual)": (3e-2, 1e-3, 1e-5), "sd(1|id)": (3, 8, 20), "sd(1|id:visit)": (3, 8, 20)}
    for name, ladder in ladders.items():
        if "keeps rising as" in refusal.detail and name in refusal.detail.replace("cor(1,x|id)", "sd(1|id)").replace(
            "sd(x|", "sd(1|"
        ):
            try:
                profile = [fit_model(table, spec, hold={name: value})["log_likelihood"] for value in ladder]
            except MarglikError as also:
                return also.code == "no_finite_estimate"
            return bool((np.diff(profile) > 0).all())
    x = np.column_stack([np.ones(len(y)), columns["x"] / np.std(columns["x"]), columns["arm"]])
    if spec.family == "ordinal":
        cut = [np.column_stack([np.eye(2)[k], -x[:, 1:]]) for k in (y.clip(max=1), (y - 1).clip(min=0))]
        x, signs = np.vstack([cut[0][y < 2], cut[1][y > 0]]), np.r_[np.ones((y < 2).sum()), -np.ones((y > 0).sum())]
    else:
        signs = 1.0 * (y == {"binomial": 1, "beta_binomial": TRIAL_COUNT}.get(spec.family, -1)) - (y == 0)
    pushed, fixed = signs[:, None] * x, x[signs == 0]
    found = linprog(-pushed.sum(axis=0), -pushed, np.zeros(len(x)), fixed, np.zeros(len(fixed)), bounds=(-1, 1))
    return found.fun < -1e-7


def format_table(count: int = 400, random_fits: int = 500) -> str:
    lines = [f"| model, {count} data sets | intervals that cover | worst parameter |", "|---|---|---|"]
    for family, effects in [*((name, "intercept") for name in FAMILIES), ("poisson", "slope"), ("gaussian", "nested")]:
        shares = measure_coverage(family, effects, count)
        worst = max(shares, key=lambda name: abs(shares[name] - 0.95))
        named = worst.replace("|", "\\|")
        lines.append(f"| {family}, {effects} | {np.mean(list(shares.values())):.1%} | `{named}` {shares[worst]:.1%} |")
    outcomes = Counter(map(check_random_fit, range(random_fits)))
    lines += [
        "",
        f"| {random_fits} random fits | |",
        "|---|---|",
        *(f"| {v} | {n} |" for v, n in outcomes.most_common()),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_table(*map(int, sys.argv[1:])))
