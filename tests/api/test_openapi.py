import json
import re
from pathlib import Path

import pytest

from benchmarks.live_server import live_server
from benchmarks.robustness.schema_fuzz import fuzz
from marglik.api import openapi
from marglik.api.operations import OPERATIONS

SAVED = Path(__file__).parents[2] / "openapi/openapi.json"


def test_the_saved_document_is_current(client):
    assert client.get("/openapi.json").json() == json.loads(SAVED.read_bytes()), "run `make openapi`"


def test_the_document_avoids_constructs_that_break_generators():
    found = re.findall(rb'"(?:anyOf|oneOf|const|prefixItems)"|"default": [\[{n]', openapi.build_document())
    assert found == [b'"anyOf"']  # attenuation's closed_form, which may be null


def test_the_document_lists_every_route_under_v1(client):
    routes = {route.path for route in client.app.routes if route.path.startswith("/v1")}
    assert routes == {path for path in json.loads(openapi.build_document())["paths"] if path.startswith("/v1")}


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_each_example_runs(client, operation):
    reply = client.post(operation.path, json=operation.example)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith(operation.media_type)


def test_the_reference_loads_nothing_from_another_host(client):
    page = client.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) == 3 and "//" not in page.replace("<!-- ", "")
    assert all(client.get(f"/{asset}").status_code == 200 for asset in assets)


@pytest.mark.slow
@pytest.mark.usefixtures("compiled_kernels")
def test_generated_requests_get_replies_that_match_the_schema():
    with live_server(deadline_seconds=5) as server:  # a generated request may ask for minutes of computation
        statuses = fuzz(server.url, requests=150, seed=1)
    assert statuses[200] and statuses[422]
