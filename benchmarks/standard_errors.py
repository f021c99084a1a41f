"""Do the standard errors of random-slope fits agree with the Hessian at the estimates?

    python -m benchmarks.standard_errors [FIT_COUNT [FAMILY...]]

The reference inverts the Hessian that `/v1/likelihood` returns at a tighter tolerance. The tables range from 30
subjects, where every step uses the Hessian, to 900, where secant updates replace it.
"""

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.fit_study import FAMILIES, build_table, simulate_study
from benchmarks.harness import SEED
from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.errors import MarglikError
from marglik.likelihood.options import Integration

TOLERANCE = 0.005


def compute_worst_error(family: str, subject_count: int, rng: np.random.Generator) -> float | None:
    """Return the largest relative error of a standard error, or None if the fit has no interior maximum."""
    columns, spec, _ = simulate_study(rng, family, subject_count, int(rng.integers(4, 9)), rng.uniform(0.8, 2), "slope")
    table = build_table(columns)
    try:
        result = fit_model(table, spec, intervals="wald")
    except MarglikError:
        return None
    if result["on_boundary"]:
        return None
    options = {"integration": Integration(tolerance=1e-8), "output": Output(hessian=True, subjects=False)}
    hessian = evaluate_likelihood(table, spec, result["parameters"], **options)["hessian"]
    expected = np.sqrt(np.diag(np.linalg.inv(-hessian["values"])))
    return float(np.abs(np.array([result["standard_errors"][name] for name in hessian["names"]]) / expected - 1).max())


def main(fit_count: int, families: Sequence[str]) -> bool:
    rng, worst = np.random.default_rng(SEED), 0.0
    print("| family | fits | on a boundary or refused | largest error |\n|---|--:|--:|--:|")
    for family in families:
        errors, skipped_count = list[float](), 0
        while len(errors) < fit_count / len(families):
            error = compute_worst_error(family, int(rng.choice([30, 100, 400, 500, 900])), rng)
            errors += [] if error is None else [error]
            skipped_count += error is None
        worst = max(worst, *errors)
        print(f"| {family} | {len(errors)} | {skipped_count} | {max(errors):.3%} |", flush=True)
    return worst > TOLERANCE


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 500, sys.argv[2:] or list(FAMILIES)))
