"""Models without random effects, against SciPy's densities and against a mixed model whose variance is 0."""

import numpy as np
import pytest
from scipy import special, stats

RNG = np.random.default_rng(15)
ROW_COUNT = 60
X, SUBJECT = RNG.normal(size=ROW_COUNT), np.arange(ROW_COUNT) // 4
ETA = 0.2 + 0.5 * X
COEFFICIENTS = {"(Intercept)": 0.2, "x": 0.5}
FAMILIES = {
    "poisson": (stats.poisson(np.exp(ETA)), COEFFICIENTS),
    "binomial": (stats.bernoulli(special.expit(ETA)), COEFFICIENTS),
    "gaussian": (stats.norm(ETA, 0.7), COEFFICIENTS | {"sd(residual)": 0.7}),
    "lognormal": (stats.lognorm(0.7, scale=np.exp(ETA)), COEFFICIENTS | {"sd(residual)": 0.7}),
    "gamma": (stats.gamma(3, scale=np.exp(ETA) / 3), COEFFICIENTS | {"shape(residual)": 3}),
    "negative_binomial": (stats.nbinom(2, 2 / (2 + np.exp(ETA))), COEFFICIENTS | {"size(residual)": 2}),
    "beta": (stats.beta(5 * special.expit(ETA), 5 * special.expit(-ETA)), COEFFICIENTS | {"precision(residual)": 5}),
}
ALL_OUTPUTS = dict.fromkeys(("gradient", "hessian", "scores", "effects", "fitted"), True)


def simulate_data(family):
    y = FAMILIES[family][0].rvs(random_state=1)
    columns = {"y": y, "x": X, "id": SUBJECT, "t": np.arange(ROW_COUNT) % 4, "w": 1 + SUBJECT % 3}
    return {"columns": {name: values.tolist() for name, values in columns.items()}}


def post_request(client, path, data, model, status=200, **fields):
    response = client.post(f"/v1/{path}", json={"data": data, "model": model, **fields})
    assert response.status_code == status, response.text
    return response.text if path.startswith("plots") else response.json()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("term", "subject_count"), [("", ROW_COUNT), (" + (0 | id)", ROW_COUNT // 4)])
def test_likelihood_is_the_sum_of_log_densities(client, family, term, subject_count):
    (distribution, parameters), data = FAMILIES[family], simulate_data(family)
    model = {"formula": "y ~ x" + term, "family": family}
    result = post_request(client, "likelihood", data, model, parameters=parameters, output=ALL_OUTPUTS)
    log_density = distribution.logpmf if hasattr(distribution.dist, "logpmf") else distribution.logpdf
    expected = log_density(data["columns"]["y"]).reshape(subject_count, -1).sum(axis=1)
    assert result["subjects"]["log_likelihood"] == pytest.approx(expected, abs=1e-11)
    assert result["fitted"]["at_mode"] == pytest.approx(distribution.mean())
    assert result["effects"] == []


@pytest.mark.parametrize(
    ("family", "options", "parameters"),
    [
        *((family, {}, parameters) for family, (_, parameters) in FAMILIES.items()),
        ("poisson", {"subject_weights": "w"}, COEFFICIENTS),
        ("binomial", {"marginalized": True}, COEFFICIENTS),
        ("binomial", {"family": "ordinal"}, {"x": 0.5, "threshold(1)": 0.1}),
        ("gaussian", {"censoring": "censored"}, FAMILIES["gaussian"][1]),
        (
            "gaussian",
            {"residual_correlation": {"structure": "ar1", "time": "t"}},
            FAMILIES["gaussian"][1] | {"cor(residual)": 0.3},
        ),
    ],
)
@pytest.mark.parametrize("construction", ["subject", "conditional"])
def test_derivatives_equal_those_at_zero_variance(client, family, options, parameters, construction):
    data, model = simulate_data(family), {"family": family} | options
    data["columns"]["censored"] = (np.arange(ROW_COUNT) % 3 - 1).tolist()
    fields = {"output": {"gradient": True, "hessian": True}, "construction": construction}
    result = post_request(
        client, "likelihood", data, model | {"formula": "y ~ x + (0 | id)"}, parameters=parameters, **fields
    )
    mixed = model | {"formula": "y ~ x + (1 | id)"}
    expected = post_request(client, "likelihood", data, mixed, parameters=parameters | {"sd(1|id)": 0}, **fields)
    assert result["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-7)
    assert result["gradient"] == pytest.approx({name: expected["gradient"][name] for name in parameters}, abs=1e-5)
    assert result["hessian"]["values"] == pytest.approx(np.array(expected["hessian"]["values"])[:-1, :-1], abs=1e-4)


@pytest.mark.parametrize(
    "formula", ["y ~ x", "y ~ x + (0 | id)", "y ~ a + b * x ~ 0", "y ~ a + b * x ~ (0 | id)"], ids=str
)
def test_fit_is_least_squares(client, formula):
    data, design = simulate_data("gaussian"), np.c_[np.ones(ROW_COUNT), X]
    start = {"start": {"a": 1, "b": 1}} if "a +" in formula else {}
    result = post_request(client, "fit", data, {"formula": formula, "family": "gaussian"}, **start)
    coefficients, (squares,), *_ = np.linalg.lstsq(design, data["columns"]["y"])
    variance = squares / ROW_COUNT
    assert list(result["parameters"].values()) == pytest.approx([*coefficients, np.sqrt(variance)], abs=1e-5)
    assert result["log_likelihood"] == pytest.approx(-ROW_COUNT / 2 * (np.log(2 * np.pi * variance) + 1))
    fields = {key: result[key] for key in ("parameters", "parameter_covariance")}
    rows = post_request(client, "predictions", data, result["model"], between_subject=0.9, **fields)["rows"]
    assert rows["marginal"] == pytest.approx(design @ coefficients, abs=1e-5)
    assert rows["subject_lower"] == pytest.approx(rows["marginal"])
    covariance = post_request(client, "dependence", data, result["model"], parameters=result["parameters"])
    assert covariance["covariance"] == pytest.approx(variance * np.eye(ROW_COUNT), abs=1e-5)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (0 | id)"])
def test_other_endpoints(client, formula):
    data, model = simulate_data("binomial"), {"formula": formula, "family": "binomial"}
    expected = FAMILIES["binomial"][0].logpmf(data["columns"]["y"]).sum()
    diagnostics = post_request(client, "diagnostics", data, model, parameters=COEFFICIENTS)
    assert list(diagnostics["constructions"].values()) == pytest.approx([expected] * 3)
    assert diagnostics["findings"] == []
    batch = post_request(client, "likelihood/batch", data, model, parameter_sets=[COEFFICIENTS])
    assert f"{expected:.6f}"[:-1] in str(batch)
    attenuation = post_request(client, "attenuation", data, model, parameters=COEFFICIENTS)
    assert attenuation["integrated"]["coefficients"] == pytest.approx(COEFFICIENTS)
    for plot in ("curves", "profile"):
        assert "<svg" in post_request(client, f"plots/{plot}", data, model, parameters=COEFFICIENTS)


def test_gee_takes_the_cluster_from_a_term_without_effects(client):
    data = simulate_data("poisson")
    results = [
        post_request(client, "gee", data, {"formula": f"y ~ x + ({effect} | id)", "family": "poisson"})
        for effect in "01"
    ]
    assert results[0]["standard_errors"] == results[1]["standard_errors"]


def test_history_acts_through_the_residual_correlation(client):
    model = {
        "formula": "y ~ 1 + (0 | id)",
        "family": "gaussian",
        "residual_correlation": {"structure": "ar1", "time": "t"},
    }
    fields = {
        "parameters": {"(Intercept)": 1, "sd(residual)": 2, "cor(residual)": 0.5},
        "history": {"columns": {"id": [1, 1], "t": [0, 1], "y": [0, 5]}},
    }
    result = post_request(client, "predictions", {"columns": {"id": [1, 2], "t": [3, 3]}}, model, **fields)
    assert result["rows"]["given_history"] == pytest.approx([1 + 0.5**2 * 4, 1])


def test_dosing_without_effects(client):
    columns = {"ID": [1, 1, 2, 2], "TIME": [0, 2, 0, 3], "AMT": [10, 0, 20, 0], "DV": [None, 2.0, None, 3.0]}
    model = {"formula": "DV ~ pk1(cl = cl, v = v) ~ (0 | ID)", "family": "gaussian"}
    data, parameters = {"columns": columns}, {"cl": 1, "v": 2, "sd(residual)": 0.5}
    means = np.array([5 * np.exp(-1), 10 * np.exp(-1.5)])
    result = post_request(client, "likelihood", data, model, parameters=parameters, output=ALL_OUTPUTS)
    assert result["log_likelihood"] == pytest.approx(stats.norm(means, 0.5).logpdf([2, 3]).sum())
    assert result["gradient"]["cl"] == pytest.approx((([2, 3] - means) / 0.25 * means) @ [-1, -1.5])
    result = post_request(client, "predictions", data, model, parameters=parameters)
    assert result["rows"]["marginal"] == pytest.approx(means)
    assert "<svg" in post_request(client, "plots/curves", data, model, parameters=parameters)


@pytest.mark.parametrize(
    ("path", "model", "mention"),
    [
        ("gee", {}, "(0 | id)"),
        ("fit", {"residual_correlation": {"structure": "exchangeable"}}, "(0 | id)"),
        ("fit", {"formula": "y ~ pk1(cl = a, v = b) ~ 0"}, "(0 | ID)"),
        ("fit", {"formula": "y ~ x + (1 | w) + (0 | id)"}, "single group"),
        ("fit", {"formula": "y ~ x + (0 | id)", "random_effects": {"id": {"distribution": "gamma"}}}, "id"),
    ],
)
def test_combinations_without_a_meaning_are_refused(client, path, model, mention):
    model = {"formula": "y ~ x", "family": "gaussian"} | model
    assert mention in post_request(client, path, simulate_data("gaussian"), model, status=422)["detail"]
