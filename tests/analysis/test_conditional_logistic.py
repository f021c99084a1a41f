import tracemalloc
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

from marglik.analysis.conditional_logistic import fit_conditional_logistic
from marglik.errors import MarglikError
from marglik.language.spec import ModelSpec
from tests.analysis.gee.reference import build_table

ECG = pd.read_csv(Path(__file__).parents[2] / "examples/ecg.csv")


def fit_model(data, formula="y ~ a + b + (1 | id)", **model):
    spec = ModelSpec(formula=formula, **{"family": "binomial"} | model)
    return fit_conditional_logistic(build_table(data), spec, confidence=0.95)


def flatten_estimates(reply):
    return [*reply["parameters"].values(), *reply["standard_errors"].values(), reply["log_likelihood"]]


def simulate_clusters(clusters, rows, slope=1.0, trials=1):
    rng = np.random.default_rng(0)
    id_, (a, b, o) = rng.integers(clusters, size=rows), rng.normal(size=(3, rows))
    n = rng.integers(0, trials + 1, rows) if trials > 1 else 1
    y = rng.binomial(n, special.expit(slope * a - b / 2 + rng.normal(size=clusters)[id_]))
    return pd.DataFrame({"id": id_, "a": a, "b": b, "o": o, "n": n, "y": y})


def test_discordant_pairs():
    reply = fit_model(ECG, "response ~ treatment + (1 | id)")
    assert_allclose(flatten_estimates(reply), [np.log(5), np.sqrt(0.6), 10 * np.log(5 / 6) - 2 * np.log(6)], rtol=1e-9)
    assert (reply["n_informative"], reply["n_subjects"]) == (12, 67)


@pytest.mark.parametrize(("slope", "offset_scale"), [(1, 1), (8, 1), (1, 40)])
def test_matches_enumeration(slope, offset_scale):
    data = simulate_clusters(40, 240, slope).assign(o=lambda d: d.o * offset_scale)
    reply = fit_model(data, "y ~ a + b + offset(o) + (1 | id)")
    beta = np.array([*reply["parameters"].values(), 1])
    value = score = information = 0
    for _, rows in data.groupby("id"):
        x = rows[["a", "b", "o"]].to_numpy()
        sums = np.array([x[list(chosen)].sum(0) for chosen in combinations(range(len(x)), rows.y.sum())])
        sums -= rows.y.to_numpy() @ x
        probabilities = special.softmax(sums @ beta)
        value, score = value - special.logsumexp(sums @ beta), score - probabilities @ sums
        information += (sums - probabilities @ sums).T * probabilities @ (sums - probabilities @ sums)
    assert_allclose(score[:2], 0, atol=1e-9)
    assert_allclose(reply["log_likelihood"], value, rtol=1e-12)
    assert_allclose(reply["parameter_covariance"]["values"], np.linalg.inv(information[:2, :2]), rtol=1e-7)


def test_matches_statsmodels_in_larger_clusters():
    data = simulate_clusters(3, 360)
    reply, peer = fit_model(data), ConditionalLogit(data.y, data[["a", "b"]], groups=data.id)
    beta = np.array(flatten_estimates(reply)[:2])
    assert_allclose(peer.score(beta), 0, atol=1e-8)
    assert_allclose(reply["log_likelihood"], peer.loglike(beta), rtol=1e-12)
    assert_allclose(reply["parameter_covariance"]["values"], np.linalg.inv(-peer.hessian(beta)), rtol=1e-5)


@pytest.mark.parametrize("cells", [(3, 4, 1, 9), (900, 1100, 700, 1300), (30, 10**6, 9, 10**6)])
def test_a_two_by_two_table_is_noncentral_hypergeometric(cells):
    a, b, c, d = cells
    reply = fit_model({"id": [1, 1], "x": [1, 0], "s": [a, c], "f": [b, d]}, "cbind(s, f) ~ x + (1 | id)")
    counts = np.arange(a + c + 1)
    logs = stats.hypergeom.logpmf(counts, sum(cells), a + b, a + c) + reply["parameters"]["x"] * counts
    probabilities = special.softmax(logs)
    assert_allclose(probabilities @ counts, a, rtol=1e-8)
    assert_allclose(
        flatten_estimates(reply)[1:], [(probabilities @ (counts - a) ** 2) ** -0.5, np.log(probabilities[a])], rtol=1e-7
    )


def test_binomial_rows_equal_their_bernoulli_expansion():
    data = simulate_clusters(4, 40, trials=300)
    long = data.loc[data.index.repeat(data.n)]
    long = long.assign(y=(long.groupby(level=0).cumcount() < long.y).astype(int))
    expected = flatten_estimates(fit_model(long))
    expected[-1] += np.log(special.comb(data.n, data.y)).sum()
    assert_allclose(flatten_estimates(fit_model(data, "cbind(y, n - y) ~ a + b + (1 | id)")), expected, rtol=1e-8)


def test_a_weight_is_a_number_of_copies():
    data = simulate_clusters(30, 150).assign(w=lambda d: d.id % 3)
    copies = pd.concat([data[data.w > 0], data[data.w > 1].assign(id=lambda d: d.id + 100)])
    assert_allclose(
        flatten_estimates(fit_model(data, subject_weights="w")), flatten_estimates(fit_model(copies)), rtol=1e-9
    )


@pytest.mark.parametrize(
    ("terms", "model", "code", "mention"),
    [
        ("treatment + period", {}, "no_finite_estimate", "'treatment' and 'period'"),
        ("treatment + I(0.1 * id)", {}, "not_identified", "0.1 * id"),
        ("treatment + I(treatment + id)", {}, "not_identified", "collinear"),
        ("1", {}, "not_identified", "intercept"),
        ("treatment", {"link": "probit"}, "unsupported_model", "probit"),
        ("treatment", {"family": "poisson"}, "unsupported_model", "poisson"),
    ],
)
def test_refusals(terms, model, code, mention):
    with pytest.raises(MarglikError) as raised:
        fit_model(ECG, f"response ~ {terms} + (1 | id)", **model)
    assert raised.value.code == code
    assert mention in raised.value.detail


def test_separation_within_clusters_names_its_term():
    data = simulate_clusters(200, 3000)
    with pytest.raises(MarglikError, match="separated by 'b':"):
        fit_model(data.assign(y=(data.b > np.cos(data.id)).astype(int)))


def test_memory_does_not_grow_as_clusters_times_squared_coefficients():
    data, count = simulate_clusters(1000, 4000), 120
    columns = {f"x{k}": np.random.default_rng(k).normal(size=len(data)) for k in range(count)}
    request = pd.concat([data, pd.DataFrame(columns)], axis=1), f"y ~ {' + '.join(columns)} + (1 | id)"
    fit_model(ECG, "response ~ treatment + (1 | id)")
    tracemalloc.start()
    try:
        n_informative = fit_model(*request)["n_informative"]
        assert tracemalloc.get_traced_memory()[1] < 0.75 * n_informative * count**2 * 8
    finally:
        tracemalloc.stop()
