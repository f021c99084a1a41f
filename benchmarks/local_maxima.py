"""Is any fit below the maximum that a brute-force search finds?

    python -m benchmarks.local_maxima [PROBLEM_COUNT]

The problems are small and unbalanced, as those with several maxima are. Each reference is a dense grid over a profile
likelihood written here, refined by Nelder-Mead from the grid's best points.
"""

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, special

from benchmarks.fit_study import build_table
from benchmarks.harness import SEED
from marglik.analysis.fit import fit_model
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec

TOLERANCE = 1e-4
SD_RATIOS = np.r_[0, np.geomspace(0.05, 20, 14)]


@dataclass(frozen=True)
class Problem:
    columns: dict[str, np.ndarray]
    model: dict[str, Any]
    maximum: float
    start: dict[str, float] | None = None
    is_identified: bool = True  # False if the maximum lies on a ridge


def maximise_on_grid(function: Callable[..., float], *axes: Sequence[float], start_count: int = 3) -> float:
    points = sorted(itertools.product(*axes), key=lambda point: -function(*point))
    options = {"xatol": 1e-4, "fatol": 1e-7}
    return max(
        -optimize.minimize(lambda x: -function(*x), point, method="Nelder-Mead", options=options).fun
        for point in points[:start_count]
    )


def profile_gaussian(y: np.ndarray, x: np.ndarray, covariance: np.ndarray) -> float:
    """Return the log-likelihood of y ~ N(x beta, s^2 covariance), maximised over beta and s."""
    factor, info = linalg.lapack.dpotrf(covariance, lower=True)
    if info:
        return -1e300
    white = linalg.lapack.dtrtrs(factor, np.column_stack([x, y]), lower=True)[0]
    squared_error = linalg.lapack.dgeqrf(white)[0][x.shape[1], -1] ** 2
    return -len(y) / 2 * (np.log(2 * np.pi * squared_error / len(y)) + 1) - np.log(np.diag(factor)).sum()


def draw_groups(rng: np.random.Generator, sizes: Sequence[int], min_count: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group, and the matrix that marks pairs of rows in one group."""
    counts = np.r_[max(sizes), rng.choice(sizes, rng.integers(min_count, 9) - 1)]
    g = np.arange(len(counts)).repeat(counts)
    return g, g[:, None] == g


def build_intercept_problem(rng: np.random.Generator) -> Problem:
    g, same = draw_groups(rng, [1, 1, 1, 2, 2, 3, 12, 25])
    y = rng.normal(0, rng.choice([0, 0.5, 1]), 9)[g] + rng.normal(size=len(g))
    x, identity = np.ones((len(g), 1)), np.eye(len(g))
    maximum = maximise_on_grid(lambda sd: profile_gaussian(y, x, identity + sd**2 * same), SD_RATIOS, start_count=5)
    return Problem({"g": g, "y": y}, {"formula": "y ~ 1 + (1 | g)", "family": "gaussian"}, maximum)


def build_nested_problem(rng: np.random.Generator) -> Problem:
    g, same = draw_groups(rng, [1, 2, 3, 5, 14], 4)
    visit = rng.choice(3, len(g), p=[0.7, 0.2, 0.1])
    visit[:3] = 0, 0, 1
    y = rng.normal(0, 0.6, 9)[g] + rng.normal(0, 0.6, (9, 3))[g, visit] + rng.normal(size=len(g))
    x, identity, inner = np.ones((len(g), 1)), np.eye(len(g)), same & (visit[:, None] == visit)
    maximum = maximise_on_grid(
        lambda a, b: profile_gaussian(y, x, identity + a**2 * same + b**2 * inner), SD_RATIOS, SD_RATIOS
    )
    return Problem(
        {"g": g, "visit": visit, "y": y}, {"formula": "y ~ 1 + (1 | g/visit)", "family": "gaussian"}, maximum
    )


def build_slope_problem(rng: np.random.Generator) -> Problem:
    g, same = draw_groups(rng, [2, 3, 3, 4, 12], 4)
    t, effects = rng.normal(size=len(g)) + rng.choice([0, 0, 3]), rng.normal(0, rng.choice([0, 0.4, 0.8]), (2, 9))
    y, x = effects[0, g] + effects[1, g] * t + rng.normal(size=len(g)), np.column_stack([np.ones(len(g)), t])
    is_correlated, identity, sds = rng.random() < 0.7, np.eye(len(g)), SD_RATIOS[::2]

    def profile(a: float, b: float, angle: float = np.pi / 2) -> float:
        z = x @ [[a, 0], [b * np.cos(angle), b * np.sin(angle)]]
        return profile_gaussian(y, x, identity + same * (z @ z.T))

    maximum = maximise_on_grid(profile, sds, sds, *[np.linspace(0, np.pi, 5)] * is_correlated, start_count=4)
    model = {"formula": f"y ~ t + (t {'|' if is_correlated else '||'} g)", "family": "gaussian"}
    return Problem({"g": g, "t": t, "y": y}, model, maximum)


def build_serial_problem(rng: np.random.Generator) -> Problem:
    g, same = draw_groups(rng, [4, 5, 7], 5)
    gaps = [[1, 2, 3], [2, 3], [7], [7, 14, 28], list(range(20, 70)), [0.3, 1.1, 2.7]][kind := rng.integers(6)]
    t = np.cumsum(rng.choice(gaps, len(g)))
    lags = np.abs(t[:, None] - t) * same
    magnitude = rng.uniform(0, 0.85) ** (1 / np.median(gaps))
    correlation = same * (magnitude * (1 if kind == 5 else rng.choice([-1, 1]))) ** lags
    y = rng.normal(0, 0.8, 9)[g] + np.linalg.cholesky(correlation) @ rng.normal(size=len(g))

    def profile(sd: float, u: float) -> float:
        cor = abs(np.tanh(u)) ** (1 / np.median(gaps)) * (-1 if u < 0 and kind != 5 else 1)
        return profile_gaussian(y, np.ones((len(g), 1)), same * (cor**lags + sd**2))

    model = {
        "formula": "y ~ 1 + (1 | g)",
        "family": "gaussian",
        "residual_correlation": {"structure": "ar1", "time": "t"},
    }
    return Problem({"g": g, "t": t, "y": y}, model, maximise_on_grid(profile, SD_RATIOS[::2], np.linspace(-2, 2, 21)))


def build_discrete_problem(rng: np.random.Generator) -> Problem:
    """Binomial or Poisson totals on very unequal exposures, integrated by a dense trapezoid rule."""
    is_binomial, count = rng.random() < 0.5, rng.integers(4, 10)
    n = np.r_[200, rng.choice([3, 3, 5, 10, 100, 200], count - 1)]
    eta = rng.normal(-0.5, rng.choice([0, 0.5, 1]), count)
    y = rng.binomial(n, special.expit(eta)) if is_binomial else rng.poisson(n * np.exp(eta))
    u = np.linspace(-8, 8, 1601)
    constant = np.log(special.binom(n, y)) if is_binomial else y * np.log(n) - special.gammaln(y + 1)

    def compute_value(intercept: float, sd: float) -> float:
        linear = intercept + sd * u
        cumulant = np.logaddexp(0, linear) if is_binomial else np.exp(linear)
        terms = y[:, None] * linear - n[:, None] * cumulant - u**2 / 2 + constant[:, None]
        return np.log(np.exp(terms).sum(axis=1) * 0.01 / np.sqrt(2 * np.pi) + 1e-300).sum()

    maximum = maximise_on_grid(compute_value, eta[0] + np.linspace(-1, 1, 9), [0, 0.1, 0.25, 0.5, 1, 2], start_count=4)
    formula = "cbind(y, n - y) ~ 1 + (1 | g)" if is_binomial else "y ~ offset(log(n)) + (1 | g)"
    model = {"formula": formula, "family": "binomial" if is_binomial else "poisson"}
    return Problem({"g": np.arange(count), "n": n, "y": y}, model, maximum)


def build_emax_problem(rng: np.random.Generator) -> Problem:
    g, t = np.arange(6).repeat(6), np.tile([1.0, 3, 8, 20, 50, 120], 6) * 10 ** rng.uniform(-1, 1)
    emax, same, identity = 10 ** rng.uniform(0, 2.5), g[:, None] == g, np.eye(36)
    y = emax * ((1 + 0.2 * rng.normal(size=6))[g] * t / (t[2] * rng.uniform(0.5, 3) + t) + 0.05 * rng.normal(size=36))

    def profile(log_e50: float, sd: float) -> float:
        shape = t / (np.exp(log_e50) + t)
        return profile_gaussian(y, shape[:, None], identity + sd**2 * same * np.outer(shape, shape))

    maximum = maximise_on_grid(profile, np.linspace(-4, 8, 13), SD_RATIOS[::2], start_count=2)
    model = {"formula": "y ~ emax * t / (e50 + t) ~ (emax | g)", "family": "gaussian"}
    start = {"emax": float(rng.choice([1, 10, 100])), "e50": float(rng.choice([0.1, 1, 10, 100]))}
    return Problem({"g": g, "t": t, "y": y}, model, maximum, start)


def build_change_point_problem(rng: np.random.Generator) -> Problem:
    g, t = np.arange(6).repeat(8), np.tile(np.arange(8.0), 6)
    same, identity = g[:, None] == g, np.eye(48)
    y = rng.normal(size=6)[g] + rng.uniform(0.7, 1.5) * (t - rng.uniform(2, 5)).clip(min=0) + rng.normal(size=48)

    def profile(change: float, sd: float) -> float:
        x = np.column_stack([np.ones(48), (t - np.clip(change, 0, 6.5)).clip(min=0)])
        return profile_gaussian(y, x, identity + sd**2 * same)

    maximum = maximise_on_grid(profile, np.arange(0.25, 7, 0.25), SD_RATIOS[::2], start_count=4)
    model = {"formula": "y ~ a + b * pmax(t - change, 0) ~ (a | g)", "family": "gaussian"}
    # Before the first time and after the last but one, the change point trades off exactly against a or b.
    ridge = max(maximise_on_grid(functools.partial(profile, change), SD_RATIOS, start_count=1) for change in (0, 6.5))
    start = {"a": 0, "b": 1, "change": rng.uniform(0.5, 5.9)}
    return Problem({"g": g, "t": t, "y": y}, model, maximum, start, maximum > ridge + 1e-6)


BUILDERS = {
    "unbalanced gaussian groups": build_intercept_problem,
    "unbalanced binomial and Poisson totals": build_discrete_problem,
    "nested groups": build_nested_problem,
    "random slopes": build_slope_problem,
    "ar1 at irregular times": build_serial_problem,
    "Emax from a poor start": build_emax_problem,
    "change point": build_change_point_problem,
}


def check_problem(kind: str, index: int, seed: int = SEED) -> str:
    problem = BUILDERS[kind](np.random.default_rng([seed, index]))
    try:
        result = fit_model(
            build_table(problem.columns), ModelSpec(**problem.model), start=problem.start, intervals="wald"
        )
    except MarglikError as refusal:
        is_right = refusal.code == "not_identified" and not problem.is_identified
        return "refused, and the maximum is a ridge" if is_right else f"REFUSED: {refusal.code.upper()}"
    if result["log_likelihood"] < problem.maximum - TOLERANCE:
        return "BELOW THE MAXIMUM"
    return "at the maximum, with others" if result["other_maxima"] else "at the maximum"


def main(problem_count: int = 1000) -> bool:
    kinds = itertools.islice(itertools.cycle(BUILDERS), problem_count)
    outcomes = Counter((kind, check_problem(kind, index)) for index, kind in enumerate(kinds))
    print("| problem | outcome | count |\n|---|---|--:|")
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"| {kind} | {outcome} | {count} |")
    return any(outcome.isupper() for _, outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
