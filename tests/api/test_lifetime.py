"""Warm-up, deadlines and client disconnects."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from marglik.analysis import warm_up
from marglik.api import examples, handlers
from marglik.execution.context import get_execution_context


@pytest.fixture
def endless_fit(monkeypatch):
    """Make a fit poll the cancellation flag, as a kernel does. Return its `started` and `stopped` events."""
    started, stopped = threading.Event(), threading.Event()

    def fit(*_):
        started.set()
        for _ in range(6000):
            if get_execution_context().cancellation_flag[0]:
                stopped.set()
            if stopped.wait(0.005):
                break
        return {}

    monkeypatch.setattr(handlers, "handle_fit", fit)
    return started, stopped


def test_an_early_request_waits_for_the_warm_up(client_with, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(warm_up, "warm_up", lambda: release.wait(60))
    client = client_with()
    with ThreadPoolExecutor() as pool:
        early = pool.submit(client.post, "/v1/model", json=examples.MODEL_REQUEST)
        statuses = client.get("/healthz").status_code, client.get("/readyz").status_code, early.done()
        release.set()
    assert statuses == (200, 503, False)
    assert (early.result().status_code, client.get("/readyz").status_code) == (200, 200)


def test_a_failed_warm_up_is_not_healthy(client_with, monkeypatch):
    monkeypatch.setattr(warm_up, "warm_up", lambda: 1 / 0)
    client = client_with()
    assert client.post("/v1/model", json=examples.MODEL_REQUEST).status_code == 500
    assert (client.get("/healthz").status_code, client.get("/readyz").status_code) == (503, 503)


def test_the_deadline_cancels_the_computation(client_with, endless_fit):
    reply = client_with(deadline_seconds=0.2).post("/v1/fit", json=examples.MODEL_REQUEST)
    assert (reply.status_code, reply.json()["code"]) == (503, "deadline_exceeded")
    assert endless_fit[1].wait(20)


def test_a_disconnect_cancels_the_computation(client, endless_fit):
    started, stopped = endless_fit
    messages = [{"type": "http.request", "body": json.dumps(examples.MODEL_REQUEST).encode()}]

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(started.wait, 20)
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "POST", "path": "/v1/fit", "headers": [], "query_string": b""}
    client.portal.call(client.app, scope, receive, lambda message: asyncio.sleep(0))
    assert stopped.is_set() or stopped.wait(5)
    assert 'code="client_disconnected",route="/v1/fit",status="499"' in client.get("/metrics").text
