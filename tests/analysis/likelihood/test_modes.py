"""Effects under a sine. Given the one inside it the model is linear, which leaves a dense line for a reference."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from tests.analysis.likelihood.simulated_requests import request_likelihood
from tests.errors import assert_raises_error

NAMES = ("a", "c", "sd(residual)", "sd(a|id)", "sd(c|id)", "cor(a,c|id)")
SUBJECTS = {
    "a thin ridge that bends": ((1.6208, 2.0734, 0.0418, 0.8282, 1.8243, 0.7375), [5.2943], [0.5352]),
    "a heavy mode among many": ((0.4159, -0.4947, 0.236, 2.0762, 2.0283, -0.3554), [4.459, 6.7924], [1.9622, 0.808]),
    "a slight mode among many": ((1.2866, 0.703, 0.1789, 2.1127, 1.2173, -0.2541), [3.7147, -0.7518], [0.6463, 1.157]),
}


@pytest.mark.parametrize(("values", "y", "time"), SUBJECTS.values(), ids=SUBJECTS)
def test_every_mode_is_integrated(values, y, time):
    a, c, sd, sd_a, sd_c, cor = values
    u, step = np.linspace(-10, 10, 40_001, retstep=True)
    means = 3 * np.sin(np.outer(a + sd_a * u, time)) + (c + sd_c * cor * u)[:, None]
    given_a = stats.multivariate_normal(cov=sd**2 * np.eye(len(y)) + sd_c**2 * (1 - cor**2))
    exact = logsumexp(given_a.logpdf(y - means) + stats.norm.logpdf(u)) + np.log(step)

    model = {"formula": "y ~ 3 * sin(a * time) + c ~ (a + c | id)", "family": "gaussian"}
    response = request_likelihood(
        {"id": [1] * len(y), "y": y, "time": time}, model, dict(zip(NAMES, values, strict=True))
    )
    assert response["log_likelihood"] == pytest.approx(exact, abs=1e-6)


def request_one_effect(a, c, sd, sd_a, y, time):
    model = {"formula": "y ~ 3 * sin(a * time) + c ~ (a | id)", "family": "gaussian"}
    return request_likelihood(
        {"id": [1] * len(y), "y": y, "time": time}, model, dict(zip(NAMES, (a, c, sd, sd_a), strict=False))
    )


@pytest.mark.parametrize(
    ("a", "c", "sd", "sd_a", "y", "time"),
    [
        (-0.4976, -0.921, 0.0361, 1.3969, [2.0344, -2.1378], [21.6467, 1.9714]),
        (0.5439, 0.2175, 0.0624, 1.8501, [-1.2071, 2.2713], [14.4096, 12.8592]),  # about one period to a scan's step
    ],
)
def test_a_sine_that_is_faster_than_the_first_scan(a, c, sd, sd_a, y, time):
    u, step = np.linspace(-10, 10, 400_001, retstep=True)
    rows = stats.norm.logpdf(y, 3 * np.sin(np.outer(a + sd_a * u, time)) + c, sd)
    exact = logsumexp(rows.sum(axis=1) + stats.norm.logpdf(u)) + np.log(step)
    assert request_one_effect(a, c, sd, sd_a, y, time)["log_likelihood"] == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize(
    "subject",
    [
        (0.1872, -1.1463, 0.0379, 1.757, [-3.7036, -3.7264], [14.8269, 14.873]),
        (-0.3779, 1.3283, 0.9629, 1.1989, [-1.6462, -2.8161], [20.8595, 21.2449]),  # the first scan sees just one
    ],
)
def test_too_many_modes_are_refused(subject):
    with assert_raises_error("tolerance_not_met", "subject 1"):
        request_one_effect(*subject)
