import numpy as np
import pytest
from scipy.optimize import linprog

from marglik.analysis.separation import require_no_separation
from tests.analysis.designs import get_error_summary, simulate_regular_design
from tests.errors import assert_raises_error


def test_separation_names_only_the_separating_terms():
    x, signs = simulate_regular_design(30_000)
    assert get_error_summary(require_no_separation, x, signs) is None
    assert get_error_summary(require_no_separation, x, np.sign(x[1] - x[3])) == ("no_finite_estimate", [1, 3])
    rare = np.arange(30_000) == 4321
    assert get_error_summary(require_no_separation, [*x, rare], signs) == ("no_finite_estimate", [4])
    assert get_error_summary(require_no_separation, [*x, rare], np.where(rare, 0, signs)) is None


def test_one_overlapping_row_removes_the_separation():
    x, _ = simulate_regular_design(30_000, 2)
    signs = np.sign(x[1])
    signs[np.argmin(np.where(x[1] > 0.01, x[1], 9))] = -1
    assert get_error_summary(require_no_separation, x, signs) is None


@pytest.mark.parametrize("dose", [[0, 1, 1 + 1e-7, 2], [0, 1, 2, 1e12], [1e7, 1e7 + 1, 1e7 + 2, 1e7 + 3]])
def test_a_slight_overlap_is_no_separation(dose):
    assert get_error_summary(require_no_separation, [np.ones(4), dose], np.array([-1, 1, -1, 1])) is None
    assert get_error_summary(require_no_separation, [np.ones(4), dose], np.array([-1, -1, 1, 1])) is not None


def test_separation_agrees_with_a_linear_programme():
    rng = np.random.default_rng(2)
    outcomes = []
    for _ in range(400):
        p, n = rng.integers(2, 7), rng.integers(7, 30)
        x = np.vstack([np.ones(n), rng.integers(-1, 2, (p - 1, n))])
        if np.linalg.matrix_rank(x) < p:
            continue
        signs = np.sign(rng.normal(size=p) @ x + rng.normal(size=n)) * (rng.random(n) > rng.choice([0, 0.2]))
        signed = (x * signs).T
        best = linprog(-signed.sum(0), -signed, np.zeros(n), (x * (signs == 0)).T, np.zeros(n), (-1, 1))
        rescaled = (x + rng.choice([0, 1000.1], (p, 1)) * x[0]) * 10.0 ** rng.integers(-6, 7, (p, 1))
        summary = get_error_summary(require_no_separation, rescaled, signs)
        assert (summary and summary[0]) == ("no_finite_estimate" if best.fun < -1e-6 else None)
        outcomes.append(summary is None)
    assert 0.2 < np.mean(outcomes) < 0.8


def simulate_many_levels(count, rate):
    """Each level has both outcomes."""
    rng, level = np.random.default_rng(5), np.arange(40 * count) % count
    signs = np.where(rng.random(len(level)) < rate, 1.0, -1.0)
    signs[:count], signs[count : 2 * count] = 1, -1
    x = np.vstack([level == np.arange(count)[:, None], rng.normal(size=len(level))])
    return x, signs, [f"level{k}" for k in range(count)] + ["dose"]


@pytest.mark.parametrize("rate", [0.5, 0.02])
def test_a_wide_design_needs_no_active_set_search(rate, monkeypatch):
    monkeypatch.setattr("marglik.analysis.separation.solve_nonnegative", None)
    x, signs, _ = simulate_many_levels(100, rate)
    assert get_error_summary(require_no_separation, x, signs) is None


def test_every_level_with_one_outcome_is_named():
    x, signs, names = simulate_many_levels(70, 0.5)
    with assert_raises_error("no_finite_estimate", "by 'level7' and 'level9':"):
        require_no_separation(x, np.where(x[7] > 0, -1, np.where(x[9] > 0, 1, signs)), names)


def test_the_interruptible_solver_names_the_same_terms(monkeypatch):
    x, signs, names = simulate_many_levels(70, 0.5)
    signs = np.where(x[7] > 0, -1, signs)
    x[7] += x[8]  # so that no term separates alone
    with assert_raises_error("no_finite_estimate", "by 'level7' and 'level8':"):
        require_no_separation(x, signs, names)
    monkeypatch.setattr("marglik.numerics.nonnegative._UNINTERRUPTED_OPERATIONS", 0)
    with assert_raises_error("no_finite_estimate", "by 'level7' and 'level8':"):
        require_no_separation(x, signs, names)
