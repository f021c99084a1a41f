import json
from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from marglik.api import examples
from marglik.api.app import create_app
from marglik.settings import Settings


@pytest.fixture
def client_with(tmp_path, compiled_kernels):
    """A factory of clients, each for an application with the given settings."""
    with ExitStack() as stack:

        def create_client(**settings):
            app = create_app(Settings(**{"data_dir": tmp_path} | settings))
            return stack.enter_context(TestClient(app, base_url="http://127.0.0.1"))

        yield create_client


@pytest.fixture
def evaluation():
    """A likelihood request that a test may edit."""
    return json.loads(json.dumps(examples.EVALUATION_REQUEST))
