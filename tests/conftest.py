"""The selection of quick tests, and the fixtures for tests that go through HTTP."""

import pytest
from starlette.testclient import TestClient

from benchmarks.live_server import live_server
from marglik.api.app import create_app
from marglik.api.operations import OPERATIONS
from marglik.settings import Settings

_REPLIES = {operation.path: operation.reply for operation in OPERATIONS}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the first case of each test that is not marked slow")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "server_url" in item.fixturenames:
            item.add_marker("slow")
    if config.getoption("quick"):
        first_cases = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                first_cases.setdefault((item.parent, item.originalname), item)
        selected = list(first_cases.values())
        config.hook.pytest_deselected(items=list(set(items).difference(selected)))
        items[:] = selected


def _validate_reply_schema(reply):
    if reply.status_code == 200 and (schema := _REPLIES.get(reply.request.url.path)):
        schema.model_validate_json(reply.read(), strict=True)


@pytest.fixture(scope="session")
def compiled_kernels():
    """Compile or load every kernel, for tests that measure time or memory. Others load each kernel at its first use."""
    from marglik.analysis.warm_up import warm_up

    warm_up()


@pytest.fixture(scope="session")
def client(tmp_path_factory, compiled_kernels):
    """A client of the application in this process. Every successful reply is validated against its schema."""
    app = create_app(Settings(data_dir=tmp_path_factory.mktemp("tables")))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        client.event_hooks = {"response": [_validate_reply_schema]}
        yield client


@pytest.fixture(scope="session")
def server_url(compiled_kernels):
    """The URL of `marglik serve` in a separate process."""
    with live_server() as server:
        yield server.url
