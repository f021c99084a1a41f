import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from marglik.analysis.predictions import compute_predictions
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import (
    DISTRIBUTIONS,
    INVERSES,
    build_distribution,
    build_table,
    predict_rows,
    run_analysis,
)
from tests.errors import assert_raises_error

LINE = {"(Intercept)": 0, "t": 1}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_every_distribution_matches_a_grid(family, name):
    spec, effect_parameters, (b, w) = build_distribution(name)
    history, t = build_table(id=["a", "b", "a"], t=[-1, 0, 0.5], y=[1, 0, 1]), np.array([2, -25, 1, 0])
    parameters = LINE | effect_parameters | ({"sd(residual)": 2} if family == "gaussian" else {})
    request = {"id": list("abaz"), "t": t}, "y ~ t + (1 | id)", family, parameters, {"random_effects": {"id": spec}}
    response = run_analysis(compute_predictions, *request, history=history)
    h = special.expit if family == "binomial" else INVERSES["identity"]
    density = stats.bernoulli.pmf if family == "binomial" else lambda y, mean: stats.norm.pdf(y, mean, 2)
    first, second = w * density(1, h(b - 1)) * density(1, h(b + 0.5)), w * density(0, h(b))
    expected = [h(x + b) @ p / p.sum() for x, p in zip(t, [first, second, first, w], strict=True)]
    assert_allclose(
        response["rows"]["given_history"], expected, rtol=1e-8, atol=1e-20 if family == "binomial" else 1e-8
    )
    assert [(f.code, f.subjects) for f in response["findings"] if f.code != "several_modes"] == [("no_history", ("z",))]


def test_a_row_far_from_its_history_is_resolved():
    """At t = 200 the mean is nearly a step function of the slope, which the history's nodes would not resolve."""
    history, parameters = build_table(id=[1, 1], t=[0.5, 1], y=[0, 1]), {"t": 0.1, "sd(t|id)": 1}
    result = predict_rows({"id": [1], "t": [200]}, "y ~ 0 + t + (0 + t | id)", "binomial", parameters, history=history)
    b, w = grids.build_normal_grid(1, 0.001)
    w = w * special.expit(-0.5 * (b + 0.1)) * special.expit(b + 0.1)
    assert_allclose(result["given_history"], special.expit(200 * (b + 0.1)) @ w / w.sum(), rtol=1e-8)


def test_a_known_and_a_new_inner_group():
    history = build_table(id=[1, 1, 1], visit=["x", "y", "x"], y=[3, 0, 5])
    parameters, columns = {"(Intercept)": 0.2, "sd(1|id)": 0.7, "sd(1|id:visit)": 0.5}, {"id": [1] * 3}
    result = predict_rows(
        columns | {"visit": ["new", "y", "x"]}, "y ~ (1 | id/visit)", "poisson", parameters, history=history
    )
    (b, w), (c, v) = grids.build_normal_grid(0.7), grids.build_normal_grid(0.5)
    mean = np.exp(0.2 + b[:, None] + c)
    inner = [mean**0, stats.poisson.pmf(0, mean), stats.poisson.pmf(3, mean) * stats.poisson.pmf(5, mean)]
    posterior = w * (inner[1] @ v) * (inner[2] @ v)
    expected = [
        posterior @ ((density * mean) @ v / np.maximum(density @ v, 1e-300)) / posterior.sum() for density in inner
    ]
    assert_allclose(result["given_history"], expected, rtol=1e-6)
    result = predict_rows(columns, "y ~ (1 | id/visit)", "poisson", parameters, history=history)
    assert_allclose(result["given_history"], expected[0], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "lognormal"])
@pytest.mark.parametrize("structure", ["ar1", "exchangeable"])
def test_correlated_residuals_against_the_normal_regression(family, structure):
    observed_times, y, t = np.array([3, 0, 1.5]), np.array([2.5, 0.7, 3]), np.array([-1, 1, 2, 3.5])
    parameters = LINE | {"sd(1|id)": 1, "sd(t|id)": 0.3, "cor(1,t|id)": 0, "sd(residual)": 0.8, "cor(residual)": 0.6}
    model = {"residual_correlation": {"structure": structure, "time": "t"}}
    history = build_table(id=[1] * 3, t=observed_times, y=y)
    result = predict_rows({"id": [1] * 4, "t": t}, "y ~ t + (t | id)", family, parameters, model, history=history)
    all_times = np.r_[observed_times, t]
    lags = np.abs(all_times[:, None] - all_times)
    joint = 1 + 0.09 * np.outer(all_times, all_times) + 0.64 * 0.6 ** (lags if structure == "ar1" else lags > 0)
    weights = np.linalg.solve(joint[:3, :3], joint[:3, 3:])
    mean = t + ((y if family == "gaussian" else np.log(y)) - observed_times) @ weights
    variance = np.diag(joint[3:, 3:] - joint[3:, :3] @ weights)
    assert_allclose(result["given_history"], mean if family == "gaussian" else np.exp(mean + variance / 2), rtol=1e-9)


def test_history_supplies_factor_levels_and_trial_counts():
    history, (b, w) = (
        build_table(id=[1, 1, 2], arm=["a", "b", "c"], s=[4, 1, 0], f=[1, 2, 3]),
        grids.build_normal_grid(1),
    )
    parameters = {"(Intercept)": 0, "armb": 1, "armc": 2, "sd(1|id)": 1}
    result = predict_rows(
        {"id": [1], "arm": ["c"]}, "cbind(s, f) ~ arm + (1 | id)", "binomial", parameters, history=history
    )
    w = w * stats.binom.pmf(4, 5, special.expit(b)) * stats.binom.pmf(1, 3, special.expit(b + 1))
    assert_allclose(result["given_history"], special.expit(b + 2) @ w / w.sum(), rtol=1e-8)


def test_an_ordinal_history():
    parameters, (b, w) = {"t": 1, "threshold(1)": -1, "threshold(2)": 1, "sd(1|id)": 1}, grids.build_normal_grid(1)
    request = {"id": [1], "t": [0.5]}, "y ~ t + (1 | id)", "ordinal", parameters
    history = build_table(id=[1, 1], t=[0, 1], y=[3, 2])
    with assert_raises_error("invalid_data", "model.levels"):
        predict_rows(*request, history=history)
    result = predict_rows(*request, {"levels": {"y": ["1", "2", "3"]}}, history=history)
    w = w * special.expit(b - 1) * (special.expit(-b) - special.expit(-2 - b))
    assert_allclose(
        result["given_history"], (1 + special.expit(b + 1.5) + special.expit(b - 0.5)) @ w / w.sum(), rtol=1e-8
    )


def test_a_history_needs_subjects():
    history = build_table(id=[1], t=[0], y=[1])
    with assert_raises_error("invalid_data", "id"):
        predict_rows({"t": [0]}, "y ~ t + (1 | id)", "binomial", LINE | {"sd(1|id)": 1}, history=history)
    with assert_raises_error("invalid_request", "random term"):
        predict_rows({"t": [0]}, "y ~ t", "binomial", LINE, history=history)


@pytest.mark.parametrize("history", [{"id": [], "t": [], "y": []}, {"id": [1], "t": [0], "y": [None]}])
def test_before_the_first_response_the_mean_is_the_marginal(history):
    request = {"id": [1], "t": [1]}, "y ~ t + (1 | id)", "poisson", LINE | {"sd(1|id)": 1}
    response = run_analysis(compute_predictions, *request, history=build_table(**history))
    assert_allclose(response["rows"]["given_history"], np.exp(1.5))
    assert [finding.code for finding in response["findings"]] == ["no_history"]


@pytest.mark.parametrize("name", ["normal", "mixture", "student_t"])
@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "logit"), ("binomial", "cloglog"), ("gaussian", "identity"), ("poisson", "log")]
)
def test_tabulated_and_untabulated_histories_together(family, link, name):
    if (name, link) == ("student_t", "log"):
        name = "gamma"  # which has a marginal mean
    rng, (spec, effect_parameters, (b, w)) = np.random.default_rng(6), build_distribution(name, step=0.4)
    ids, inverse = np.repeat([1, 2, 3], [300, 5, 260]), INVERSES[link]
    t, o = rng.normal(size=(2, len(ids))) / 2
    y = rng.binomial(1, special.expit(t + o + 0.4 * (ids - 2))) if family != "gaussian" else rng.normal(t + o + ids, 3)
    density = {"binomial": lambda y, m: stats.bernoulli.logpmf(y, m), "poisson": stats.poisson.logpmf}.get(
        family, lambda y, m: stats.norm.logpdf(y, m, 3)
    )
    new = {"id": np.tile([3, 2, 1, 9], 50), "t": np.r_[rng.uniform(-6, 4, 196), [-45] * 4], "o": np.full(200, 0.1)}
    parameters = {"(Intercept)": 0, "t": 1} | effect_parameters | ({"sd(residual)": 3} if family == "gaussian" else {})
    request = "y ~ t + offset(o) + (1 | id)", family, parameters, {"link": link, "random_effects": {"id": spec}}
    history = build_table(id=ids, t=t, o=o, y=y)
    result, is_central = predict_rows(new, *request, history=history)["given_history"], np.abs(b) < 30
    for subject in (1, 2, 3):
        mask, is_target = ids == subject, new["id"] == subject
        logs = density(y[mask, None], inverse((t + o)[mask, None] + b[is_central])).sum(axis=0)
        posterior = w[is_central] * np.exp(logs - logs.max())
        expected = inverse(new["t"][is_target, None] + 0.1 + b[is_central]) @ posterior / posterior.sum()
        assert_allclose(result[is_target], expected, rtol=1e-8, atol=1e-8 * (link == "identity"))
    single_row = predict_rows({key: column[:1] for key, column in new.items()}, *request, history=history)
    assert single_row["given_history"][0] == result[0]
