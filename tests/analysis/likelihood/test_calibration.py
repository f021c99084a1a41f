"""A slice of the calibration study, and checks on its references."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import densities, grids, study
from benchmarks.calibration.kinds import KINDS
from benchmarks.calibration.references import compute_reference
from tests.analysis.likelihood.simulated_requests import simulate_subject


@pytest.mark.parametrize("kind", KINDS)
def test_a_slice_is_within_tolerance_and_covered(kind):
    for index in range(2 + KINDS[kind][1] // 90):
        comparison = study.check_subject(kind, index)
        assert comparison.has_usable_reference and comparison.is_covered and not comparison.exceeds_tolerance, (
            comparison
        )


# (kind, seed): indices. Steep edges, skew, distant modes, and modes beyond a region of zero density.
HARD = {
    ("two wide effects", study.SEED): [47],
    ("two wide effects", 1): [130, 139, 188, 223, 614],
    ("singular covariance", 1): [59, 238],
    ("proportional or combined error", 1): [58, 219, 309],
    ("two effects, not log-concave", 2): [0],
    ("two effects, not log-concave", 77): [761, 3916],
    ("flip-flop", 11): [19],
    ("flip-flop", 77): [1844, 4436, 5121, 6517],
    ("proportional or combined error", 101): [247, 701, 2946],
    ("gaussian, log link", 101): [1065, 1275, 3178],
    ("mean with several roots", 2): [6],
    ("mean with several roots", 101): [1599],
    ("random lag", 2): [79],
    ("two effects", 2): [14],
    ("t effect", 5): [18],
    ("quasi-Monte Carlo, 1 or 2 effects", study.SEED): [5, 25, 47, 55],
    ("4 to 12 effects", study.SEED): [28],
}


@pytest.mark.parametrize(("kind", "seed", "index"), [(*key, index) for key in HARD for index in HARD[key]])
def test_hard_subjects(kind, seed, index):
    comparison = study.check_subject(kind, index, seed)
    assert comparison.has_usable_reference and not comparison.exceeds_tolerance, comparison


def test_the_study_fails_a_wrong_value_a_low_estimate_and_an_error():
    right = study.CalibrationResult(0, error=1e-10, estimate=1e-9, tolerance=1e-8, reference_error=1e-13)
    assert study.has_passed({"kind": [right]})
    for wrong in (replace(right, error=2e-8), replace(right, estimate=1e-11), study.CalibrationResult(0, "refused")):
        assert not study.has_passed({"kind": [right] * 10 + [wrong]})
    assert "| kind | 2 | 0 | 0 | 1 | 50.0% |" in study.format_table({"kind": [right, replace(right, error=2e-8)]})


@pytest.mark.parametrize(("d", "nested"), [(1, False), (2, False), (3, False), (1, True)])
def test_references_reproduce_the_linear_model(d, nested):
    subject = simulate_subject("gaussian", "identity", d=d, nested=nested)
    covariance = (
        subject.build_effect_design() @ subject.build_covariance() @ subject.build_effect_design().T
        + subject.parameters["sd(residual)"] ** 2 * np.eye(6)
    )
    if nested:
        covariance += 0.8**2 * np.equal.outer(*[subject.columns["visit"]] * 2)
    exact = stats.multivariate_normal(subject.compute_fixed_predictor().astype(float), covariance).logpdf(
        subject.columns["y"]
    )
    value, error = compute_reference(subject)
    assert abs(value - exact) < error + 1e-13 < 1e-10


def test_panels_find_a_narrow_second_mode():
    def log_f(_, t):
        return np.logaddexp(stats.norm.logpdf(t, -2, 0.01), stats.norm.logpdf(t, 3.21, 3e-3)), 0 * t

    value, error = grids.integrate_panels(log_f, np.linspace(-8, 8, 5)[None], 1e-12)
    assert abs(value[0] - np.log(2)) <= error[0] < 1e-10


@pytest.mark.parametrize(
    ("family", "link", "distribution"),
    [
        ("poisson", "log", lambda y, eta, _: stats.poisson.logpmf(y, np.exp(eta))),
        ("binomial", "cloglog", lambda y, eta, _: stats.bernoulli.logpmf(y, stats.gumbel_l.cdf(eta))),
        ("negative_binomial", "log", lambda y, eta, k: stats.nbinom.logpmf(y, k, k / (k + np.exp(eta)))),
        ("gamma", "log", lambda y, eta, k: stats.gamma.logpdf(y, k, scale=np.exp(eta) / k)),
        ("beta", "logit", lambda y, eta, k: stats.beta.logpdf(y, *k * stats.logistic.cdf([eta, -eta]))),
        ("lognormal", "log", lambda y, eta, k: stats.lognorm.logpdf(y, k, scale=np.exp(eta))),
    ],
)
def test_reference_densities_are_scipys(family, link, distribution):
    subject = simulate_subject(family, link)
    shape = next((value for name, value in subject.parameters.items() if "residual" in name), None)
    result = densities.compute_log_densities(
        subject.model, subject.parameters, subject.columns, subject.compute_fixed_predictor()
    )
    assert result.astype(float) == pytest.approx(
        distribution(subject.columns["y"], subject.compute_fixed_predictor().astype(float), shape), abs=1e-12
    )
