import gzip
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from marglik.api import examples, handlers
from marglik.api.bodies import RequestBody
from marglik.errors import MarglikError


def test_the_body_limit_applies_to_declared_streamed_and_decompressed_bytes(client_with):
    client, body = client_with(max_body_bytes=1000), b"y\n" + b"1\n" * 499
    assert client.post("/v1/datasets", content=body).status_code == 200
    assert client.post("/v1/datasets", content=body + b"1").status_code == 413
    assert client.post("/v1/datasets", content=iter([body, b"1"])).status_code == 413
    for extra, status in ((b"", 200), (b"1", 413)):
        sent = {"content": gzip.compress(body + extra), "headers": {"Content-Encoding": "gzip"}}
        assert client.post("/v1/datasets", **sent).status_code == status


def test_decompression_is_refused_before_memory_is_spent():
    body = RequestBody(gzip.compress(bytes(2**20)) * 40, is_gzip=True, limit=2**23)
    tracemalloc.start()
    try:
        with pytest.raises(MarglikError, match="MARGLIK_MAX_BODY_BYTES"):
            body.decode_content()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_total_size_of_buffered_bodies_is_bounded(client_with, monkeypatch):
    client, body = (
        client_with(max_body_bytes=100_000),
        {"json": examples.MODEL_REQUEST | {"data": {"csv": " " * 90_000}}},
    )
    arrived, release = threading.Barrier(3, timeout=60), threading.Event()
    monkeypatch.setattr(handlers, "handle_fit", lambda *_: {"done": [arrived.wait(), release.wait(60)]})
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(client.post, "/v1/fit", **body) for _ in range(2)]
        arrived.wait()
        refused, small = client.post("/v1/model", **body), client.post("/v1/model", json=examples.MODEL_REQUEST)
        release.set()
    assert (refused.json()["code"], refused.headers["retry-after"]) == ("busy", "1")
    assert [reply.status_code for reply in (small, pending[0].result(), pending[1].result())] == [200] * 3
    assert client.post("/v1/model", **body).json()["code"] == "invalid_data"


@pytest.mark.parametrize(
    ("limit", "operation", "change"),
    [
        ({"max_json_bytes": 100}, "likelihood", {}),
        ({"max_rows": 47}, "likelihood", {}),
        ({"max_design_cells": 50}, "likelihood", {}),
        ({"max_coefficients": 1}, "likelihood", {}),
        ({"max_formula_length": 10}, "likelihood", {}),
        (
            {"max_formula_depth": 8},
            "model",
            {"formula": "y ~ " + "abs(" * 9 + "treated" + ")" * 9 + "+ (1|id)"},
        ),
        ({"max_effects": 1}, "model", {"formula": "y ~ treated + (1 + treated | id)"}),
        ({"max_nodes": 8}, "likelihood", {"integration": {"method": "gauss_hermite", "nodes": 9}}),
        ({"max_dependence_rows": 2}, "dependence", {"data": {"columns": {"treated": [0, 1, 1]}}}),
        ({"max_batch": 1}, "likelihood/batch", {"parameters": None}),
        ({"max_reply_numbers": 8}, "likelihood", {"output": {"subjects": False, "hessian": True}}),
    ],
)
def test_each_limit_refuses_and_names_its_setting(client, client_with, limit, operation, change):
    if operation == "model":
        request = examples.MODEL_REQUEST | {"model": examples.MODEL | change}
    elif operation == "likelihood/batch":
        request = examples.MODEL_REQUEST | {"parameter_sets": [examples.PARAMETERS] * 2}
    else:
        request = examples.EVALUATION_REQUEST | change
    assert client.post(f"/v1/{operation}", json=request).status_code == 200
    reply = client_with(**limit).post(f"/v1/{operation}", json=request)
    assert reply.status_code in (413, 422)
    assert f"MARGLIK_{next(iter(limit)).upper()}" in reply.text


def test_stored_bytes(client_with):
    assert client_with(max_stored_bytes=100).post("/v1/datasets", content=examples.CSV).status_code == 413


def test_a_batch_is_limited_by_all_that_it_would_return(client_with):
    client, request = client_with(max_reply_numbers=200), examples.MODEL_REQUEST | {"output": {"fitted": True}}
    for count, status in ((1, 200), (2, 413)):
        sets = {"parameter_sets": [examples.PARAMETERS] * count}
        assert client.post("/v1/likelihood/batch", json=request | sets).status_code == status


def build_ordinal_request(level_count):
    """Return a request with a subject for each level, and thresholds that make the levels equally likely."""
    probabilities = np.arange(1, level_count) / level_count
    thresholds = {
        f"threshold({k})": threshold
        for k, threshold in enumerate(np.log(probabilities / (1 - probabilities)).tolist(), 1)
    }
    return {
        "data": {"columns": {"id": list(range(level_count)), "y": list(range(level_count))}},
        "model": {"formula": "y ~ (1 | id)", "family": "ordinal"},
        "parameters": thresholds | {"sd(1|id)": 1},
    }


@pytest.mark.parametrize(("limit", "operation"), [("design_cells", "likelihood"), ("reply_numbers", "predictions")])
def test_ordinal_levels_count_as_columns(client_with, limit, operation):
    client = client_with(**{f"max_{limit}": 300})
    assert [client.post(f"/v1/{operation}", json=build_ordinal_request(n)).status_code for n in (10, 20)] == [200, 413]


def test_the_hessian_of_many_thresholds_needs_no_cubic_memory(client):
    request = build_ordinal_request(300) | {"output": {"hessian": True}}
    client.post("/v1/likelihood", json=build_ordinal_request(3) | {"output": {"hessian": True}})
    tracemalloc.start()
    try:
        assert len(client.post("/v1/likelihood", json=request).json()["hessian"]["values"]) == 300
        assert tracemalloc.get_traced_memory()[1] < 8 * 300**3 / 2
    finally:
        tracemalloc.stop()


def test_a_small_gzip_body_cannot_expand_a_thousand_times(client):
    content = gzip.compress(b'{"data": [' + b"[]," * 2**23 + b"[]]}")
    reply = client.post("/v1/model", content=content, headers={"Content-Encoding": "gzip"})
    assert (reply.status_code, "at most 100 times" in reply.json()["detail"]) == (413, True)
