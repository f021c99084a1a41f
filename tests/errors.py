"""Helpers for tests of errors and limits."""

from contextlib import contextmanager

import pytest

from marglik.errors import MarglikError
from marglik.execution.context import ExecutionContext
from marglik.settings import Settings


@contextmanager
def assert_raises_error(code, *mentions):
    with pytest.raises(MarglikError) as raised:
        yield
    assert raised.value.code == code, raised.value.detail
    for text in mentions:
        assert text in raised.value.detail


def override_settings(**settings):
    return ExecutionContext(Settings(**settings)).activate()
