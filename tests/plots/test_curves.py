import numpy as np
import pytest
from scipy.special import expit, ndtr, ndtri

from marglik.analysis.options import ParameterCovariance
from marglik.language.spec import ModelSpec
from marglik.plots.curves.panels import compute_curves
from marglik.plots.options import CurvesOptions
from marglik.tables.inline import read_columns

TABLE = {
    "id": [1, 1, 2, 2, 3, 3, 4, 4],
    "x": [0, 2, 0, 2, 0, 1, 0, 2],
    "arm": list("aaaabbbb"),
    "y": [0, 1, 1, 1, 0, 0, 1, 0],
    "w": [3, 3, 1, 1, 1, 1, 1, 1],
}
FIXED = {"(Intercept)": -1, "x": 0.8, "armb": 0.5}
PARAMETERS = FIXED | {"sd(1|id)": 1.5}
QUARTILES = ndtri([0.25, 0.5, 0.75])[:, None]


def build_curves(model=(), parameters=PARAMETERS, table=TABLE, covariance=None, **options):
    spec = ModelSpec(**{"formula": "y ~ x + arm + (1 | id)", "family": "binomial"} | dict(model))
    return compute_curves(read_columns(table), spec, parameters, CurvesOptions(**{"n_curves": 3} | options), covariance)


def test_probit_curves_are_their_closed_forms():
    plotted = build_curves({"link": "probit"}, at={"ARM": "b"}, minimum=-2)
    (panel,), eta = plotted.panels, -0.5 + 0.8 * plotted.x
    assert (plotted.along.name, plotted.x[0], plotted.x[-1], plotted.notes) == ("x", -2, 2, ["At arm = b."])
    np.testing.assert_allclose(panel.marginal, ndtr(eta / np.sqrt(1 + 1.5**2)))
    np.testing.assert_allclose(panel.typical, ndtr(eta))
    np.testing.assert_allclose(np.sort(panel.subjects, axis=0), ndtr(eta + 1.5 * QUARTILES))


def test_a_marginalized_model_has_its_subjects_around_the_conditional_curve():
    plotted = build_curves({"link": "probit", "marginalized": True})
    eta = -1 + 0.8 * plotted.x
    np.testing.assert_allclose(plotted.panels[0].marginal, ndtr(eta))
    expected = ndtr(eta * np.sqrt(1 + 1.5**2) + 1.5 * QUARTILES)
    np.testing.assert_allclose(np.sort(plotted.panels[0].subjects, axis=0), expected)


def test_a_discrete_distribution_has_subjects_at_its_points():
    distribution = {"id": {"distribution": "discrete", "points": [[-1], [2]], "probabilities": [0.6, 0.4]}}
    plotted = build_curves({"random_effects": distribution}, FIXED)
    expected = expit(-1 + 0.8 * plotted.x + np.array([[-1], [-1], [2]]))
    np.testing.assert_allclose(np.sort(plotted.panels[0].subjects, axis=0), expected)


def test_subject_curves_have_the_variance_of_slopes_and_inner_groups():
    model = {"formula": "y ~ x + arm + (1 + x | id) + (1 | id:x)", "family": "gaussian"}
    more = {"sd(x|id)": 1, "cor(1,x|id)": -0.6, "sd(1|id:x)": 0.5, "sd(residual)": 1}
    plotted = build_curves(model, PARAMETERS | more, n_curves=100)
    expected = np.sqrt(1.5**2 - 1.8 * plotted.x + plotted.x**2 + 0.25)
    np.testing.assert_allclose(plotted.panels[0].subjects.std(axis=0), expected, rtol=0.15)


def test_each_sd_has_its_panel_and_the_band_is_the_delta_methods():
    covariance = ParameterCovariance(names=["(Intercept)"], values=[[0.04]])
    plotted = build_curves({"family": "poisson"}, covariance=covariance, vary={"values": [0, 2]})
    assert [panel.heading for panel in plotted.panels] == ["sd(1|id) = 0", "sd(1|id) = 2"]
    for panel, sd in zip(plotted.panels, (0, 2), strict=True):
        log_mean = -1 + 0.8 * plotted.x + sd**2 / 2
        np.testing.assert_allclose(panel.marginal, np.exp(log_mean))
        np.testing.assert_allclose(panel.band, np.exp(log_mean + 0.2 * ndtri([[0.025], [0.975]])))
    assert "as known" in plotted.notes[-1]


def test_observed_means_are_weighted_and_those_of_the_panel():
    a, b = build_curves({"subject_weights": "w"}, by="arm", observed=True).panels
    assert (a.observed.x.tolist(), a.observed.y.tolist()) == ([0, 2], [0.25, 1])
    assert (b.observed.x.tolist(), b.observed.y.tolist()) == ([0, 1, 2], [0.5, 0, 0])


def test_a_factor_can_be_the_axis_and_a_table_needs_no_response():
    plotted = build_curves(table={name: TABLE[name] for name in ("x", "arm")}, along="arm", at={"x": 1})
    assert plotted.along.levels == ["a", "b"]
    np.testing.assert_allclose(plotted.panels[0].typical, expit([-0.2, 0.3]))


DOSING = {
    "ID": [1, 1, 1, 2, 2, 3, 3],
    "TIME": [0, 5, 30, 0, 6, 0, 7],
    "AMT": [100, 0, 0, 50, 0, 100, 0],
    "ADDL": [2, 0, 0, 0, 0, 2, 0],
    "II": [12, 0, 0, 0, 0, 12, 0],
    "DV": [None, 6, 9, None, 3, None, 5],
}
BOLUS = {"formula": "DV ~ pk1(cl = exp(a), v = exp(b)) / exp(c) ~ (c | ID)", "family": "gaussian"}
KINETICS = {"a": 0, "b": np.log(10), "c": 0, "sd(c|ID)": 0.5, "sd(residual)": 1}


def test_concentrations_follow_a_subjects_doses():
    plotted = build_curves(BOLUS, KINETICS, DOSING, observed=True)
    (panel,), since = plotted.panels, plotted.x - np.array([[0], [12], [24]])
    typical = (10 * np.exp(-0.1 * since) * (since > 0)).sum(axis=0)
    np.testing.assert_allclose(panel.typical, typical)
    np.testing.assert_allclose(panel.marginal, typical * np.exp(0.125), rtol=1e-3)
    np.testing.assert_allclose(np.sort(panel.subjects, axis=0), typical * np.exp(0.5 * QUARTILES))
    assert 12 in plotted.x and ((plotted.x > 12) & (plotted.x < 12.01)).any()  # both sides of a jump
    assert panel.observed.y.tolist() == [6, 9, 5]  # subject 2 has different doses
    other = build_curves(BOLUS, KINETICS, DOSING, doses_of=2)
    np.testing.assert_allclose(other.panels[0].typical, 5 * np.exp(-0.1 * other.x))


def test_an_infusion_is_drawn_at_its_peak():
    plotted = build_curves(BOLUS, KINETICS, DOSING | {"RATE": [0, 0, 0, 20, 0, 0, 0]}, doses_of=2)
    assert plotted.panels[0].typical.max() == pytest.approx(20 * -np.expm1(-0.25))


@pytest.mark.parametrize(
    ("model", "parameters", "options", "expected"),
    [
        ({"formula": "y ~ x + arm"}, FIXED, {}, "Probability of y = 1"),
        ({"formula": "cbind(y, w) ~ x + arm + (1 | id)"}, PARAMETERS, {"log_scale": True}, "Probability of y"),
        ({"formula": "y ~ x + arm + offset(log(w)) + (1 | id)", "family": "poisson"}, PARAMETERS, {}, "Mean of y"),
        ({"family": "gaussian", "censoring": "y"}, PARAMETERS | {"sd(residual)": 1}, {}, "Below this value"),
        ({"family": "ordinal"}, {"x": 1, "armb": 0, "threshold(1)": 0, "sd(1|id)": 1}, {}, "Mean category of y"),
        (
            {"formula": "y ~ factor(x) + (1 | id)"},
            dict.fromkeys(["(Intercept)", "factor(x)1", "factor(x)2", "sd(1|id)"], 1),
            {},
            "x",
        ),
        (
            {"formula": 'y ~ I(arm == "b") + (1 | id)'},
            dict.fromkeys(["(Intercept)", 'I(arm == "b")TRUE', "sd(1|id)"], 1),
            {},
            "b",
        ),
        (
            {"formula": "y ~ a * exp(k * x) ~ (a | id)", "family": "gaussian"},
            {"a": 1, "k": -1, "sd(a|id)": 1, "sd(residual)": 1},
            {"n_curves": 0},
            "Observed",
        ),
    ],
)
def test_other_models_are_drawn(draw_plot_texts, model, parameters, options, expected):
    model = {"formula": "y ~ x + arm + (1 | id)", "family": "binomial"} | model
    request = {"data": {"columns": TABLE}, "model": model, "parameters": parameters, "observed": True}
    assert expected in draw_plot_texts("curves", request | options)


def test_concentrations_that_start_at_0_have_a_log_axis(draw_plot_texts):
    model = {"formula": "DV ~ pk1(cl = exp(a), v = exp(b), ka = 1, lag = 1) / exp(c) ~ (c | ID)", "family": "lognormal"}
    request = {"data": {"columns": DOSING}, "model": model, "parameters": KINETICS, "log_scale": True}
    plotted = draw_plot_texts("curves", request)
    assert "10" in plotted and "Values of 0 or less are not shown." in " ".join(plotted)


@pytest.mark.parametrize(
    ("options", "code", "pointer"),
    [
        ({"along": "sequence"}, "invalid_request", "/along"),
        ({"along": "period", "by": "period"}, "invalid_request", "/by"),
        ({"at": {"period": "late"}}, "invalid_data", "/at"),
        ({"minimum": 3}, "invalid_request", "/minimum"),
        ({"vary": {"values": [-1]}}, "invalid_parameters", "/vary/values"),
        ({"vary": {"values": [1], "parameter": "sd"}}, "invalid_parameters", "/vary/parameter"),
        ({"vary": {"values": [1] * 7}}, "invalid_request", "/vary/values"),
        ({"n_curves": 10**6}, "invalid_request", "/n_curves"),
        ({"width": 10**6}, "invalid_request", "/width"),
        ({"doses_of": 1}, "invalid_request", "/doses_of"),
        ({"parameters": {"treatment": 1}}, "invalid_parameters", "/parameters"),
    ],
)
def test_a_bad_option_is_refused_at_its_field(get_plot_error, ecg, options, code, pointer):
    assert get_plot_error("curves", ecg | options) == (code, pointer)
