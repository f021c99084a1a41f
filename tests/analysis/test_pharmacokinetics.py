"""Likelihoods of dosing tables, against dense grids over textbook concentrations."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_ndtr, logsumexp

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.tables.inline import read_csv
from tests.errors import assert_raises_error

EXAMPLE = Path(__file__).parents[2] / "examples" / "oral_doses.csv"
TIMES = (0.25, 0.5, 1, 2, 4, 8)
LAGGED = {"oral": (0.05, -0.04, 1.9, 3.6, 3.1, 1.7), "bolus": (0.05, -0.04, 4.6, 4.3, 3.1, 1.9)}


def normal(x, mean=0, sd=1):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def even(step, reach=7):
    """Standard normal nodes, and the logs of their weights."""
    nodes = np.arange(-reach, reach, step)
    return nodes, normal(nodes) + np.log(step)


def between(cuts):
    """The same, by Gauss-Legendre on panels that end at the cuts."""
    edges = np.unique([*np.arange(-8, 8.1, 0.125), *cuts])
    nodes, weights = np.polynomial.legendre.leggauss(24)
    half = np.diff(edges)[:, None] / 2
    nodes = (edges[:-1, None] + half * (nodes + 1)).ravel()
    return nodes, normal(nodes) + np.log(half * weights).ravel()


def oral(time, ka, cl, v, dose=100):
    time = np.maximum(time, 0)
    return dose * ka / (ka * v - cl) * (np.exp(-cl / v * time) - np.exp(-ka * time))


def single_dose(times, responses, censored=()):
    rows = [f"1,{t},.,{y},{int(t in censored)}" for t, y in zip(times, responses, strict=True)]
    return read_csv("\n".join(["ID,TIME,AMT,DV,CENS", "1,0,100,.,.", *rows]))


def assert_within_tolerance(reply, expected):
    assert reply["log_likelihood"] == pytest.approx(expected, abs=reply["integration"]["tolerance"])


def test_the_example():
    formula = "DV ~ pk1(ka = exp(lka), cl = exp(lcl) * (WT/70)^0.75, v = exp(lv) * WT/70) ~ (lka + lcl + lv || ID)"
    parameters = {"lka": 0.3, "lcl": 1.2, "lv": 3.4, "sd(lka|ID)": 0.5, "sd(lcl|ID)": 0.3, "sd(lv|ID)": 0.2}
    parameters |= {"sd(residual)": 0.05, "cv(residual)": 0.12}
    spec = ModelSpec(formula=formula, family="gaussian", residual_error="combined")
    reply = evaluate_likelihood(read_csv(EXAMPLE.read_text()), spec, parameters)
    rows, (u, weights) = np.genfromtxt(EXAMPLE, delimiter=",", names=True), even(0.1, 5)
    a, b, c = np.ix_(u, u, u)
    for subject in (1, 2):
        total = sum(np.ix_(weights, weights, weights))
        for row in rows[(rows["ID"] == subject) & (rows["EVID"] == 0)]:
            cl, v = np.exp(1.2 + 0.3 * b) * (row["WT"] / 70) ** 0.75, np.exp(3.4 + 0.2 * c) * row["WT"] / 70
            mean = oral(row["TIME"], np.exp(0.3 + 0.5 * a), cl, v, 200)
            total = total + normal(row["DV"], mean, np.hypot(0.05, 0.12 * mean))
        assert reply["subjects"]["log_likelihood"][subject - 1] == pytest.approx(logsumexp(total), abs=1e-5)


def test_both_modes_of_flip_flop_kinetics_are_integrated():
    responses = oral(np.array(TIMES), 0.6, 5, 25) * np.exp([0.03, -0.06, 0.02, 0.05, -0.04, 0.01])
    spec = ModelSpec(formula="DV ~ pk1(ka = exp(lka), cl = 5, v = exp(lv)) ~ (lka + lv || ID)", family="lognormal")
    parameters = {"lka": -0.9, "lv": 2.8, "sd(lka|ID)": 0.7, "sd(lv|ID)": 0.7, "sd(residual)": 0.05}
    reply = evaluate_likelihood(single_dose(TIMES, responses), spec, parameters)
    u, weights = even(0.008, 4)
    ka, v = np.exp(-0.9 + 0.7 * u)[:, None], np.exp(2.8 + 0.7 * u)
    rows = [
        normal(np.log(y), np.log(oral(t, ka, 5, v)), 0.05) - np.log(y) for t, y in zip(TIMES, responses, strict=True)
    ]
    assert_within_tolerance(reply, logsumexp(sum(rows) + weights + weights[:, None]))
    assert [finding.code for finding in reply["findings"]] == ["several_modes"]


def lagged(route, effects):
    call = f"pk1({'ka = 1.5, ' * (route == 'oral')}cl = exp(lcl), v = 20, lag = exp(llag))"
    spec = ModelSpec(formula=f"DV ~ {call} ~ ({' + '.join(effects)} || ID)", family="gaussian")
    sds = {f"sd({name}|ID)": {"llag": 0.5, "lcl": 0.3}[name] for name in effects}
    return single_dose(TIMES, LAGGED[route]), spec, {"lcl": 1, "llag": -0.4, "sd(residual)": 0.5} | sds


@pytest.mark.parametrize("effects", [["llag"], ["lcl", "llag"]], ids=" ".join)
@pytest.mark.parametrize("route", LAGGED)
def test_a_random_lag(route, effects):
    u, lag_weights = between((np.log(TIMES) + 0.4) / 0.5)
    w, cl_weights = even(0.1) if "lcl" in effects else (np.zeros(1), np.zeros(1))
    lag, cl, total = np.exp(-0.4 + 0.5 * u), np.exp(1 + 0.3 * w)[:, None], lag_weights + cl_weights[:, None]
    for time, y in zip(TIMES, LAGGED[route], strict=True):
        age = time - lag
        mean = oral(age, 1.5, cl, 20) if route == "oral" else (age > 0) * 5 * np.exp(-cl / 20 * age)
        total = total + normal(y, mean, 0.5)
    assert_within_tolerance(evaluate_likelihood(*lagged(route, effects)), logsumexp(total))


@pytest.mark.parametrize("route", LAGGED)
def test_derivatives_under_a_random_lag(route):
    table, spec, parameters = lagged(route, ["llag"])

    def at(**moved):
        output = Output(gradient=True, hessian=True)
        return evaluate_likelihood(
            table, spec, parameters | moved, integration=Integration(tolerance=1e-11), output=output
        )

    reply = at()
    for name, row in zip(reply["hessian"]["names"], reply["hessian"]["values"], strict=True):
        above, below = (at(**{name: parameters[name] + shift}) for shift in (1e-4, -1e-4))
        slope = (above["log_likelihood"] - below["log_likelihood"]) / 2e-4
        assert reply["gradient"][name] == pytest.approx(slope, rel=1e-5, abs=1e-6)
        second_derivatives = [
            (above["gradient"][other] - below["gradient"][other]) / 2e-4 for other in reply["hessian"]["names"]
        ]
        np.testing.assert_allclose(row, second_derivatives, rtol=1e-5, atol=1e-5)


def test_a_censored_row_may_have_a_mean_of_zero():
    responses, formula = (
        (0.1, 0.1, 1.9, 3.6, 3.1, 1.7),
        "DV ~ pk1(ka = 1.5, cl = exp(l), v = 20, lag = 0.49) ~ (l | ID)",
    )
    spec = ModelSpec(formula=formula, family="lognormal", censoring="CENS")
    reply = evaluate_likelihood(
        single_dose(TIMES, responses, TIMES[:2]), spec, {"l": 1, "sd(l|ID)": 0.3, "sd(residual)": 0.2}
    )
    u, total = even(0.05)
    for time, y in zip(TIMES[1:], responses[1:], strict=True):
        log_mean = np.log(oral(time - 0.49, 1.5, np.exp(1 + 0.3 * u), 20))
        total += log_ndtr((np.log(y) - log_mean) / 0.2) if time == 0.5 else normal(np.log(y), log_mean, 0.2) - np.log(y)
    assert_within_tolerance(reply, logsumexp(total))


@pytest.mark.parametrize(
    ("model", "residual"),
    [({"family": "lognormal"}, "sd"), ({"family": "gaussian", "residual_error": "proportional"}, "cv")],
)
def test_a_sample_before_the_dose_is_refused_by_row(model, residual):
    table = read_csv("ID,TIME,AMT,DV\n1,0,100,.\n1,2,.,3\n2,0,.,0.1\n2,0,100,.\n2,2,.,3")
    spec = ModelSpec(formula="DV ~ pk1(cl = exp(l), v = 20) ~ (l | ID)", **model)
    with assert_raises_error("zero_likelihood", "row 3", "MDV"):
        evaluate_likelihood(table, spec, {"l": 1, "sd(l|ID)": 0.3, f"{residual}(residual)": 0.2})


def test_drug_carries_over_between_occasions():
    table = read_csv("ID,OCC,TIME,AMT,DV\n1,1,0,100,.\n1,1,3,.,3.5\n1,2,5,80,.\n1,2,9,.,3.9")
    spec = ModelSpec(formula="DV ~ pk1(cl = exp(l), v = 20) ~ (l | ID) + (l | ID:OCC)", family="gaussian")
    reply = evaluate_likelihood(table, spec, {"l": 1, "sd(l|ID)": 0.3, "sd(l|ID:OCC)": 0.2, "sd(residual)": 0.4})
    u, weights = even(0.2)
    subject, first, second = np.ix_(u, u, u)
    early, late = (np.exp(1 + 0.3 * subject + 0.2 * own) / 20 for own in (first, second))
    sample = 5 * np.exp(-3 * early)
    # The hours from 3 to 5 belong to the second occasion, whose row ends them.
    rows = normal(3.5, sample, 0.4) + normal(3.9, (sample * np.exp(-2 * late) + 4) * np.exp(-4 * late), 0.4)
    assert_within_tolerance(reply, logsumexp(rows + sum(np.ix_(weights, weights, weights))))


def test_many_occasions_at_steady_state():
    troughs = np.random.default_rng(1).lognormal(0.2, 0.4, 8)
    rows = "".join(f"\n1,{k},{50 * k},100,1,12,.\n1,{k},{50 * k + 11},.,.,.,{y}" for k, y in enumerate(troughs))
    spec = ModelSpec(formula="DV ~ pk1(cl = exp(l), v = 20) ~ (l | ID) + (l | ID:OCC)", family="lognormal")
    parameters = {"l": 1, "sd(l|ID)": 0.3, "sd(l|ID:OCC)": 0.2, "sd(residual)": 0.2}
    reply = evaluate_likelihood(read_csv("ID,OCC,TIME,AMT,SS,II,DV" + rows), spec, parameters)
    u, weights = even(0.05)
    k = np.exp(1 + 0.3 * u[:, None] + 0.2 * u) / 20
    log_mean = np.log(5 / -np.expm1(-12 * k)) - 11 * k
    occasions = [logsumexp(weights + normal(np.log(y), log_mean, 0.2), axis=1) - np.log(y) for y in troughs]
    assert_within_tolerance(reply, logsumexp(weights + sum(occasions)))
