"""The derivatives of nested integrals."""

import numpy as np
import pytest

from benchmarks.calibration.study import draw_subject
from marglik.quadrature import scores


@pytest.mark.parametrize("max_cells", [1, 100])
@pytest.mark.parametrize("kind", ["nested", "nested in another law"])
def test_derivatives_do_not_depend_on_the_chunk_size(kind, max_cells, monkeypatch):
    subject = draw_subject(kind, 3)
    expected = subject.request_likelihood(gradient=True, hessian=True)
    monkeypatch.setattr(scores, "_MAX_GRADIENT_CELLS", max_cells)
    result = subject.request_likelihood(gradient=True, hessian=True)
    assert result["gradient"] == pytest.approx(expected["gradient"], rel=1e-10, abs=1e-12)
    np.testing.assert_allclose(result["hessian"]["values"], expected["hessian"]["values"], rtol=1e-9, atol=1e-11)
