import numpy as np
import pytest

from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood
from marglik.language.spec import ModelSpec
from marglik.tables.inline import read_columns
from tests.errors import assert_raises_error


@pytest.mark.parametrize("times", [[0, 0.5, 2, 3], [0, 2, 4, 6], [0, 0.01, 0.02, 0.035], [0, 1e-6, 2e-6, 3e-6]])
def test_a_correlation_that_cannot_be_negative_may_end_at_0(times):
    rng = np.random.default_rng(3)
    y = (
        rng.normal(size=100).repeat(4) + rng.normal(size=400) + np.tile([0.5, -0.5], 200)
    )  # consecutive rows are anticorrelated
    table = read_columns({"id": np.arange(100).repeat(4).tolist(), "t": times * 100, "y": y.tolist()})
    baseline = ModelSpec(formula="y ~ t + (1 | id)", family="gaussian")
    linked = ModelSpec(**baseline.model_dump() | {"residual_correlation": {"structure": "ar1", "time": "t"}})
    result, independent = fit_model(table, linked), fit_model(table, baseline)
    assert result["on_boundary"] == ["cor(residual)"]
    assert result["parameters"] == pytest.approx(independent["parameters"] | {"cor(residual)": 0}, 1e-5, 1e-4)
    assert result["standard_errors"] == pytest.approx(independent["standard_errors"], rel=1e-3)
    beside = evaluate_likelihood(table, linked, result["parameters"] | {"cor(residual)": 0.05})
    assert beside["log_likelihood"] < result["log_likelihood"]


LINKED = ModelSpec(
    formula="y ~ 1 + (1 | id)", family="gaussian", residual_correlation={"structure": "ar1", "time": "t"}
)


def simulate_series(cor, gap):
    rng = np.random.default_rng(1)
    e = rng.normal(size=(300, 8)) @ np.linalg.cholesky(cor ** np.abs(np.subtract.outer(*[np.arange(8)] * 2))).T
    y, t = (e + rng.normal(size=(300, 1))).ravel(), np.tile(np.arange(8) * gap, 300)
    return read_columns({"id": np.arange(300).repeat(8).tolist(), "t": t.tolist(), "y": y.tolist()})


@pytest.mark.parametrize(("cor", "has_error"), [(0.5, True), (0.025, False)])
def test_short_gaps_give_the_same_fit(cor, has_error):
    whole, short = (
        fit_model(simulate_series(cor, 1), LINKED),
        fit_model(simulate_series(cor, 0.01), LINKED, start={"cor(residual)": 1e-40}),
    )
    near, error = whole["parameters"].pop("cor(residual)"), whole["standard_errors"].pop("cor(residual)")
    again = evaluate_likelihood(simulate_series(cor, 0.01), LINKED, short["parameters"])
    assert [short["log_likelihood"], again["log_likelihood"]] == pytest.approx([whole["log_likelihood"]] * 2, abs=1e-7)
    result = short["parameters"].pop("cor(residual)")
    assert result**0.01 == pytest.approx(near, abs=1e-5)
    assert [finding.code for finding in short["findings"]] == ["variance_underflows"] * (not has_error)
    if has_error:
        assert short["standard_errors"].pop("cor(residual)") / result == pytest.approx(100 * error / near, rel=1e-3)
    assert short["standard_errors"] == pytest.approx(whole["standard_errors"], rel=1e-3)
    assert short["on_boundary"] == []


def test_a_correlation_that_underflows_is_refused():
    with assert_raises_error("invalid_data", "cor(residual)", "unit near their gaps"):
        fit_model(simulate_series(0.5, 1e-4), LINKED)
