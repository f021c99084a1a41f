"""negative_binomial_1 and beta_binomial through every endpoint, against dense grids with scipy.stats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.model.families.references import DISTRIBUTIONS, INVERSE_LINKS

SUBJECT_COUNT, VISIT_COUNT = 40, 4
GRID = np.linspace(-9, 9, 241)
LOG_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])
COEFFICIENTS = {"(Intercept)": 0.4, "x": 0.5, "sd(1|id)": 0.7}


class Scenario:
    def __init__(self, family, link, response, parameter_name, value, limit_family):
        self.family, self.link, self.parameter_name, self.limit_family = family, link, parameter_name, limit_family
        self.model = {"formula": f"{response} ~ x + (1 | id)", "family": family, "link": link}
        self.parameters = COEFFICIENTS | {parameter_name: value}
        rng, ids = np.random.default_rng(3), np.arange(SUBJECT_COUNT).repeat(VISIT_COUNT)
        self.x, self.trials = rng.normal(size=len(ids)), rng.integers(1, 15, len(ids))
        eta = 0.4 + 0.5 * self.x + 0.7 * rng.normal(size=SUBJECT_COUNT)[ids]
        self.y = self.create_distribution(eta, self.trials, self.parameters).rvs(random_state=rng)
        self.columns = {"id": ids, "x": self.x, "n": self.trials, "y": self.y}

    def create_distribution(self, eta, trials, parameters):
        mean = INVERSE_LINKS[self.link](eta)
        return DISTRIBUTIONS[self.family](
            mean.clip(max=1 - 1e-15) if self.link != "log" else mean, trials, parameters[self.parameter_name]
        )

    def compute_log_likelihoods(self, parameters):
        eta = parameters["(Intercept)"] + parameters["x"] * self.x + parameters["sd(1|id)"] * GRID[:, None]
        by_row = self.create_distribution(eta, self.trials, parameters).logpmf(self.y)
        return special.logsumexp(by_row.reshape(len(GRID), -1, VISIT_COUNT).sum(axis=2) + LOG_WEIGHTS[:, None], axis=0)

    def compute_gradient(self, parameters, step=1e-4):
        def compute_total(name, change):
            return self.compute_log_likelihoods(parameters | {name: parameters[name] + change}).sum()

        return {name: (compute_total(name, step) - compute_total(name, -step)) / (2 * step) for name in parameters}

    def compute_moments(self, x):
        """Return the marginal means and covariance of one subject's rows, each of one trial."""
        distribution = self.create_distribution(0.4 + 0.5 * x + 0.7 * GRID[:, None], 1, self.parameters)
        weights, (means, variances) = np.exp(LOG_WEIGHTS), distribution.stats()
        return weights @ means, np.cov(means.T, aweights=weights, ddof=0) + np.diag(weights @ variances)

    def post(self, client, path, columns=None, status=200, **fields):
        data = {"columns": {name: np.asarray(cells).tolist() for name, cells in (columns or self.columns).items()}}
        response = client.post(f"/v1/{path}", json={"data": data, "model": self.model} | fields)
        assert response.status_code == status, response.text
        return response.text if path.startswith("plots") else response.json()


COUNTS = Scenario("negative_binomial_1", "log", "y", "overdispersion(residual)", 1.5, "poisson")
SUCCESSES = Scenario("beta_binomial", "logit", "cbind(y, n - y)", "precision(residual)", 5.0, "binomial")
for_each_scenario = pytest.mark.parametrize("scenario", [COUNTS, SUCCESSES], ids=lambda scenario: scenario.family)


@pytest.mark.parametrize(
    "scenario",
    [COUNTS, SUCCESSES, Scenario("beta_binomial", "probit", "cbind(y, n - y)", "precision(residual)", 0.8, "binomial")],
    ids=lambda scenario: scenario.link,
)
def test_likelihood_and_derivatives(client, scenario):
    parameters, output = scenario.parameters, {"gradient": True, "hessian": True}
    result = scenario.post(client, "likelihood", parameters=parameters, output=output)
    assert_allclose(result["subjects"]["log_likelihood"], scenario.compute_log_likelihoods(parameters), 0, 1e-8)
    assert result["gradient"] == pytest.approx(scenario.compute_gradient(parameters), abs=1e-4)
    name, names = scenario.parameter_name, result["hessian"]["names"]
    above, below = (scenario.compute_gradient(parameters | {name: parameters[name] + step}) for step in (1e-3, -1e-3))
    expected = [(above[other] - below[other]) / 2e-3 for other in names]
    assert_allclose(result["hessian"]["values"][names.index(name)], expected, rtol=1e-4, atol=1e-4)


@for_each_scenario
def test_batch(client, scenario):
    sets = [scenario.parameters | {scenario.parameter_name: value} for value in (1e-3, 1.0, 1e3)]
    results = scenario.post(client, "likelihood/batch", parameter_sets=sets)["results"]
    expected = [scenario.compute_log_likelihoods(parameters).sum() for parameters in sets]
    assert_allclose([entry["result"]["log_likelihood"] for entry in results], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("scenario", "value"), [(COUNTS, 1e-13), (SUCCESSES, 1e14)], ids=["poisson", "binomial"])
def test_limit_without_overdispersion(client, scenario, value):
    result = scenario.post(client, "likelihood", parameters=COEFFICIENTS | {scenario.parameter_name: value})
    model = scenario.model | {"family": scenario.limit_family}
    expected = scenario.post(client, "likelihood", model=model, parameters=COEFFICIENTS)
    assert_allclose(result["subjects"]["log_likelihood"], expected["subjects"]["log_likelihood"], rtol=0, atol=2e-8)


@for_each_scenario
def test_fit_maximises_the_reference_likelihood(client, scenario):
    result = scenario.post(client, "fit")
    estimates = result["parameters"]
    assert result["log_likelihood"] == pytest.approx(scenario.compute_log_likelihoods(estimates).sum(), abs=1e-6)
    assert_allclose(list(scenario.compute_gradient(estimates).values()), 0, atol=1e-3)
    assert all(result["lower"][name] < value < result["upper"][name] for name, value in scenario.parameters.items())


@for_each_scenario
def test_fit_of_underdispersed_data_names_the_simpler_family(client, scenario):
    y = np.random.default_rng(0).integers(4, 7, len(scenario.y))
    result = scenario.post(client, "fit", scenario.columns | {"y": y, "n": np.full(len(y), 10)}, status=422)
    assert result["code"] == "no_finite_estimate"
    assert f"use the {scenario.limit_family} family" in result["detail"]


@for_each_scenario
def test_nonlinear_mean_under_dosing(client, scenario):
    """The mean is exactly 0 before the dose, and the dose rows have no response."""
    rng, times = np.random.default_rng(5), np.tile([0, 0.5, 1, 2, 3], 12)
    is_dose, trials = times == 0.5, rng.integers(5, 15, len(times))
    mean = np.where(times > 0.5, 0.9 * np.exp(-0.3 * (times - 0.5)), 1e-300)
    y = DISTRIBUTIONS[scenario.family](mean, trials, 2.0).rvs(random_state=rng)
    columns = {"ID": np.arange(12).repeat(5), "TIME": times, "AMT": 0.9 * is_dose, "n": trials}
    columns["y"] = np.where(is_dose, None, y)
    formula = scenario.model["formula"].split("~")[0] + "~ pk1(cl = exp(a), v = 1) ~ (a | ID)"
    model, parameters = {"formula": formula, "family": scenario.family}, {"a": np.log(0.3), "sd(a|ID)": 0}
    result = scenario.post(
        client, "likelihood", columns, model=model, parameters=parameters | {scenario.parameter_name: 2.0}
    )
    expected = DISTRIBUTIONS[scenario.family](mean, trials, 2.0).logpmf(y)[times > 0.5].sum()
    assert result["log_likelihood"] == pytest.approx(expected, abs=1e-7)
    fitted = scenario.post(client, "fit", columns, model=model, start={"a": -1}, hold={"sd(a|ID)": 0.1})
    assert fitted["lower"]["a"] < np.log(0.3) < fitted["upper"]["a"]


def test_single_trials_do_not_identify_the_precision(client):
    columns = SUCCESSES.columns | {"y": 1 * (2 * SUCCESSES.y > SUCCESSES.trials), "n": np.ones(len(SUCCESSES.y))}
    result = SUCCESSES.post(client, "fit", columns, status=422)
    assert result["code"] == "not_identified" and "precision(residual)" in result["detail"]


@for_each_scenario
def test_predictions_dependence_and_attenuation(client, scenario):
    columns, parameters = {"x": np.array([-1.0, 0.2, 2.0])}, scenario.parameters
    mean, covariance = scenario.compute_moments(columns["x"])
    rows = scenario.post(client, "predictions", columns, parameters=parameters)["rows"]
    assert_allclose([rows["marginal"], rows["variance"]], [mean, np.diag(covariance)], rtol=1e-8)
    assert_allclose(scenario.post(client, "dependence", columns, parameters=parameters)["covariance"], covariance, 1e-7)
    # Attenuation depends only on the link.
    model = scenario.model | {"family": scenario.limit_family}
    expected = scenario.post(client, "attenuation", model=model, parameters=COEFFICIENTS)
    result = scenario.post(client, "attenuation", parameters=parameters)
    for method in ("closed_form", "integrated"):
        assert result[method]["coefficients"] == pytest.approx(expected[method]["coefficients"])
    assert "latent_icc" not in result


@for_each_scenario
def test_diagnostics_accept_the_true_parameters(client, scenario):
    result = scenario.post(client, "diagnostics", parameters=scenario.parameters)
    assert result["serial_dependence"]["p_value"] > 0.01
    assert not {"serial_dependence", "tolerance_not_met"} & {finding["code"] for finding in result["findings"]}


@for_each_scenario
def test_gee_has_the_limiting_familys_variance_function(client, scenario):
    result = scenario.post(client, "gee")
    expected = scenario.post(client, "gee", model=scenario.model | {"family": scenario.limit_family})
    assert result["standard_errors"] == expected["standard_errors"]
    value = result["parameters"][scenario.parameter_name]
    implied_scale = 1 + (value if scenario is COUNTS else (scenario.trials.mean() - 1) / (1 + value))
    assert implied_scale == pytest.approx(expected["scale"])
    scenario.post(client, "predictions", model=result["model"], parameters=result["parameters"])


@pytest.mark.parametrize(
    ("scenario", "measure", "label"),
    [(COUNTS, "rate_ratio", "Mean of y"), (SUCCESSES, "odds_ratio", "Probability of y")],
    ids=["counts", "successes"],
)
def test_comparison_and_plots(client, scenario, measure, label):
    result = scenario.post(client, "comparison", term="x")
    assert result["measure"] == measure
    # Conditioning removes the intercept only from a binomial likelihood.
    assert [entry["method"] for entry in result["estimates"] if "problem" in entry] == ["conditional_logistic"]
    assert label in scenario.post(client, "plots/curves", parameters=scenario.parameters)
    assert "<svg" in scenario.post(client, "plots/estimands", term="x")
    fields = {"parameters": scenario.parameters, "parameter": scenario.parameter_name, "n_points": 5}
    assert scenario.parameter_name in scenario.post(client, "plots/profile", **fields)
    assert f'"{scenario.family}": ["{scenario.link}"' in client.get("/explorer/families.js").text
