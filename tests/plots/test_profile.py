import numpy as np
from scipy.special import expit

from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.plots.options import ProfileOptions
from marglik.plots.profile import compute_profile
from marglik.tables.inline import read_columns, read_csv


def test_the_curves_match_a_dense_grid_and_the_laplace_formula():
    table, spec = read_columns({"id": [1, 1, 1], "y": [1, 0, 1]}), ModelSpec(formula="y ~ (1 | id)", family="binomial")
    options = ProfileOptions(minimum=1, maximum=4, n_points=4)
    found = compute_profile(table, spec, {"(Intercept)": 0.5, "sd(1|id)": 2}, options, Integration())
    u = np.linspace(-9, 9, 400_001)
    for sd, exact, laplace in zip([1, 2, 3, 4], found.exact, found.laplace, strict=True):
        p = expit(0.5 + sd * u)
        joint = p**2 * (1 - p) * np.exp(-(u**2) / 2)
        mode = joint.argmax()
        assert abs(exact - np.log(np.trapezoid(joint, u) / np.sqrt(2 * np.pi))) < 1e-8
        assert abs(laplace - np.log(joint[mode] / np.sqrt(1 + 3 * sd**2 * p[mode] * (1 - p[mode])))) < 1e-4


def test_refitting_raises_the_curve_except_at_the_maximum(ecg):
    arguments = read_csv(ecg["data"]["csv"]), ModelSpec(**ecg["model"]), ecg["parameters"]
    span = {"minimum": 3.9432, "maximum": 5.9432, "n_points": 3}
    held, refitted = (
        compute_profile(*arguments, ProfileOptions(refit=refit, **span), Integration()) for refit in (False, True)
    )
    np.testing.assert_allclose([held.exact[1], refitted.exact[1]], -68.13017, atol=1e-5)
    assert (refitted.exact[[0, 2]] > held.exact[[0, 2]] + 0.05).all() and refitted.exact.argmax() == 1


def test_points_without_a_value_are_counted(draw_plot_texts, get_plot_error, ecg):
    found = " ".join(draw_plot_texts("profile", ecg | {"minimum": -1, "maximum": 3, "n_points": 5}))
    assert "The exact curve lacks 1 of 5 points (invalid parameters)." in found
    assert get_plot_error("profile", ecg | {"minimum": -2, "maximum": -1}) == ("invalid_parameters", "/minimum")
    assert get_plot_error("profile", ecg | {"parameter": "dose"}) == ("invalid_parameters", "/parameter")
    assert get_plot_error("profile", ecg | {"integration": {"method": "laplace"}})[0] == "unsupported_model"


def test_an_sd_of_0_and_a_discrete_distribution_have_profiles(draw_plot_texts, ecg):
    ecg["parameters"]["sd(1|id)"] = 0
    assert {"Exact", "Laplace", "sd(1|id)"} <= set(draw_plot_texts("profile", ecg))
    del ecg["parameters"]["sd(1|id)"]
    ecg["model"]["random_effects"] = {"id": {"distribution": "discrete", "points": [0, 6], "probabilities": [0.7, 0.3]}}
    found = draw_plot_texts("profile", ecg)
    assert "Exact" in found and "Laplace" not in found
