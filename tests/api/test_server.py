"""The service in a separate process."""

import http.client
import json
import logging
import socket
import time
import urllib.error
import urllib.request

import httpx
import pytest

from benchmarks.live_server import live_server
from marglik.api import examples
from marglik.api.logs import JsonFormatter
from marglik.settings import Settings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_kernels")]


@pytest.fixture(scope="module")
def server():
    with live_server(max_body_bytes=100_000) as server:
        yield server


def test_a_client_that_is_still_sending_receives_the_problem(server):
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.urlopen(f"{server.url}/v1/datasets", bytes(20_000_000))
    assert json.load(raised.value)["code"] == "too_large"


def test_logs_and_metrics_hold_routes_and_no_data(server):
    with httpx.Client(base_url=server.url) as client:
        reply = client.post("/v1/model?Smith", json=examples.MODEL_REQUEST | {"data": {"csv": "Smith\n1"}})
        client.get("/v1/datasets/Smith")
        client.get("/Smith")
        metrics = client.get("/metrics").text
    assert 'marglik_requests_total{code="invalid_data",route="/v1/model",status="422"} 1.0' in metrics
    assert 'marglik_request_seconds_count{route="/v1/datasets/{id}"} 1.0' in metrics
    assert "Smith" not in server.log.read_text() + metrics
    lines = map(json.loads, server.log.read_text().splitlines())
    (line,) = (line for line in lines if line.get("request_id") == reply.headers["x-request-id"])
    assert (line["route"], line["status"], line["code"]) == ("/v1/model", 422, "invalid_data")


def test_a_failure_is_logged_by_type_and_stack_frames():
    with pytest.raises(ValueError) as error:
        float("Smith")
    record = logging.makeLogRecord({"levelname": "ERROR", "exc_info": (error.type, error.value, error.tb)})
    line = JsonFormatter().format(record)
    assert "ValueError" in line and "test_server.py" in line and "Smith" not in line


def test_sigterm_finishes_the_request_in_flight():
    body = json.dumps(examples.EVALUATION_REQUEST).encode()
    with live_server() as server:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        connection.request("POST", "/v1/likelihood", body[:10], {"Content-Length": str(len(body))})
        httpx.get(f"{server.url}/healthz")  # by now the server has read the first request's head
        server.process.terminate()
        while "Waiting for connections" not in server.log.read_text():
            assert server.process.poll() is None
        connection.send(body[10:])
        assert json.load(connection.getresponse())["n_subjects"] == 12
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_to_upgrade_to_http2_keeps_the_body(server, is_chunked):
    body = json.dumps(examples.EVALUATION_REQUEST).encode()
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAoAAAAAIAAAAA"}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
    for _ in range(2):  # the connection stays usable
        connection.request("POST", "/v1/likelihood", iter([body[:9], body[9:]]) if is_chunked else body, headers)
        assert json.load(connection.getresponse())["n_subjects"] == 12
    assert "upgrade" not in server.log.read_text()


def start_upload(server):
    """Return a socket that has sent the first 4 of a body's 1,000 bytes."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(b"POST /v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\nx,y\n")
    httpx.get(f"{server.url}/healthz", trust_env=False)  # by now the server has read the upload's head
    return connection


def test_an_abandoned_upload_is_counted_as_a_disconnect(server):
    start_upload(server).close()
    expected = 'marglik_requests_total{code="client_disconnected",route="/v1/datasets",status="499"} 1.0'
    deadline = time.monotonic() + 10
    while expected not in httpx.get(f"{server.url}/metrics", trust_env=False).text:
        assert time.monotonic() < deadline


def test_a_stalled_upload_does_not_hold_sigterm_and_web_concurrency_is_ignored(monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "2")
    with live_server() as server, start_upload(server):
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch):
    for name in ("MARGLIK_PORT", "MARGLIK_PORT_80_TCP", "MARGLIK_DASK_SCHEDULER_PORT"):
        monkeypatch.setenv(name, "tcp://127.0.0.2:80")
    monkeypatch.setenv("MARGLIK_SERVICE_HOST", "127.0.0.2")
    settings = Settings()
    assert (settings.host, settings.port, settings.dask_scheduler) == ("127.0.0.1", 8000, None)
