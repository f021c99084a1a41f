import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from marglik.quadrature.expectations.logistic_normal import RELATIVE_ERROR, compute_lower_tail
from marglik.quadrature.expectations.logistic_patches import ABSOLUTE_ERROR, compute_marginal_logit


def build_grid(mean, sd):
    """Return the log integrand and the logistic function on a uniform grid."""
    step = min(0.25, 0.25 / (sd + 1e-12))
    u = np.arange(-round(12 / step), round((12 + min(sd, -mean / (sd + 1e-12))) / step)) * step
    return special.log_expit(mean + sd * u) - u * u / 2 + np.log(step / np.sqrt(2 * np.pi)), special.expit(
        mean + sd * u
    )


def test_the_stated_error_holds_for_every_mean_and_variance():
    rng = np.random.default_rng(0)
    means, sds = -(10 ** rng.uniform(-3, 3.3, 1500)), 10 ** rng.uniform(-4, 2.3, 1500)
    means[:500] = -(sds[:500] ** 2) * rng.choice([0.5, 1, 2, 7], 500)  # where a term changes its form
    expected = np.array([special.logsumexp(build_grid(*pair)[0]) for pair in zip(means, sds, strict=True)])
    assert (np.abs(compute_lower_tail(means, sds**2)[0] - expected) <= RELATIVE_ERROR + 1e-15 * np.abs(expected)).all()


@pytest.mark.parametrize("sd", [0, 0.01, 1, 30])
@pytest.mark.parametrize("mean", [0, -0.2, -5, -80])
def test_derivatives(mean, sd):
    logs, p = build_grid(mean, sd)
    ratios = (1 - p) * np.array([p**0, 1 - 2 * p, 1 - 6 * p * (1 - p), (1 - 2 * p) * (1 - 12 * p * (1 - p))])
    assert_allclose(compute_lower_tail(np.array([mean]), sd**2, 4)[1:, 0], ratios @ special.softmax(logs), atol=1e-8)


def test_extreme_means_and_variances():
    assert_allclose(np.exp(compute_lower_tail(np.zeros(3), np.array([0, 4, 1e300]))[0]), 0.5, rtol=2e-15)
    assert_allclose(compute_lower_tail(np.array([-1e250]), 0.0)[0], -1e250)


def test_the_patches_agree_with_the_series_inside_at_their_edges_and_beyond():
    rng = np.random.default_rng(1)
    means = np.r_[rng.uniform(-18, 18, 200_000), rng.integers(-90, 90, 50_000) / 5]
    sds = np.r_[rng.uniform(0, 9, 200_000), rng.integers(0, 90, 50_000) / 10]
    log_tail = compute_lower_tail(-np.abs(means), sds**2, 2)[0]
    expected = np.sign(means) * (np.log1p(-np.exp(log_tail)) - log_tail)
    assert np.abs(compute_marginal_logit(means, sds**2) - expected).max() < 0.7 * ABSOLUTE_ERROR
