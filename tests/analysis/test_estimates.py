import numpy as np
from pytest import approx

from marglik.analysis.estimates import SmallSampleCorrection, build_estimate_fields


def test_each_interval_is_symmetric_on_its_scale():
    covariance = np.diag([4.0, 1.0, 0.09, np.nan])
    scales = {"sd": "log", "cor": "fisher", "edge": "none"}
    fields = build_estimate_fields(
        ["b", "sd", "cor", "edge"], np.array([1, 2, 0.5, 0]), covariance, 0.95, scales=scales
    )
    assert fields["parameters"] == {"b": 1, "sd": 2, "cor": 0.5, "edge": 0}
    assert fields["standard_errors"] == approx({"b": 2, "sd": 1, "cor": 0.3})
    z = 1.959963984540054
    assert fields["upper"] == approx({"b": 1 + 2 * z, "sd": 2 * np.exp(z / 2), "cor": np.tanh(np.log(3) / 2 + 0.4 * z)})
    assert fields["lower"]["sd"] * fields["upper"]["sd"] == approx(4)
    assert fields["parameter_covariance"]["names"] == ["b", "sd", "cor"]


def test_one_degree_of_freedom_gives_cauchy_limits():
    fields = build_estimate_fields(["b"], np.zeros(1), np.eye(1), 0.9, correction=SmallSampleCorrection(np.ones(1)))
    assert fields["upper"]["b"] == approx(np.tan(0.45 * np.pi))


def test_an_infinite_limit_is_omitted():
    fields = build_estimate_fields(["sd"], np.array([1e-6]), np.eye(1), 0.95, scales={"sd": "log"})
    assert (fields["lower"], fields["upper"]) == ({"sd": 0}, {})
