import gzip
import json
import math

import numpy as np
import pytest

from marglik.analysis.options import Contrast, ParameterCovariance
from marglik.api import handlers
from marglik.language.spec import EffectLaw, ModelSpec

# With sd 0 and no intercept, each row has probability 1/2.
BERNOULLI_REQUEST = {
    "data": {"columns": {"id": [1, 1, 2], "y": [0, 1, 1]}},
    "model": {"formula": "y ~ 1 + (1 | id)", "family": "binomial"},
    "parameters": {"(Intercept)": 0, "sd(1|id)": 0},
}
ROWS = [{"id": 1, "y": 0}, {"id": 1, "y": 1}, {"id": 2, "y": 1}]


def count_scored_rows(reply):
    assert reply.status_code == 200, reply.text
    return pytest.approx(reply.json()["log_likelihood"] / math.log(0.5))


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (BERNOULLI_REQUEST["data"], 3),
        ({"records": ROWS}, 3),
        ({"columns": ROWS}, 3),
        ({"csv": "id,y\n1,0\n1,1\n2,1\n", "columns": {}, "records": [], "dataset": None}, 3),
        ({"records": ROWS[0]}, 1),
        ({"columns": ROWS[0]}, 1),
        ({"columns": {"id": {"0": 1, "5": 1, "2": 2}, "y": {"0": 0, "5": None, "2": 1}}}, 2),
        ({"records": [*ROWS, {"id": 3, "y": {}}]}, 3),
    ],
)
def test_every_form_of_data(client, data, rows):
    assert count_scored_rows(client.post("/v1/likelihood", json=BERNOULLI_REQUEST | {"data": data})) == rows


@pytest.mark.parametrize("empty", [None, {}, []])
def test_an_empty_field_is_absent(client, empty):
    request = BERNOULLI_REQUEST | {"integration": empty, "output": {"gradient": empty}, "construction": empty}
    request["model"] = BERNOULLI_REQUEST["model"] | {"levels": {"y": empty}, "random_effects": {"id": empty}}
    assert count_scored_rows(client.post("/v1/likelihood", json=request)) == 3


def test_a_bare_value_is_a_list_of_one():
    assert EffectLaw(distribution="discrete", points=[1, -1], probabilities=[0.5, 0.5]).points == [[1], [-1]]
    assert EffectLaw(distribution="discrete", points=2, probabilities=1).probabilities == [1]
    assert ParameterCovariance(names="a", values=4).model_dump(exclude_none=True) == {"names": ["a"], "values": [[4]]}


def test_numbers_are_coerced_to_text():
    spec = ModelSpec(formula="y ~ a", family="binomial", levels={"a": [2, 1.0, 0.5, "1.0"], "b": 10})
    assert spec.levels == {"a": ["2", "1", "0.5", "1.0"], "b": ["10"]}
    assert Contrast(variable="a", reference=0, comparison=1.5).comparison == "1.5"


def test_pythons_nan_is_a_missing_cell(client):
    body = json.dumps(BERNOULLI_REQUEST | {"data": {"columns": {"id": [1, 1, 2], "y": [0, math.nan, 1]}}})
    assert count_scored_rows(client.post("/v1/likelihood", content=body)) == 2


def test_long_ids_stay_distinct(client):
    data = {"columns": {"id": [10**25, 10**25 + 1], "y": [0, 1]}}
    assert client.post("/v1/likelihood", json=BERNOULLI_REQUEST | {"data": data}).json()["n_subjects"] == 2


def test_curls_default_content_type(client):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert count_scored_rows(client.post("/v1/likelihood", content=json.dumps(BERNOULLI_REQUEST), headers=headers)) == 3


def test_gzip(client):
    body, headers = gzip.compress(json.dumps(BERNOULLI_REQUEST).encode()), {"Content-Encoding": "gzip"}
    assert count_scored_rows(client.post("/v1/likelihood", content=body, headers=headers)) == 3
    for broken in (body[:-3], body[:-8] + bytes(8), b"{}"):
        assert "gzip" in client.post("/v1/likelihood", content=broken, headers=headers).json()["detail"]


@pytest.mark.parametrize(
    ("change", "pointer"),
    [
        ({"tolerance": 1}, "/tolerance"),
        ({"a/b": None}, "/a~1b"),
        ({"model": BERNOULLI_REQUEST["model"] | {"familly": "x"}}, "/model/familly"),
        ({"model": None}, "/model"),
        ({"parameters": {"x": math.nan}}, "/parameters/x"),
        ({"parameters": {"x": True}}, "/parameters/x"),
        ({"parameters": {"x": 10**400}}, "/parameters/x"),
        ({"integration": {"method": "laplace", "nodes": 3}}, "/integration"),
        ({"data": {"csv": "y\n1", "dataset": "a"}}, "/data"),
        ({"data": {"columns": "y"}}, "/data"),
        ({"data": {"columns": ROWS, "records": ROWS}}, "/data"),
    ],
)
def test_a_bad_field_is_named(client, change, pointer):
    reply = client.post("/v1/likelihood", content=json.dumps(BERNOULLI_REQUEST | change))
    assert reply.headers["content-type"] == "application/problem+json"
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_request")
    assert [error["pointer"] for error in reply.json()["errors"]] == [pointer]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff\xfe", b"[" * 100_000, b'{"data": "\\ud800"}'])
def test_a_body_that_is_not_a_json_object_is_refused(client, body):
    assert client.post("/v1/likelihood", content=body).json()["code"] == "invalid_request"


def test_no_parameters_gets_the_list_of_them(client):
    problem = client.post("/v1/likelihood", json=BERNOULLI_REQUEST | {"parameters": {}}).json()
    assert problem["code"] == "invalid_parameters"
    assert "sd(1|id)" in problem["detail"]


def test_a_batch_reports_by_entry(client):
    sets = [BERNOULLI_REQUEST["parameters"], {"(Intercept)": 0}]
    request = {"data": BERNOULLI_REQUEST["data"], "model": BERNOULLI_REQUEST["model"], "parameter_sets": sets}
    good, bad = client.post("/v1/likelihood/batch", json=request).json()["results"]
    assert good["result"]["log_likelihood"] == pytest.approx(3 * math.log(0.5))
    assert "subjects" not in good["result"]
    assert (bad["problem"]["status"], bad["problem"]["code"]) == (422, "invalid_parameters")


def test_wrong_paths_and_methods_are_problems(client):
    assert client.get("/v1/nothing").json()["code"] == "not_found"
    reply = client.get("/v1/likelihood")
    assert (reply.json()["status"], reply.headers["allow"]) == (405, "POST")


def test_an_internal_error_is_a_problem_without_user_data(client, monkeypatch):
    monkeypatch.setattr(handlers, "handle_likelihood", lambda *_: {}["a patient's name"])
    reply = client.post("/v1/likelihood", json=BERNOULLI_REQUEST)
    assert (reply.status_code, reply.json()["code"]) == (500, "internal_error")
    assert reply.headers["x-request-id"] in reply.text
    assert "patient" not in reply.text


@pytest.mark.parametrize("value", [math.nan, -math.inf, np.array([[1, math.inf]]), np.array([1, 2, math.nan])[::2]])
def test_a_non_finite_result_is_refused_by_name(client, monkeypatch, value):
    monkeypatch.setattr(handlers, "handle_likelihood", lambda *_: {"group": "id", "effects": [{"sd": value}]})
    reply = client.post("/v1/likelihood", json=BERNOULLI_REQUEST)
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_parameters")
    assert "effects.0.sd" in reply.json()["detail"]


def test_a_streamed_reply_equals_the_buffered_one(client, evaluation, monkeypatch):
    evaluation["output"] = dict.fromkeys(["scores", "hessian", "effects", "fitted"], True)
    buffered = client.post("/v1/likelihood", json=evaluation)
    monkeypatch.setattr("marglik.api.codec._CHUNK_ELEMENTS", 5)
    streamed = client.post("/v1/likelihood", json=evaluation)
    assert ("content-length" in buffered.headers, "content-length" in streamed.headers) == (True, False)
    assert streamed.content == buffered.content


@pytest.mark.parametrize("depth", [300, 900, 5000])
@pytest.mark.parametrize("location", ["cell", "levels", "field"])
def test_deep_nesting_is_refused(client, location, depth):
    request = {
        "data": {"columns": {"id": [1, 2], "y": [0, "HERE" if location == "cell" else 1]}},
        "model": {"formula": "y ~ (1 | id)", "family": "binomial", "levels": "HERE" if location == "levels" else None},
    } | ({"other": "HERE"} if location == "field" else {})
    body = json.dumps(request).replace('"HERE"', "[" * depth + "]" * depth)
    assert client.post("/v1/model", content=body).status_code == 422
