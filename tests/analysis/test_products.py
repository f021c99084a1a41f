import numpy as np
from numpy.testing import assert_allclose

from marglik.analysis.products import compute_gram_matrix, iterate_row_chunks, transform_in_place
from marglik.execution.context import ExecutionContext
from marglik.settings import Settings
from tests.errors import assert_raises_error

X = np.random.default_rng(0).normal(size=(200, 2500))


def test_chunked_products_equal_dense_products():
    assert len(list(iterate_row_chunks(X))) == 3
    assert_allclose(compute_gram_matrix(X), X @ X.T, atol=1e-10)
    transform_in_place(X[:, :200], transformed := X.copy())
    assert_allclose(transformed, X[:, :200] @ X, atol=1e-11)


def test_cancellation_is_checked_between_chunks():
    context, chunks = ExecutionContext(Settings()), []
    with context.activate(), assert_raises_error("deadline_exceeded"):
        for chunk in iterate_row_chunks(X):
            chunks.append(chunk)
            context.cancel()
    assert len(chunks) == 1
