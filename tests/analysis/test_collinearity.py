import numpy as np
import pytest

from marglik.analysis.collinearity import compute_orthonormal_basis, require_full_rank
from tests.analysis.designs import get_error_summary, simulate_regular_design


@pytest.mark.parametrize("unit", [1e-170, 1e-9, 1, 1e12, 1e170])
def test_rank_is_scale_invariant(unit):
    x, _ = simulate_regular_design(5000)
    assert get_error_summary(require_full_rank, [*x[:3], unit * x[3]]) is None
    assert get_error_summary(require_full_rank, [*x, unit * (x[1] - 3 * x[3])]) == ("not_identified", [1, 3, 4])


def test_rank_in_edge_cases():
    x, _ = simulate_regular_design(50_000)
    assert get_error_summary(require_full_rank, [*x, np.arange(50_000) == 777]) is None
    assert get_error_summary(require_full_rank, [*x, 0 * x[0]]) == ("not_identified", [4])
    assert get_error_summary(require_full_rank, x[:, :3])[0] == "not_identified"
    assert get_error_summary(require_full_rank, x[:0]) is None


def test_calendar_years_and_their_squares_have_a_basis():
    year = np.tile(np.arange(2015.0, 2025), 30)
    x = np.array([year**0, year, year**2])
    assert get_error_summary(require_full_rank, x) is None
    rows = compute_orthonormal_basis(x) @ x
    np.testing.assert_allclose(rows @ rows.T, np.eye(3), atol=1e-8)
