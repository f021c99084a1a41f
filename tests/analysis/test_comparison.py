"""One coefficient by every estimator, through HTTP."""

import math
from pathlib import Path

import numpy as np
import pytest

from marglik.api.schemas.estimation import ComparisonReply

ECG = {"csv": (Path(__file__).parents[2] / "examples" / "ecg.csv").read_text()}


def post_comparison(client, data, formula, term, family="binomial", confidence=0.95, **model):
    model = {"formula": formula, "family": family, **model}
    return client.post("/v1/comparison", json={"data": data, "model": model, "term": term, "confidence": confidence})


def get_estimates(*args, **options):
    reply = post_comparison(*args, **options).json()
    ComparisonReply.model_validate(reply)
    return reply, {entry["method"]: entry for entry in reply["estimates"]}


def get_problem_codes(by_method):
    return {method: entry["problem"]["code"] for method, entry in by_method.items() if "problem" in entry}


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(1)
    subject, t = np.repeat(np.arange(60), 5), np.tile(np.linspace(-1, 1, 5), 60)
    eta = 0.3 + 0.5 * t + rng.normal(0, 0.7, 60)[subject] + rng.normal(0, 0.5, 60)[subject] * t
    responses = {"count": rng.poisson(np.exp(eta)), "level": rng.normal(eta), "event": rng.normal(eta) > 0}
    columns = {"patient id": subject, "t": t, "grade": np.digitize(rng.logistic(eta), [-0.5, 1]), **responses}
    return {"columns": {name: column.tolist() for name, column in columns.items()}}


def test_the_ecg_trial(client):
    reply, by = get_estimates(client, ECG, "response ~ treatment + period + (1 | id)", "treatment")
    assert reply["measure"] == "odds_ratio"
    assert by["mixed_model"]["ratio"] == pytest.approx(6.44, abs=0.005)
    assert by["gee"]["ratio"] == pytest.approx(1.77, abs=0.005)
    for method in ("attenuated_closed_form", "attenuated_integrated", "marginalized"):
        assert by[method]["estimand"] == "population_averaged"
        assert by[method]["ratio"] == pytest.approx(1.77, abs=0.07)
        assert 1 < by[method]["ratio_lower"] < by[method]["ratio"] < by[method]["ratio_upper"] < 3.2
    assert get_problem_codes(by) == {"conditional_logistic": "no_finite_estimate"}
    assert "infinite" in by["conditional_logistic"]["sentence"]
    assert by["mixed_model"]["interval_method"] == by["attenuated_integrated"]["interval_method"] == "satterthwaite"
    model = {"formula": "response ~ treatment + period + (1 | id)", "family": "binomial"}
    wald = client.post("/v1/comparison", json={"data": ECG, "model": model, "term": "treatment", "intervals": "wald"})
    expected = "the odds ratio for treatment (event: response = 1) is 6.44 (95% confidence interval 1.05 to 39.6)"
    assert expected in wald.json()["estimates"][0]["sentence"]


def test_without_period_conditioning_gives_the_ratio_of_discordant_pairs(client):
    _, by = get_estimates(client, ECG, "response ~ treatment + (1 | id)", "treatment", confidence=0.9)
    entry = by["conditional_logistic"]
    assert entry["ratio"] == pytest.approx(10 / 2)
    assert entry["ratio_upper"] == pytest.approx(5 * math.exp(1.644853627 * math.sqrt(1 / 10 + 1 / 2)))
    assert "90% confidence" in entry["sentence"]


def test_a_marginalized_request_compares_the_same_estimators(client):
    arguments = client, ECG, "response ~ treatment + (1 | id)", "treatment"
    assert get_estimates(*arguments, marginalized=True) == get_estimates(*arguments)


def test_a_random_intercept_leaves_a_rate_ratio_unattenuated(client, trial):
    reply, by = get_estimates(client, trial, "count ~ t + (1 | `patient id`)", "t", "poisson")
    assert reply["measure"] == "rate_ratio"
    assert get_problem_codes(by) == {"conditional_logistic": "unsupported_model"}
    for method in ("attenuated_closed_form", "attenuated_integrated", "marginalized"):
        assert by[method]["ratio"] == pytest.approx(by["mixed_model"]["ratio"], rel=1e-4)


def test_a_balanced_linear_model_gives_the_least_squares_slope_by_every_method(client, trial):
    reply, by = get_estimates(client, trial, "level ~ t + (1 + t | `patient id`)", "t", "gaussian")
    slope = np.polyfit(trial["columns"]["t"], trial["columns"]["level"], 1)[0]
    assert reply["measure"] == "difference"
    assert by.pop("conditional_logistic")["problem"]["code"] == "unsupported_model"
    assert [entry["coefficient"] for entry in by.values()] == pytest.approx([slope] * 5, rel=1e-5)
    assert not any("ratio" in entry for entry in by.values())


def test_a_random_slope_excludes_conditioning_and_the_closed_form_but_not_gee(client, trial):
    _, by = get_estimates(client, trial, "event ~ t + (1 + t || `patient id`)", "t")
    assert get_problem_codes(by) == dict.fromkeys(
        ("conditional_logistic", "attenuated_closed_form"), "unsupported_model"
    )
    assert by["gee"] == get_estimates(client, trial, "event ~ t + (1 | `patient id`)", "t")[1]["gee"]


def test_an_ordinal_model_is_attenuated_only(client, trial):
    _, by = get_estimates(client, trial, "grade ~ t + (1 | `patient id`)", "t", "ordinal")
    assert set(get_problem_codes(by)) == {"conditional_logistic", "gee", "marginalized"}
    assert 0 < by["attenuated_integrated"]["coefficient"] < by["mixed_model"]["coefficient"]


def test_an_intercept_is_not_called_a_ratio(client):
    _, by = get_estimates(client, ECG, "response ~ treatment + (1 | id)", "( Intercept )")
    assert get_problem_codes(by) == {"conditional_logistic": "not_identified"}
    assert "the coefficient of (Intercept) (event: response = 1) is" in by["gee"]["sentence"]


@pytest.mark.parametrize("term", ["dose", "sd(1|id)"])
def test_an_unknown_term_is_refused_with_the_list(client, term):
    problem = post_comparison(client, ECG, "response ~ treatment + period + (1 | id)", term).json()
    assert (problem["code"], problem["errors"][0]["pointer"]) == ("invalid_parameters", "/term")
    assert "'(Intercept)', 'treatment', 'period'" in problem["detail"]


def test_a_nonlinear_mean_is_refused(client, trial):
    problem = post_comparison(client, trial, "level ~ a * exp(t) ~ (a | `patient id`)", "a", "gaussian").json()
    assert problem["code"] == "unsupported_model"
