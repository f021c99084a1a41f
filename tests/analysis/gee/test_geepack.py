"""Against geepack 1.3.13's geeglm with epsilon = 1e-12, on the same rows sorted by subject and time."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.analysis.gee.reference import fit_model, simulate_data

# Coefficients, their sandwich standard errors, the correlation and the scale.
GEEPACK = {
    "poisson log exchangeable": "0.0344518128 0.447076861 0.179175695 0.108387187 0.0650478588 0.153846711 "
    "0.140073134 1.2032313",
    "poisson log ar1": "0.0434746108 0.437938414 0.198961391 0.106563043 0.0637688571 0.151348096 "
    "0.140676596 1.18096585",
    "gamma log ar1": "-0.0366456151 0.391983196 0.49670316 0.116541039 0.040714751 0.154145756 0.499732804 0.645565799",
    "binomial probit exchangeable": "-0.15321946 0.377528563 0.504044926 0.149395367 0.0738479351 "
    "0.219873944 0.189839284 0.978572693",
}


def assert_matches_geepack(result, expected):
    errors = result["standard_errors"]
    correlations = np.atleast_1d(result.get("pairwise_correlations", result)["correlation"])
    actual = [*map(result["parameters"].get, errors), *errors.values(), *correlations, result["scale"]]
    assert_allclose(actual, np.array(expected.split(), float), rtol=0, atol=2e-8)


@pytest.mark.parametrize("case", GEEPACK)
def test_unbalanced_clusters(case):
    family, link, correlation = case.split()
    assert_matches_geepack(
        fit_model(simulate_data(family, link, 60), family, correlation, "sandwich", link=link), GEEPACK[case]
    )


def test_unstructured():
    data = pd.DataFrame(simulate_data("poisson", "log", 60))
    complete = data[(data.groupby("id").t.transform("size") == 5) & (data.t < 3)]
    assert_matches_geepack(
        fit_model(complete, "poisson", "unstructured", "sandwich"),
        "0.245800147 0.363021748 0.0933571102 0.164521304 0.135024133 0.307825255 "
        "-0.0587974558 0.146059731 0.207578204 1.28263593",
    )


def test_the_ecg_trial():
    data = pd.read_csv(Path(__file__).parents[3] / "examples/ecg.csv")
    assert_matches_geepack(
        fit_model(data, "binomial", estimator="sandwich", formula="response ~ treatment + period + (1 | id)"),
        "-1.52981514 0.56886659 0.295014844 0.439506658 0.232724953 0.231125369 0.624278001 0.997532901",
    )
