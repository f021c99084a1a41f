import numpy as np
import pytest
from pytest import approx

from benchmarks.fit_study import build_table
from benchmarks.nlmixr2.studies import simulate_oral_study
from marglik.analysis.fit import fit_model
from marglik.language.spec import ModelSpec
from tests.analysis.fit.simulated_fits import fit_and_verify, simulate_problem
from tests.errors import assert_raises_error

ORAL = simulate_oral_study(12, 1)
TABLE = build_table(ORAL)


def build_oral_spec(arguments, effects):
    return ModelSpec(formula=f"DV ~ pk1({arguments}) ~ ({effects} || ID)", family="gaussian")


LOGS = build_oral_spec("ka = exp(lka), cl = exp(lcl), v = exp(lv)", "lka + lcl")


@pytest.mark.parametrize("start", [{"lka": 1.5, "lcl": 0, "lv": 4}, {"lka": -0.5, "lcl": 2, "lv": 3}])
def test_oral_doses_from_an_approximate_start(start):
    result = fit_and_verify(TABLE, LOGS, ORAL, start=start, tolerance=1e-8)
    assert result["parameters"]["lv"] == approx(3.4, abs=0.2)


def test_the_parameters_units_change_nothing():
    usual = fit_model(TABLE, build_oral_spec("ka = ka, cl = cl, v = v", "v"), start={"ka": 1, "cl": 2, "v": 20})
    result = fit_model(
        TABLE, build_oral_spec("ka = ka, cl = cl * 1e6, v = v / 1e6", "v"), start={"ka": 1, "cl": 2e-6, "v": 2e7}
    )
    assert result["log_likelihood"] == approx(usual["log_likelihood"], abs=1e-6)
    assert result["standard_errors"]["cl"] * 1e6 == approx(usual["standard_errors"]["cl"], rel=1e-3)


def test_a_mean_written_out_is_the_linear_model():
    table, linear, _ = simulate_problem("poisson", "y ~ x + (1 | id)")
    result = fit_model(
        table, ModelSpec(formula="y ~ exp(a + b * x) ~ (a | id)", family="poisson"), start={"a": 0, "b": 0}
    )
    usual = fit_model(table, linear)
    for field in ("parameters", "standard_errors", "robust_standard_errors"):
        assert np.array([*result[field].values()]) == approx([*usual[field].values()], rel=1e-3)


def test_a_start_is_needed():
    with assert_raises_error("invalid_parameters", "'lcl' and 'lv'"):
        fit_model(TABLE, LOGS, start={"lka": 0})


def test_bioavailability_is_confounded_with_volume():
    spec = build_oral_spec("ka = exp(lka), cl = exp(lcl), v = exp(lv), f = exp(lf)", "lcl")
    with assert_raises_error("not_identified", "'lf'", "'lv'"):
        fit_model(TABLE, spec, start={"lka": 0, "lcl": 1, "lv": 3, "lf": -0.2})
