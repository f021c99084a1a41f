import io
import math
import os
import re
import threading
import uuid
from datetime import timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from marglik import Client, Problem
from marglik.api import examples
from marglik.api.operations import OPERATIONS
from marglik.client import _is_loopback

ROOT = Path(__file__).parents[1]
MODEL = {"formula": "y ~ x + (1 | id)", "family": "binomial"}
PARAMETERS = {"(Intercept)": 0, "x": np.float32(1), "sd(1|id)": np.int64(0)}
COLUMNS = {"id": ["1.1", "1.10", "1.10"], "x": [1 / 3, 2.0, 0.0], "y": [1, 0, None]}
EXPECTED_LOG_LIKELIHOOD = -math.log1p(math.exp(-1 / 3)) - math.log1p(math.exp(2))
FRAMES = {
    "polars": pl.DataFrame(COLUMNS),
    "pandas": pd.DataFrame(COLUMNS).assign(day=pd.to_datetime(["2020-01-01", None, None])),
    "pandas, nullable": pd.DataFrame(COLUMNS).astype({"id": "category", "y": "boolean", "x": "Float64"}),
}


@pytest.fixture(scope="module")
def marglik(server_url):
    with Client(server_url) as client:
        yield client


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_frames_inline_and_stored(marglik, frame):
    stored = marglik.upload(frame)
    for data in (frame, stored):
        reply = marglik.likelihood(data, MODEL, PARAMETERS, integration={"tolerance": 1e-13})
        assert reply["log_likelihood"] == pytest.approx(EXPECTED_LOG_LIKELIHOOD, abs=1e-12)
        assert (reply["subjects"]["id"], reply["n_skipped"]) == (["1.1", "1.10"], 1)
    marglik.delete_dataset(stored)
    with pytest.raises(Problem, match="not_found"):
        marglik.describe_dataset(stored)


@pytest.mark.parametrize("copies", [1, 1000])
def test_an_infinite_response_is_not_read_as_missing(marglik, copies):
    with pytest.raises(Problem) as problem:
        marglik.likelihood(pd.concat([pd.DataFrame(COLUMNS | {"y": [1, 0, math.inf]})] * copies), MODEL, PARAMETERS)
    assert (problem.value.status, problem.value.code) == (422, "invalid_data")


@pytest.mark.parametrize(
    "operation", [candidate for candidate in OPERATIONS if candidate.reply], ids=lambda candidate: candidate.name
)
def test_each_operation_has_its_method(marglik, client, operation):
    reply = getattr(marglik, operation.name)(**operation.example)
    assert reply == client.post(operation.path, json=operation.example).json()


@pytest.mark.parametrize(("code", "attempts"), [("busy", 3), ("deadline_exceeded", 1)])
def test_only_busy_is_retried(code, attempts):
    keys = []

    def send_problem(request):
        keys.append(request.headers["authorization"])
        headers = {"Content-Type": "application/problem+json", "Retry-After": "0"}
        return httpx.Response(503, headers=headers, json={"code": code, "detail": "", "errors": []})

    client = Client(key="k", retries=2, http=httpx.Client(transport=httpx.MockTransport(send_problem)))
    with pytest.raises(Problem, match=code):
        client.fit("id", examples.MODEL)
    assert keys == ["Bearer k"] * attempts


def test_the_python_in_the_manual_runs(server_url, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL))
    exec(code.replace("http://127.0.0.1:8000", server_url), names := {})
    assert -names["best"].fun == pytest.approx(names["fit"]["log_likelihood"], abs=1e-6)


@pytest.mark.parametrize("library", [pd, pl])
def test_numbers_keep_their_precision(marglik, library):
    ids, x = [2**60, 2**60 + 1, 2**60 + 1, None], np.array([1 / 3, 2, 0, 0], np.float32)
    frame = library.DataFrame({"id": pd.array(ids, "Int64") if library is pd else ids, "x": x, "y": [1, 0, None, None]})
    for subset in (frame, frame[:3]):  # with a missing id, and without
        reply = marglik.likelihood(subset, MODEL, PARAMETERS, integration={"tolerance": 1e-12})
        assert reply["subjects"]["id"] == [str(2**60), str(2**60 + 1)]
        assert reply["subjects"]["log_likelihood"][0] == pytest.approx(-math.log1p(math.exp(-0.33333334)), abs=1e-11)


def build_frame(x, y=(1, 0, 1)):
    library = pl if isinstance(x, pl.Series) else pd
    return library.DataFrame({"id": [1, 1, 2], "x": x, "y": y})


@pytest.fixture(params=["inline", "uploaded"])
def send_frame(request, marglik):
    return marglik.upload if request.param == "uploaded" else lambda frame: frame


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (pd.Categorical(["a", "b", "c"], ["unused", "c", "a", "b"]), ["c", "a", "b"]),
        (pd.Categorical([1, 2, 10], [10, 1, 2]), ["10", "1", "2"]),
        (pd.Categorical(np.array([0.1, 0.2, 0.3], np.float32)), ["0.1", "0.2", "0.3"]),
        (pd.Categorical([True, False, True], [True, False]), ["TRUE", "FALSE"]),
        (pd.cut([1, 6, 11], [0, 5, 10, 15]), ["(0, 5]", "(5, 10]", "(10, 15]"]),
        (pd.arrays.ArrowExtensionArray(pa.array(["b", "c", "a"]).dictionary_encode()), ["b", "c", "a"]),
        (pl.Series(["a", "b", "c"], dtype=pl.Enum(["c", "a", "b"])), ["c", "a", "b"]),
        (pl.Series(["b", "+", "-"], dtype=pl.Categorical), ["-", "+", "b"]),
    ],
)
def test_categorical_columns_keep_their_order(marglik, send_frame, x, expected):
    data = send_frame(build_frame(x))
    assert marglik.describe_model(data, MODEL)["model"]["levels"] == {"x": expected}
    overridden = MODEL | {"levels": {"x": expected[::-1]}}
    assert marglik.describe_model(data, overridden)["model"]["levels"] == overridden["levels"]


def test_categorical_ordinal_response_needs_a_chosen_order(marglik, send_frame):
    model, cells = MODEL | {"family": "ordinal"}, ["low", "mid", "high"]
    for y in pd.Categorical(cells, cells), pd.Categorical(cells, ordered=True):
        reply = marglik.describe_model(send_frame(build_frame([0, 1, 3], y)), model)
        assert reply["model"]["levels"] == {"y": list(y.categories)}
    with pytest.raises(Problem, match="lowest first"):
        marglik.describe_model(send_frame(build_frame([0, 1, 3], pd.Categorical(cells))), model)


NUMBERS = [24.1, 2, 0.3]
DECIMALS = [Decimal("24.10"), Decimal("2.00"), Decimal("0.30")]


@pytest.mark.parametrize(
    "x",
    [
        np.array(NUMBERS, np.float32),
        np.array(NUMBERS, np.float16),
        pd.array(NUMBERS, "Float32"),
        pd.array(NUMBERS, "float32[pyarrow]"),
        pl.Series(NUMBERS, dtype=pl.Float32),
        DECIMALS,
        pl.Series(DECIMALS),
        pd.Series([np.float32(24.1), "2", 0.3], dtype=object),
    ],
)
def test_numeric_types_equal_their_decimal_text(marglik, send_frame, x):
    expected = marglik.likelihood(build_frame(NUMBERS), MODEL, PARAMETERS)
    assert marglik.likelihood(send_frame(build_frame(x)), MODEL, PARAMETERS) == expected


def test_numeric_types_in_mappings(marglik):
    frame = build_frame(NUMBERS)
    expected = marglik.likelihood(frame, MODEL, PARAMETERS)
    for data in (
        {"records": build_frame(DECIMALS).to_dict("records")},
        {"columns": dict(frame) | {"x": np.array(NUMBERS, np.float32)}},
    ):
        assert marglik.likelihood(data, MODEL, pd.Series(PARAMETERS)) == expected


DURATIONS = [timedelta(hours=hours) for hours in NUMBERS]


@pytest.mark.parametrize(
    ("x", "mention"),
    [(DURATIONS, "duration"), (pl.Series(DURATIONS), "duration"), (["0.5", "1", "2"], "`levels`")],
)
def test_ambiguous_columns_are_refused(marglik, send_frame, x, mention):
    with pytest.raises(Problem, match=mention):
        marglik.describe_model(send_frame(build_frame(x)), MODEL)


def test_unused_columns_may_hold_any_objects(marglik, send_frame):
    ids = [uuid.UUID(int=k) for k in (1, 1, 2)]
    frame = build_frame(NUMBERS).assign(
        id=ids,
        mixed=[1, "a", pd.Timestamp("2020-01-01")],
        objects=[object(), b"\xff", {1: {2}}],
        complex=[1j, 2, 3],
        period=pd.period_range("2020-01", periods=3, freq="M"),
        sparse=pd.arrays.SparseArray([0, 0, 1]),
    )
    frame = pd.concat([frame, frame[["mixed"]]], axis=1).set_index("id")
    assert marglik.likelihood(send_frame(frame), MODEL, PARAMETERS)["subjects"]["id"] == list(map(str, ids[1:]))


def test_upload_selects_a_sheet(marglik):
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        for name in "raw", "a & b":
            build_frame(NUMBERS).to_excel(writer, sheet_name=name, index=False)
    assert marglik.describe_dataset(marglik.upload(file.getvalue(), sheet="a & b"))["sheet"] == "a & b"


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_loopback_requests_bypass_the_proxy(server_url, monkeypatch, variable):
    paths = []

    class MockProxy(BaseHTTPRequestHandler):
        def do_DELETE(self):
            paths.append(self.path)
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), MockProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                monkeypatch.delenv(name)
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.server_port}")
            for host in "127.0.0.1", "LOCALHOST":
                with Client(server_url.replace("127.0.0.1", host)) as client, pytest.raises(Problem, match="not_found"):
                    client.delete_dataset("id")
            assert paths == []
            with httpx.Client() as default_http:  # the control: httpx's default does use the mock
                Client(server_url, http=default_http).delete_dataset("id")
            assert paths == [f"{server_url}/v1/datasets/id"]
        finally:
            proxy.shutdown()


def test_only_local_hosts_count_as_loopback():
    assert all(map(_is_loopback, ["127.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "api.localhost", "localhost."]))
    assert not any(map(_is_loopback, ["192.0.2.1", "localhost.example", "127.0.0.1.example", "notlocalhost"]))
