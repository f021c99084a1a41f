"""The ECG crossover trial, from the raw table to a report. Each of 67 patients had a drug and a placebo.

python examples/ecg_study.py [the service's address]
"""

import math
import sys
from pathlib import Path

from marglik import Client

HERE = Path(__file__).parent
MODEL = {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"}

with Client(*sys.argv[1:]) as client:
    trial = {"csv": (HERE / "ecg.csv").read_text()}

    fit = client.fit(trial, MODEL)
    estimates = fit["parameters"]
    print(f"Maximum log-likelihood: {fit['log_likelihood']:.4f}")
    for name, error in fit["standard_errors"].items():
        print(f"  {name:12} {estimates[name]:7.3f}  (SE {error:.3f})")

    print("\nThe effect of treatment")
    for estimate in client.compare(trial, MODEL, "treatment")["estimates"]:
        print(f"  {estimate['sentence']}")

    treated = {"variable": "treatment", "reference": "0", "comparison": "1"}
    risks = client.predict(trial, MODEL, estimates, parameter_covariance=fit["parameter_covariance"], contrast=treated)
    print("\nThe share of patients who respond")
    for name, key in [("placebo", "reference"), ("drug", "comparison"), ("difference", "difference")]:
        print("  {:12} {estimate:.3f}  ({lower:.3f} to {upper:.3f})".format(name, **risks["contrast"][key]))

    checks = client.diagnose(trial, MODEL, estimates)
    print("\nOther rules, less the answer")
    for rule in checks["methods"]:
        print(f"  {rule['method']:18} {rule.get('nodes') or rule['tolerance']:<6g} {rule['difference']:+.1e}")
    print("\nLog-likelihood by construction")
    for name, total in checks["constructions"].items():
        print(f"  {name:12} {total:.4f}")
    print("\nFindings")
    for finding in checks["findings"]:
        print(f"  {finding['detail']}")
    laplace = client.fit(trial, MODEL, integration={"method": "laplace"})["parameters"]
    print(f"  Fitted with Laplace's approximation, the odds ratio is {math.exp(laplace['treatment']):.0f}.")

    # The same trial as eight patterns with their counts, where `count_probe` puts 0.25 in the empty one.
    print("\nOdds ratios: as observed, and with a quarter of a patient in the empty cell")
    patterns = {"csv": (HERE / "ecg_counts.csv").read_text()}
    by_pattern = MODEL | {"formula": "response ~ treatment + period + (1 | pattern)"}
    refits = [
        client.compare(patterns, by_pattern | {"subject_weights": weights}, "treatment")["estimates"]
        for weights in ("count", "count_probe")
    ]
    for pair in zip(*refits, strict=True):
        ratios = (f"{each['ratio']:.2f}" if "ratio" in each else each["problem"]["code"] for each in pair)
        print(f"  {pair[0]['method']:24}", *(f"{ratio:>18}" for ratio in ratios))
