"""Each kind of model reaches a maximum, with the covariance that differences of the likelihood give."""

import numpy as np
import pytest
from scipy.special import expit

from marglik.likelihood.options import Integration
from marglik.model.families import FAMILIES
from tests.analysis.fit.simulated_fits import fit_and_verify, simulate_problem

SLOPE, THREE, NESTED = "y ~ x + (1 + x | id)", "y ~ x + (1 + x + w | id)", "y ~ x + (1 | id/visit)"
AR1 = {"structure": "ar1", "time": "time"}
DISTRIBUTIONS = {
    "gamma": {"distribution": "gamma"},
    "student_t": {"distribution": "student_t"},
    "discrete": {"distribution": "discrete", "points": [[4], [5], [6.5]], "probabilities": [0.3, 0.5, 0.2]},
    "mixture": {"distribution": "mixture", "points": [[-0.5], [0.5]], "probabilities": [0.6, 0.4]},
}


def add_heavy_tails(c, rng):
    return {"y": rng.normal(0.5 * c["x"] + rng.standard_t(2, c["id"].max() + 1)[c["id"]], 0.7)}


def add_serial_correlation(cor, unit=1):
    def edit(c, rng):
        noise = rng.standard_normal(len(c["y"]))
        for i in np.flatnonzero(c["time"]):
            noise[i] += cor * noise[i - 1]
        return {"y": c["eta"] + noise, "time": c["time"] * unit}

    return edit


def add_residual_errors(sd, cv):
    return lambda c, rng: {"y": rng.normal(5 + c["eta"], np.hypot(sd, cv * (5 + c["eta"])))}


def add_censoring(c, rng):
    low, high = np.quantile(c["y"], [0.3, 0.9])
    return {"y": c["y"].clip(low, high), "cens": (c["y"] < low) * 1 - (c["y"] > high)}


def add_trials(c, rng):
    n = rng.integers(0, 30, len(c["y"]))
    return {"y": rng.binomial(n, expit(c["eta"])), "n": n}


def add_weights(c, rng):
    return {"count": rng.choice([0, 0.25, 1, 3.5], c["id"].max() + 1)[c["id"]]}


def convert_to_years(c, rng):
    return {"x": 2010 + 2 * c["x"]}


MODELS = {
    "slope": dict(family="poisson", formula=SLOPE, sds=(0.8, 0.5)),
    "independent": dict(family="gamma", formula="y ~ x + (1 + x || id)", sds=(0.8, 0.5)),
    "three": dict(family="gaussian", formula=THREE, sds=(1, 0.6, 0.5)),
    "nested": dict(family="poisson", formula=NESTED, sds=(0.8, 0, 0, 0.6), subjects=25),
    "no_fixed_effects": dict(family="binomial", formula="y ~ 0 + (1 | id)", sds=(1.5,)),
    "thresholds_alone": dict(family="ordinal", formula="y ~ (1 | id)"),
    "slope_alone": dict(family="poisson", formula="y ~ x + (0 + x | id)", sds=(0, 0.6)),
    "offset": dict(family="poisson", formula="y ~ x + offset(w / 4 - 20) + (1 | id)"),
    "ordinal_offset": dict(family="ordinal", formula="y ~ x + offset(w / 4 - 50) + (1 | id)"),
    "cbind": dict(family="binomial", formula="cbind(y, n - y) ~ x + (1 | id)", edit=add_trials),
    "weights": dict(family="binomial", subject_weights="count", edit=add_weights, subjects=80),
    "censored": dict(family="gaussian", censoring="cens", edit=add_censoring),
    "censored_lognormal": dict(family="lognormal", censoring="cens", edit=add_censoring),
    "proportional": dict(family="gaussian", residual_error="proportional", edit=add_residual_errors(0, 0.1)),
    "combined": dict(family="gaussian", residual_error="combined", edit=add_residual_errors(0.4, 0.1), subjects=80),
    "ar1": dict(family="gaussian", residual_correlation=AR1, edit=add_serial_correlation(0.5)),
    "ar1_negative": dict(family="gaussian", residual_correlation=AR1, edit=add_serial_correlation(-0.5)),
    "ar1_fractional": dict(family="gaussian", residual_correlation=AR1, edit=add_serial_correlation(0.5, 0.7)),
    "ar1_days": dict(family="gaussian", residual_correlation=AR1, edit=add_serial_correlation(0.5, 365)),
    "exchangeable": dict(
        family="lognormal",
        formula="y ~ x + (0 + x | id)",
        sds=(0.5, 0.5),
        residual_correlation={"structure": "exchangeable"},
    ),
    "marginalized": dict(family="binomial", marginalized=True, sds=(1.5,)),
    "marginalized_slope": dict(family="poisson", formula=SLOPE, sds=(0.8, 0.5), marginalized=True),
    "marginalized_gamma": dict(family="poisson", marginalized=True, random_effects={"id": DISTRIBUTIONS["gamma"]}),
    "student_t": dict(family="gaussian", random_effects={"id": DISTRIBUTIONS["student_t"]}, edit=add_heavy_tails),
    "years": dict(family="binomial", edit=convert_to_years),
    "years_ordinal": dict(family="ordinal", edit=convert_to_years),
    "huge_counts": dict(family="poisson", edit=lambda c, rng: {"y": rng.poisson(1e9 * np.exp(c["eta"]))}),
    "many_subjects": dict(family="gaussian", formula=SLOPE, sds=(3, 0.3), subjects=4000),
    "nonlinear": dict(family="poisson", formula="y ~ exp(a + b * x) ~ (a | id)"),
}


@pytest.mark.parametrize(
    ("family", "link"), [(name, link) for name, family in FAMILIES.items() for link in family.links]
)
def test_families_and_links(family, link):
    edit = (lambda c, rng: {"y": rng.normal(np.exp(c["eta"]), 0.7)}) if (family, link) == ("gaussian", "log") else None
    assert not fit_and_verify(*simulate_problem(family, link=link, edit=edit))["on_boundary"]


@pytest.mark.parametrize("family", ["poisson", "ordinal", "gaussian"])
@pytest.mark.parametrize("distribution", ["gamma", "discrete", "mixture"])
def test_effect_distributions(family, distribution):
    fit_and_verify(*simulate_problem(family, random_effects={"id": DISTRIBUTIONS[distribution]}))


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    fit_and_verify(*simulate_problem(**MODELS[name]), start={"a": 1, "b": 0} if name == "nonlinear" else None)


@pytest.mark.parametrize(
    "rule",
    [Integration(method="laplace"), Integration(method="gauss_hermite", nodes=3), Integration(total_tolerance=1e-3)],
)
def test_a_fit_maximises_the_requested_rule(rule):
    fit_and_verify(*simulate_problem("binomial", sds=(2,)), integration=rule)


@pytest.mark.parametrize(("sd", "cv", "vanishes"), [(0, 0.1, "sd(residual)"), (0.5, 0, "cv(residual)")])
def test_one_part_of_a_combined_error_may_vanish(sd, cv, vanishes):
    fits = [
        fit_and_verify(
            *simulate_problem("gaussian", residual_error="combined", edit=add_residual_errors(sd, cv), seed=seed),
            rel=0.03,
        )
        for seed in (1, 2, 3)
    ]
    assert any(result["on_boundary"] == [vanishes] and result["parameters"][vanishes] == 0 for result in fits)
