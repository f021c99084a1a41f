"""Coverage of a fit's default 95% intervals in trials of few clusters.

    python -m benchmarks.interval_coverage SEED REPLICATES [--designs balanced ...] [--clusters 6 10 30]

Half the clusters are in each arm (`arm`, a between-cluster coefficient), and `x` varies within clusters. `mean` is the
population mean at arm = 1 and x = 0, from /v1/predictions. `sd` counts only the fits that give it an interval.
"""

import argparse
import itertools
from collections import Counter, defaultdict

import numpy as np
from scipy.special import ndtri

from marglik.analysis.fit import fit_model
from marglik.analysis.options import ParameterCovariance
from marglik.analysis.predictions import compute_predictions
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec
from marglik.tables.inline import read_columns
from marglik.tables.table import Table

FORMULAS = {
    "balanced": "y ~ arm + x + (1 | id)",
    "unbalanced": "y ~ arm + x + (1 | id)",
    "slope": "y ~ arm + x + (1 + x | id)",
    "nested": "y ~ arm + x + (1 | id/visit)",
    "nonlinear": "y ~ exp(a + arm_effect * arm + x_effect * x) ~ (a | id)",
}
# Rows in a cluster, the intercept, and the clusters' sd.
FAMILIES = {"gaussian": (10, 0.3, 0.5), "binomial": (30, -0.3, 0.6), "poisson": (10, 0.7, 0.4)}
ARM_EFFECT, X_EFFECT = -0.4, 0.3
COLUMNS = ("arm", "x", "mean", "sd", "wald arm", "arm at sd 0")


def simulate_trial(
    rng: np.random.Generator, design: str, family: str, cluster_count: int, sd_scale: float = 1.0, rows: int = 0
) -> tuple[Table, ModelSpec, dict[str, float]]:
    row_count, intercept, sd = FAMILIES[family]
    row_count = rows or row_count
    sd, sizes = sd * sd_scale, np.full(cluster_count, row_count)
    if design == "unbalanced":
        sizes = np.ceil(row_count * rng.gamma(2, 0.5, cluster_count)).astype(int) + 1
    ids = np.arange(cluster_count).repeat(sizes)
    arm, x, visit = ids % 2, rng.standard_normal(len(ids)), np.arange(len(ids)) % 2
    effects = sd * rng.standard_normal((3, cluster_count))
    eta = intercept + ARM_EFFECT * arm + X_EFFECT * x + effects[0, ids]
    truth = {"(Intercept)": intercept, "arm": ARM_EFFECT, "x": X_EFFECT, "sd(1|id)": sd}
    if design == "slope":
        eta += 0.6 * effects[1, ids] * x
        truth |= {"sd(x|id)": 0.6 * sd, "cor(1,x|id)": 0.0}
    elif design == "nested":
        eta += 0.7 * effects[1 + visit, ids]
        truth["sd(1|id:visit)"] = 0.7 * sd
    elif design == "nonlinear":
        truth = {"a": intercept, "arm_effect": ARM_EFFECT, "x_effect": X_EFFECT, "sd(a|id)": sd}
    if family == "gaussian":
        truth["sd(residual)"] = 0.5 if design == "nonlinear" else 1.0
        y = rng.normal(np.exp(eta) if design == "nonlinear" else eta, truth["sd(residual)"])
    else:
        y = (rng.logistic(eta) > 0) * 1 if family == "binomial" else rng.poisson(np.exp(eta))
    columns = {"id": ids, "arm": arm, "x": x, "visit": visit, "y": y}
    table = read_columns({name: column.tolist() for name, column in columns.items()})
    return table, ModelSpec(formula=FORMULAS[design], family=family), truth


def measure_coverage(
    rng: np.random.Generator, design: str, family: str, cluster_count: int, arguments: argparse.Namespace
) -> str:
    covered: dict[str, list[bool]] = defaultdict(list)
    outcomes: Counter[str] = Counter()
    new_row, true_mean = read_columns({"id": [0], "visit": [0], "arm": [1], "x": [0]}), None
    for _ in range(arguments.replicates):
        table, spec, truth = simulate_trial(rng, design, family, cluster_count, arguments.sd_scale, arguments.rows)
        names = dict(zip(("arm", "x", "sd"), list(truth)[1:4], strict=True))
        try:
            reply = fit_model(table, spec, start=dict(list(truth.items())[:3]) if design == "nonlinear" else None)
            fields = {key: np.asarray(value).tolist() for key, value in reply["parameter_covariance"].items()}
            rows = compute_predictions(
                new_row, spec, reply["parameters"], parameter_covariance=ParameterCovariance(**fields)
            )
        except MarglikError as refusal:
            outcomes[refusal.code] += 1
            continue
        outcomes[reply["interval_method"]] += 1
        true_mean = true_mean or compute_predictions(new_row, spec, truth)["rows"]["marginal"][0]
        covered["mean"].append(rows["rows"]["lower"][0] <= true_mean <= rows["rows"]["upper"][0])
        for column, name in names.items():
            if name in reply["lower"]:
                covered[column].append(reply["lower"][name] <= truth[name] <= reply["upper"].get(name, np.inf))
        error = abs(reply["parameters"][names["arm"]] - ARM_EFFECT)
        covered["wald arm"].append(error <= ndtri(0.975) * reply["standard_errors"][names["arm"]])
        if names["sd"] in reply["on_boundary"]:
            covered["arm at sd 0"].append(covered["arm"][-1])
    cells = [f"{100 * np.mean(covered[column]):.1f}" if covered[column] else "-" for column in COLUMNS]
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    return " | ".join([design, family, str(cluster_count), *cells, str(len(covered["arm at sd 0"])), counts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seed", type=int)
    parser.add_argument("replicates", type=int)
    parser.add_argument("--designs", nargs="+", choices=FORMULAS, default=["balanced"])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--clusters", nargs="+", type=int, default=[6, 10, 30])
    parser.add_argument("--sd-scale", type=float, default=1.0, help="multiplies the sds of the random effects")
    parser.add_argument("--rows", type=int, default=0, help="in a cluster; by default 10, or 30 if binomial")
    arguments = parser.parse_args()
    print(f"A coverage of 95% has a standard error of {100 * (0.95 * 0.05 / arguments.replicates) ** 0.5:.2f} points.")
    print(" | ".join(["design", "family", "clusters", *COLUMNS, "fits at sd 0", "outcomes"]))
    rng = np.random.default_rng(arguments.seed)
    for cell in itertools.product(arguments.designs, arguments.families, arguments.clusters):
        if cell[0] != "nonlinear" or cell[1] == "gaussian":
            print(measure_coverage(rng, *cell, arguments), flush=True)


if __name__ == "__main__":
    main()
