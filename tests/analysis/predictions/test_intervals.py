import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from marglik.analysis.gee import fit_gee
from marglik.analysis.options import Contrast, ParameterCovariance
from marglik.analysis.predictions import compute_predictions
from marglik.language.spec import ModelSpec
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import build_distribution, build_table, predict_rows, run_analysis
from tests.errors import assert_raises_error

T = np.array([-2.0, 0.0, 1.5])
LINE = {"(Intercept)": -0.5, "t": 1}
INTERCEPT = LINE | {"sd(1|id)": 2}
ON_OFF = Contrast(variable="t", reference="0", comparison="1")


def build_covariance(names, size=0.02):
    root = np.random.default_rng(0).normal(size=(len(names),) * 2)
    return ParameterCovariance(names=list(names), values=(size * root @ root.T / len(names)).tolist())


def compute_delta_errors(function, parameters, covariance):
    slopes = [
        (
            function(parameters | {name: parameters[name] + 1e-5})
            - function(parameters | {name: parameters[name] - 1e-5})
        )
        / 2e-5
        for name in covariance.names
    ]
    return np.sqrt(np.einsum("a...,ab,b...->...", slopes, covariance.values, slopes))


def test_a_lognormal_mean_matches_its_analytic_gradient():
    parameters = LINE | {"var(1|id)": 0.0, "var(t|id)": 0.3, "sd(residual)": 0.4}
    covariance = build_covariance(parameters)
    result = predict_rows({"t": T}, "y ~ t + (1 + t || id)", "lognormal", parameters, parameter_covariance=covariance)
    gradient = np.array([T**0, T, T**0 / 2, T**2 / 2, 0.4 * T**0])
    error = np.sqrt(np.einsum("ar,ab,br->r", gradient, covariance.values, gradient))
    mean = np.exp(T - 0.5 + 0.15 * T**2 + 0.08)
    assert_allclose(result["standard_error"], mean * error, rtol=1e-7)
    assert_allclose(
        [result["lower"], result["upper"]], mean * np.exp(np.outer([-1, 1], 1.959963985 * error)), rtol=1e-7
    )


@pytest.mark.parametrize("link", grids.COMPLEMENTS)
@pytest.mark.parametrize(
    "effect_parameters",
    [{"sd(1|id)": 2, "sd(t|id)": 0.8, "cor(1,t|id)": 1}, {"var(1|id)": 4, "sd(t|id)": 0.8, "cov(t,1|id)": -0.4}],
)
def test_a_random_slope_in_either_form(link, effect_parameters):
    def compute_mean(p):
        first = p.get("var(1|id)") or p["sd(1|id)"] ** 2
        both = p.get("cov(t,1|id)") or p["cor(1,t|id)"] * p["sd(1|id)"] * p["sd(t|id)"]
        u, w = grids.build_normal_grid(1, 0.02)
        sd = np.sqrt(first + 2 * T * both + (T * p["sd(t|id)"]) ** 2)
        return grids.INVERSES[link]((p["(Intercept)"] + p["t"] * T)[:, None] + np.outer(sd, u)) @ w

    covariance = build_covariance([*effect_parameters, "t"], 4.0)
    request = {"t": T}, "y ~ t + (1 + t | id)", "binomial", LINE | effect_parameters, {"link": link}
    response = run_analysis(compute_predictions, *request, parameter_covariance=covariance)
    result = response["rows"]
    assert_allclose(
        result["standard_error"], compute_delta_errors(compute_mean, LINE | effect_parameters, covariance), rtol=1e-6
    )
    assert ((result["lower"] >= 0) & (result["lower"] < result["marginal"]) & (result["upper"] <= 1)).all()
    assert [finding.code for finding in response["findings"]] == ["taken_as_known"]


@pytest.mark.parametrize("name", ["gamma", "student_t", "mixture"])
def test_thresholds_and_non_normal_distribution_parameters(name):
    spec, effect_parameters, _ = build_distribution(name)
    parameters = {"t": 1, "threshold(1)": -1, "threshold(2)": 0.8} | effect_parameters
    covariance = build_covariance(parameters)

    def predict_ordinal(p, **options):
        return predict_rows({"t": T}, "y ~ t + (1 | id)", "ordinal", p, {"random_effects": {"id": spec}}, **options)

    expected = compute_delta_errors(lambda p: predict_ordinal(p)["marginal"], parameters, covariance)
    assert_allclose(predict_ordinal(parameters, parameter_covariance=covariance)["standard_error"], expected, rtol=1e-6)


def test_intervals_cover_over_simulated_trials():
    """Each trial is fitted by maximum likelihood on its eight cells, with none of the service's code."""
    rng, (u, w), times = np.random.default_rng(4), grids.build_normal_grid(1, 0.25, 7), np.array([0.0, 1, 2])
    outcomes = np.indices((2, 2, 2)).reshape(3, -1).T[:, :, None]

    def compute_cell_probabilities(theta):
        p = special.expit(theta[0] + theta[1] * times[:, None] + theta[2] * u)
        return np.where(outcomes, p, 1 - p).prod(axis=1) @ w

    truth = np.array([-1, 0.7, 1.5])
    means = special.expit(truth[0] + truth[1] * times[:, None] + truth[2] * u) @ w
    expected = [means[2], means[1] - means[0], np.exp(special.logit(means[1]) - special.logit(means[0]))]
    covered = []
    for counts in rng.multinomial(
        400, compute_cell_probabilities(truth) / compute_cell_probabilities(truth).sum(), 300
    ):
        theta = truth.copy()
        for _ in range(6):  # Fisher scoring
            scores = optimize.approx_fprime(theta, lambda x: np.log(compute_cell_probabilities(x)))
            inverse = np.linalg.inv(400 * scores.T @ (compute_cell_probabilities(theta)[:, None] * scores))
            theta += inverse @ (counts @ scores)
        covariance = ParameterCovariance(names=list(INTERCEPT), values=inverse.tolist())
        request = {"t": [2]}, "y ~ t + (1 | id)", "binomial", dict(zip(INTERCEPT, theta, strict=True))
        response = run_analysis(
            compute_predictions, *request, parameter_covariance=covariance, confidence=0.9, contrast=ON_OFF
        )
        result = [response["rows"], response["contrast"]["difference"], response["contrast"]["odds_ratio"]]
        covered.append([np.all(f["lower"] < x < f["upper"]) for f, x in zip(result, expected, strict=True)])
    assert_allclose(np.mean(covered, axis=0), 0.9, atol=0.05)


def test_averages_and_contrasts_use_the_subject_weights():
    columns = {"id": [2, 1, 2, 3], "n": [3, 1, 3, 0.5], "t": [0, 1, 2, 1], "x": [1, -1, 0, 2], "site": list("bbab")}
    parameters, (b, w) = INTERCEPT | {"x": 0.6}, grids.build_normal_grid(1)
    covariance, n, t, x = build_covariance(parameters), *(np.array(columns[name]) for name in ("n", "t", "x"))

    def compute_summaries(p):
        observed, off, on = (
            special.expit((p["(Intercept)"] + p["t"] * value + p["x"] * x)[:, None] + p["sd(1|id)"] * b) @ w
            for value in (t, 0, 1)
        )
        off, on, site = off @ n / n.sum(), on @ n / n.sum(), n * [1, 1, 0, 1]
        return np.array(
            [observed @ site / site.sum(), observed[2], off, on, on - off, on / off, on / off * (1 - off) / (1 - on)]
        )

    request = columns, "y ~ t + x + (1 | id)", "binomial", parameters, {"subject_weights": "n"}
    response = run_analysis(
        compute_predictions, *request, parameter_covariance=covariance, average_by=["site"], contrast=ON_OFF
    )
    averages, measures = response["averages"], list(response["contrast"].values())
    assert (averages["site"], averages["n_rows"].tolist()) == (["b", "a"], [3, 1])
    assert_allclose(
        [*averages["marginal"], *(m["estimate"] for m in measures)], compute_summaries(parameters), rtol=1e-11
    )
    errors = [*averages["standard_error"], *(m["standard_error"] for m in measures)]
    assert_allclose(errors, compute_delta_errors(compute_summaries, parameters, covariance), rtol=1e-6)


def test_a_contrast_has_only_the_measures_that_apply():
    def list_measures(family, parameters):
        return list(
            run_analysis(compute_predictions, {"t": T}, "y ~ t + (1 | id)", family, parameters, contrast=ON_OFF)[
                "contrast"
            ]
        )[2:]

    assert list_measures("poisson", INTERCEPT) == ["difference", "ratio"]
    assert list_measures("gaussian", INTERCEPT | {"sd(residual)": 1}) == ["difference"]
    assert list_measures("gaussian", INTERCEPT | {"sd(residual)": 1, "(Intercept)": 4}) == ["difference", "ratio"]
    assert list_measures("ordinal", {"t": 1, "threshold(1)": 0, "threshold(2)": 1, "sd(1|id)": 1}) == ["difference"]


def test_a_contrast_of_probabilities_near_one_keeps_relative_accuracy():
    parameters = {"(Intercept)": 50, "t": 1, "sd(1|id)": 1}
    result = run_analysis(compute_predictions, {"t": [0]}, "y ~ t + (1 | id)", "binomial", parameters, contrast=ON_OFF)[
        "contrast"
    ]
    assert_allclose(result["odds_ratio"]["estimate"], np.e, rtol=1e-11)
    assert_allclose(result["difference"]["estimate"], np.exp(-49.5) * (1 - 1 / np.e), rtol=1e-11)


@pytest.mark.parametrize(
    ("contrast", "code", "mention"),
    [
        (("arm", "a", "z"), "invalid_data", "z"),
        (("t", "0", "one"), "invalid_data", "one"),
        (("id", "1", "2"), "invalid_request", "id"),
        (("dose", "1", "2"), "invalid_data", "dose"),
    ],
)
def test_bad_contrasts(contrast, code, mention):
    options = Contrast(**dict(zip(("variable", "reference", "comparison"), contrast, strict=True)))
    columns = {"id": [1, 2], "t": [0, 1], "arm": ["a", "b"]}
    with assert_raises_error(code, mention):
        predict_rows(columns, "y ~ t + arm + (1 | id)", "poisson", INTERCEPT | {"armb": 1}, contrast=options)


@pytest.mark.parametrize(
    ("names", "values", "code", "mention"),
    [
        (["t", "sd(1|id)"], [[1, 0.5], [0.1, 1]], "invalid_request", "symmetric"),
        (["t", "sd(1|id)"], [[1e-12, 2e-6], [2e-6, 1]], "invalid_request", "semi-definite"),
        (["t"], [[-1]], "invalid_request", "semi-definite"),
        (["t", "sd(1|id)"], [[1, 0]], "invalid_request", "2 rows"),
        (["var(1|id)"], [[1]], "invalid_parameters", "var(1|id)"),
        (["t", " t"], [[1, 0], [0, 1]], "invalid_parameters", "twice"),
    ],
)
def test_bad_covariances(names, values, code, mention):
    covariance = ParameterCovariance(names=names, values=values)
    with assert_raises_error(code, mention):
        predict_rows({"t": T}, "y ~ t + (1 | id)", "binomial", INTERCEPT, parameter_covariance=covariance)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "poisson"])
def test_a_gee_response_is_valid_prediction_input(family):
    rng = np.random.default_rng(5)
    data = build_table(id=np.arange(120) // 3, arm=["b", "a", "c"] * 40, y=1 + rng.poisson(3, 120))
    options = {"working_correlation": "independence", "time": None, "variance_estimator": "cr2", "confidence": 0.95}
    fitted = fit_gee(data, ModelSpec(formula="y ~ arm + (1 | id)", family=family), **options)
    covariance = fitted["parameter_covariance"]
    covariance = ParameterCovariance(names=covariance["names"], values=covariance["values"].tolist())
    response = compute_predictions(
        build_table(arm=["a"]), ModelSpec(**fitted["model"]), fitted["parameters"], parameter_covariance=covariance
    )
    link = (lambda x: x) if family == "gaussian" else np.log
    result = link([response["rows"]["marginal"][0], response["rows"]["upper"][0]])
    assert_allclose(result[0], fitted["parameters"]["(Intercept)"], rtol=1e-13)
    assert_allclose(result[1] - result[0], 1.959963985 * fitted["standard_errors"]["(Intercept)"], rtol=1e-8)
    assert response["findings"] == []
