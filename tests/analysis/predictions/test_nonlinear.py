import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Contrast, Output, ParameterCovariance
from marglik.analysis.predictions import compute_predictions
from marglik.likelihood.options import Integration
from tests.analysis.predictions import grids
from tests.analysis.predictions.grids import (
    DISTRIBUTIONS,
    build_distribution,
    build_table,
    predict_rows,
    run_analysis,
    run_dependence,
)
from tests.analysis.predictions.test_intervals import build_covariance, compute_delta_errors
from tests.errors import assert_raises_error

ORAL = "DV ~ pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv)) ~ (lka + lcl + lv || ID)"
THETA = {"lka": 0.4, "lcl": 1.0, "lv": 3.4, "sd(lka|ID)": 0.6, "sd(lcl|ID)": 0.3, "sd(lv|ID)": 0.15}
TIMES = np.array([0, 0.5, 2, 9, 30])


def build_dosing_columns(times, subject=1, amount=320):
    count = len(times)
    return {"ID": [subject] * (count + 1), "TIME": [0, *times], "AMT": [amount] + [0] * count}


def compute_oral_concentration(t, ka, cl, v, amount=320):
    t, k = np.maximum(t, 0), cl / v
    return amount / v * ka * t * np.exp(-np.minimum(k, ka) * t) * special.exprel(-np.abs(ka - k) * t)


def build_oral_grid(p, times, count=36):
    u, w = special.roots_hermitenorm(count)
    nodes = np.meshgrid(*(np.exp(p[name] + p[f"sd({name}|ID)"] * u) for name in ("lka", "lcl", "lv")), indexing="ij")
    weights = np.einsum("a,b,c", w, w, w).ravel() / w.sum() ** 3
    return compute_oral_concentration(np.asarray(times)[:, None], *(node.ravel() for node in nodes)), weights


def test_an_oral_dose_with_three_effects():
    parameters = THETA | {"sd(residual)": 0.3, "cv(residual)": 0.1}
    covariance, model = build_covariance(parameters, 0.002), {"residual_error": "combined"}
    reply = run_analysis(
        compute_predictions,
        build_dosing_columns(TIMES),
        ORAL,
        "gaussian",
        parameters,
        model,
        parameter_covariance=covariance,
        between_subject=0.9,
    )
    result, (m, w) = reply["rows"], build_oral_grid(THETA, TIMES)
    assert_array_equal(result["row"], [2, 3, 4, 5, 6])
    assert (np.abs(result["marginal"] - m @ w) <= result["error_estimate"]).all()
    assert (result["error_estimate"] <= 1e-5 * result["marginal"]).all()
    assert_allclose(result["variance"], 0.09 + 1.01 * m**2 @ w - (m @ w) ** 2, rtol=1e-5)
    assert_allclose(result["typical"], compute_oral_concentration(TIMES, *np.exp([0.4, 1, 3.4])), rtol=1e-12)
    expected = compute_delta_errors(lambda p: np.matmul(*build_oral_grid(p, TIMES, 20)), parameters, covariance)
    assert_allclose(result["standard_error"], expected, rtol=1e-4)
    assert (result["lower"] >= 0).all()
    effects = np.random.default_rng(0).normal([0.4, 1, 3.4], [0.6, 0.3, 0.15], (400_000, 3))
    draws = compute_oral_concentration(TIMES[1:, None], *np.exp(effects.T))
    assert_allclose((draws < result["subject_lower"][1:, None]).mean(axis=1), 0.05, atol=0.002)
    assert_allclose((draws > result["subject_upper"][1:, None]).mean(axis=1), 0.05, atol=0.002)
    assert [finding.code for finding in reply["findings"]] == ["sampled_range"]


def test_a_row_is_bitwise_independent_of_other_samples_and_subjects():
    parameters = THETA | {"sd(residual)": 0.3}
    first, second = build_dosing_columns([1, 2, 3, 9]), build_dosing_columns([4, 5], 2, 100)
    all_rows = predict_rows({name: second[name] + first[name] for name in first}, ORAL, "lognormal", parameters)
    single_row = predict_rows(build_dosing_columns([9]), ORAL, "lognormal", parameters)
    for name in ("marginal", "variance", "typical", "error_estimate"):
        assert all_rows[name][-1] == single_row[name][0]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_signed_mean_under_every_distribution(name):
    spec, effect_parameters, (b, w) = build_distribution(name, term="c")
    parameters, t = {"a": 2, "c": 0.3, "sd(residual)": 0.1} | effect_parameters, np.array([-3, -0.5, 0.4, 6])
    request = {"t": t}, "y ~ a / (1 + exp(c - t)) - 1 ~ (c | id)", "gaussian"
    covariance, model = build_covariance(parameters), {"random_effects": {"id": spec}}
    result = predict_rows(*request, parameters, model, parameter_covariance=covariance)
    m = 2 * special.expit(t[:, None] - 0.3 - b) - 1
    assert (np.abs(result["marginal"] - m @ w) <= result["error_estimate"] + 1e-14).all()
    assert_allclose(result["marginal"], m @ w, rtol=1e-8, atol=1e-9)
    assert_allclose(result["variance"], 0.01 + m**2 @ w - (m @ w) ** 2, rtol=1e-8)
    tight = Integration(tolerance=1e-12)
    expected = compute_delta_errors(
        lambda p: predict_rows(*request, p, model, integration=tight)["marginal"], parameters, covariance
    )
    assert_allclose(result["standard_error"], expected, rtol=1e-5)


@pytest.mark.parametrize("slope", ["b", "log(exp(b))"])
def test_a_linear_mean_written_as_a_nonlinear_one(slope):
    t, parameters = np.array([-2, -1, 1e6]), {"a": 1, "b": 1, "sd(a|id)": 0.5, "sd(b|id)": 0, "sd(residual)": 0.2}
    result = predict_rows({"t": t}, f"y ~ a + {slope} * t ~ (a + b || id)", "gaussian", parameters)
    assert_allclose(result["marginal"], 1 + t, rtol=1e-6, atol=1e-7)
    assert_allclose(result["variance"], 0.29, rtol=1e-6)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_mean_that_is_linear_in_its_effect_has_closed_forms(name):
    spec, effect_parameters, (b, w) = build_distribution(name, term="top")
    parameters = {"top": 2, "mid": 2020, "sd(residual)": 0.1, "cv(residual)": 0.2} | effect_parameters
    t, model = np.array([2017, 2020.5, 2026]), {"random_effects": {"id": spec}, "residual_error": "combined"}
    request = {"t": t}, "y ~ 1 - top / (1 + exp(mid - t)) ~ (top | id)", "gaussian", parameters, model
    covariance = ParameterCovariance(names=["top", "mid"], values=[[0.04, 0.01], [0.01, 0.09]])
    result, fraction = (
        predict_rows(*request, parameter_covariance=covariance, between_subject=0.9),
        special.expit(t - 2020),
    )
    m = 1 - fraction[:, None] * (2 + b)
    assert_allclose(result["marginal"], m @ w, rtol=1e-12)
    assert_allclose(result["variance"], 0.01 + 1.04 * m**2 @ w - (m @ w) ** 2, rtol=1e-10)
    assert_allclose(run_dependence(*request)["between"], np.cov(m, aweights=w, ddof=0), rtol=1e-10)
    slopes = np.array([-fraction, fraction * (1 - fraction) * (2 + b @ w)])
    assert_allclose(result["standard_error"] ** 2, np.einsum("ar,ab,br->r", slopes, covariance.values, slopes), 1e-11)
    assert ((m < result["subject_lower"][:, None] - 1e-12) @ w < 0.06).all()
    assert ((m <= result["subject_lower"][:, None] + 1e-12) @ w > 0.04).all()


def test_subject_range_of_a_mean_that_is_monotone_in_only_some_rows():
    parameters = {"b": 0, "sd(b|id)": 1, "sd(residual)": 1}
    result = predict_rows({"t": [-20, 0, 20]}, "y ~ (b - t)^2 ~ (b | id)", "gaussian", parameters, between_subject=0.9)
    limits, far = np.array([result["subject_lower"], result["subject_upper"]]), stats.norm(20).ppf([0.05, 0.95]) ** 2
    assert_allclose(limits[:, 1], stats.chi2(1).ppf([0.05, 0.95]), rtol=1e-3)
    assert_allclose(limits[:, [0, 2]].T, [far, far], rtol=1e-13)


def test_one_effect_has_its_exact_range_and_a_contrast():
    parameters = {"top": 5, "led": 1, "sd(led|id)": 0.8}
    request = {"dose": [0, 2]}, "y ~ top * dose / (dose + exp(led)) ~ (led | id)", "poisson", parameters
    reply = run_analysis(
        compute_predictions,
        *request,
        between_subject=0.9,
        contrast=Contrast(variable="dose", reference=2, comparison=8),
    )
    limits = 10 / (2 + np.exp(stats.norm(1, 0.8).ppf([0.95, 0.05])))
    assert_allclose(
        [reply["rows"]["subject_lower"], reply["rows"]["subject_upper"]], np.outer(limits, [0, 1]), rtol=1e-7
    )
    b, w = grids.build_normal_grid(0.8)
    low, high = (5 * dose / (dose + np.exp(1 + b)) @ w for dose in (2, 8))
    assert_allclose(reply["contrast"]["ratio"]["estimate"], high / low, rtol=2e-8)
    assert reply["rows"]["variance"][0] == 0


def test_a_random_lag_has_a_kink():
    formula = "DV ~ pk1(ka = ka, cl = cl, v = v, lag = exp(llag)) ~ (llag | ID)"
    parameters = {"ka": 1.5, "cl": 3, "v": 30, "llag": 0, "sd(llag|ID)": 0.5, "sd(residual)": 0.2}
    times, covariance = np.array([0.05, 0.6, 1, 3]), build_covariance(parameters, 0.001)

    def compute_moment(p, power=1):
        """Gauss-Legendre up to the kink, past which nothing has been absorbed."""
        x, w = special.roots_legendre(200)
        u = (np.log(times)[:, None] - p["llag"]) / p["sd(llag|ID)"] - 7 * (1 + x)
        m = compute_oral_concentration(
            times[:, None] - np.exp(p["llag"] + p["sd(llag|ID)"] * u), p["ka"], p["cl"], p["v"]
        )
        return 7 * (m**power * stats.norm.pdf(u)) @ w

    result = predict_rows(build_dosing_columns(times), formula, "gaussian", parameters, parameter_covariance=covariance)
    assert_allclose(result["marginal"], compute_moment(parameters), rtol=1e-8)
    assert_allclose(
        result["variance"], 0.04 + compute_moment(parameters, 2) - compute_moment(parameters) ** 2, rtol=1e-8
    )
    assert_allclose(result["standard_error"], compute_delta_errors(compute_moment, parameters, covariance), rtol=1e-5)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-8])
@pytest.mark.parametrize("clearance_sd", [0, 0.2])
def test_each_bolus_with_a_random_lag_is_a_discontinuity(clearance_sd, tolerance):
    times, (x, w), (b, v) = (
        np.array([12.1, 12.3, 13]),
        special.roots_legendre(100),
        grids.build_normal_grid(clearance_sd, 0.5, 7),
    )
    columns = {"TIME": [0, 12, *times], "AMT": [100, 100, 0, 0, 0]}
    formula = f"DV ~ pk1(cl = exp(lcl), v = 10, lag = exp(llag)) ~ (llag{' + lcl' * bool(clearance_sd)} || ID)"
    parameters = {"lcl": 1.6, "llag": 0, "sd(llag|ID)": 0.5, "sd(residual)": 1} | (
        {"sd(lcl|ID)": clearance_sd} if clearance_sd else {}
    )
    result = predict_rows(columns, formula, "gaussian", parameters, integration=Integration(tolerance=tolerance))
    elapsed = np.array([times, times - 12])[..., None]
    u = 2 * np.log(elapsed) - 7 * (1 + x)
    m = 10 * np.exp(-(elapsed - np.exp(0.5 * u))[..., None] * np.exp(1.6 + b) / 10) @ v
    assert_allclose(result["marginal"], 7 * (m * stats.norm.pdf(u)).sum(axis=0) @ w, rtol=tolerance)


OCCASIONS = "DV ~ pk1(cl = exp(lcl) * WT, v = v) ~ (lcl | ID/OCC)"
BY_OCCASION = {"lcl": 0, "v": 10, "sd(lcl|ID)": 0.3, "sd(lcl|ID:OCC)": 0.2, "sd(residual)": 0.5}


def build_occasion_grid():
    u, w = special.roots_hermitenorm(40)
    b, first, second = (node.ravel() for node in np.meshgrid(0.3 * u, 0.2 * u, 0.2 * u, indexing="ij"))
    return np.exp(b + first) / 10, np.exp(b + second) / 10, np.einsum("a,b,c", w, w, w).ravel() / w.sum() ** 3


def test_drug_carries_over_occasions_and_changing_covariates():
    columns = {"TIME": [0, 2, 4, 6, 8, 9], "AMT": [100, 0, 0, 50, 0, 0], "WT": [1, 1, 2, 2, 1, 1]}
    columns |= {"ID": [1] * 6, "OCC": [1, 1, 1, 1, 2, 2]}
    k1, k2, w = build_occasion_grid()
    remaining = 10 * np.exp(-10 * k1) + 5
    m = np.array([10 * np.exp(-2 * k1), 10 * np.exp(-6 * k1), remaining * np.exp(-2 * k2), remaining * np.exp(-3 * k2)])
    assert_allclose(predict_rows(columns, OCCASIONS, "gaussian", BY_OCCASION)["marginal"], m @ w, rtol=1e-6)
    result = run_dependence(columns, OCCASIONS, "gaussian", BY_OCCASION)
    assert_allclose(result["between"], np.cov(m, aweights=w, ddof=0), atol=2e-5)
    assert_allclose(result["within"], 0.25 * np.eye(4))


@pytest.mark.parametrize("rules", ["nonmem", "nlmixr2"])
@pytest.mark.parametrize("seed", range(6))
def test_omitting_other_samples_changes_no_concentration(seed, rules):
    """The reference is the likelihood's fitted values, whose recurrence includes every row."""
    rng, n = np.random.default_rng(seed), 30
    evid = rng.choice([0, 1, 2, 3, 4], n, p=[0.55, 0.3, 0.05, 0.05, 0.05])
    dose = np.isin(evid, [1, 4])
    columns = {"ID": np.arange(n) // 15, "TIME": np.cumsum(rng.integers(0, 5, n)), "EVID": evid, "DV": np.ones(n)}
    columns |= {"WT": 1 + np.cumsum(rng.random(n) < 0.2) % 3, "AMT": 100 * dose, "II": 6 * dose}
    columns |= {name: size * dose * (rng.random(n) < 0.3) for name, size in (("ADDL", 3), ("SS", 1), ("RATE", 40))}
    formula = "DV ~ pk2(ka = 1, cl = exp(lcl) * WT, v = 10, q = 2, v2 = 20, lag = WT / 2, f = 1 / WT) ~ (lcl | ID)"
    request = columns, formula, "gaussian", {"lcl": 0, "sd(lcl|ID)": 0, "sd(residual)": 1}
    model = {"dosing_rules": rules}
    fitted = run_analysis(evaluate_likelihood, *request, model=model, output=Output(fitted=True))["fitted"]
    predicted = predict_rows(*request, model=model)
    result = {name: column[evid[predicted["row"] - 1] == 0] for name, column in predicted.items()}  # without EVID 2
    assert_array_equal(result["row"], fitted["row"])
    assert_allclose(result["typical"], fitted["typical"], rtol=1e-11)
    assert_allclose(result["marginal"], fitted["typical"], rtol=1e-8)


def test_a_history_of_one_dose_predicts_another():
    history = build_table(ID=[1] * 3, OCC=[1] * 3, WT=[1] * 3, TIME=[0, 2, 8], AMT=[100, 0, 0], DV=[None, 7.5, 3.1])
    columns = {"ID": [1, 1, 1, 2, 2], "OCC": [1, 1, 2, 1, 1], "WT": [1] * 5, "TIME": [0, 3, 5, 0, 3]}
    reply = run_analysis(
        compute_predictions, columns | {"AMT": [50, 0, 0, 50, 0]}, OCCASIONS, "gaussian", BY_OCCASION, history=history
    )
    k1, k2, w = build_occasion_grid()
    w = w * stats.norm.pdf(7.5, 10 * np.exp(-2 * k1), 0.5) * stats.norm.pdf(3.1, 10 * np.exp(-8 * k1), 0.5)
    expected = 5 * np.exp([-3 * k1, -3 * k1 - 2 * k2]) @ w / w.sum()
    assert_allclose(reply["rows"]["given_history"], [*expected, reply["rows"]["marginal"][2]], rtol=2e-5)


def test_correlated_proportional_errors():
    model = {"residual_error": "proportional", "residual_correlation": {"structure": "ar1", "time": "TIME"}}
    result = run_dependence(
        build_dosing_columns(TIMES[:4]), ORAL, "gaussian", THETA | {"cv(residual)": 0.2, "cor(residual)": 0.7}, model
    )
    m, w = build_oral_grid(THETA, TIMES[:4])
    assert_allclose(result["within"], 0.04 * (m * w) @ m.T * 0.7 ** np.abs(TIMES[:4, None] - TIMES[:4]), rtol=2e-5)
    assert_allclose(result["between"], np.cov(m, aweights=w, ddof=0), atol=3e-5)
    assert [finding.code for finding in result["findings"]] == ["no_variance"]


def test_six_effects_are_sampled():
    names = "abcdef"
    parameters = dict.fromkeys(names, 0.1) | {f"sd({name}|id)": 0.2 for name in names} | {"shape(residual)": 5}
    result = predict_rows(
        {"t": [1]}, f"y ~ t * exp({' + '.join(names)}) ~ ({' + '.join(names)} || id)", "gamma", parameters
    )
    assert_allclose(result["marginal"], np.exp(0.72), rtol=1e-3)
    assert_allclose(result["variance"], np.exp(1.44) * (1.2 * np.exp(0.24) - 1), rtol=1e-3)


@pytest.mark.parametrize(
    ("mean", "name", "reason"),
    [
        ("t / b", "normal", "divides by 0"),
        ("t / (t + b)^2", "normal", "divides by 0"),
        ("t * exp(exp(b / 9))", "normal", "grows faster"),
        ("t * exp(b * b)", "normal", "grows faster"),
        ("t * exp(b)", "student_t", "grows faster"),
        ("t * b^3", "student_t", "grows faster"),
        ("t * exp(-2 * b)", "gamma", "grows faster"),
        ("t * log(b)", "normal", "undefined"),
        ("t * sqrt(b + 2.5)", "normal", "undefined"),
    ],
)
def test_moments_that_do_not_exist(mean, name, reason):
    spec, effect_parameters, _ = build_distribution(name, term="b")
    parameters = {"b": 1, "sd(residual)": 1} | effect_parameters
    with assert_raises_error("integral_diverges", "row 1", reason):
        predict_rows({"t": [2]}, f"y ~ {mean} ~ (b | id)", "gaussian", parameters, {"random_effects": {"id": spec}})


def test_a_removable_singularity_is_not_a_pole():
    formula = "y ~ exp(a) / (exp(a) - k) * (exp(-k * t) - exp(-exp(a) * t)) ~ (a | id)"
    result = predict_rows({"t": [2]}, formula, "gaussian", {"a": 0, "k": 0.7, "sd(a|id)": 0.5, "sd(residual)": 1})
    b, w = grids.build_normal_grid(0.5)
    assert_allclose(result["marginal"], compute_oral_concentration(2, np.exp(b), 0.7, 1, 1) @ w, rtol=1e-8)
