import pytest

from marglik.api import examples
from marglik.api.access import describe_unsafe_exposure
from marglik.settings import Settings

FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in ("first", "second"))


def test_keys_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MARGLIK_API_KEYS", "first, second,")
    assert Settings().api_keys == ("first", "second")
    assert "first" not in repr(Settings())


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer firs", "Basic first", b"Bearer \xe9"])
def test_a_wrong_key_is_refused(client_with, header):
    client, headers = client_with(api_keys="first,second"), {"Authorization": header} if header else {}
    for reply in (client.post("/v1/model", headers=headers), client.get("/metrics", headers=headers)):
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert client.get("/healthz", headers=headers).status_code == 200


def test_a_table_is_visible_only_to_its_key(client_with):
    client = client_with(api_keys="first,second")
    dataset_id = client.post("/v1/datasets", content=examples.CSV, headers=FIRST).json()["id"]
    request = examples.MODEL_REQUEST | {"data": {"dataset": dataset_id}}
    assert client.post("/v1/model", json=request, headers=FIRST).status_code == 200
    assert client.post("/v1/model", json=request, headers=SECOND).status_code == 404
    assert client.get(f"/v1/datasets/{dataset_id}", headers=SECOND).status_code == 404
    assert client.delete(f"/v1/datasets/{dataset_id}", headers=SECOND).status_code == 404
    assert client_with().get(f"/v1/datasets/{dataset_id}").status_code == 404
    assert client.get(f"/v1/datasets/{dataset_id}", headers=FIRST).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "Stats.test"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 401),
        ({"Origin": "https://other.test"}, 401),
        ({"Origin": "null"}, 401),
        ({"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, 401),
        ({"Host": "127.0.0.1.rebound.test"}, 401),
    ],
)
def test_without_keys_other_origins_and_hosts_are_refused(client_with, headers, status):
    reply = client_with(allowed_hosts="stats.test").post("/v1/model", json=examples.MODEL_REQUEST, headers=headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("settings", "starts"),
    [
        ({}, True),
        ({"host": "::1"}, True),
        ({"host": "localhost"}, True),
        ({"host": "0.0.0.0"}, False),
        ({"host": ""}, False),
        ({"host": "0.0.0.0", "api_keys": " , "}, False),
        ({"host": "0.0.0.0", "api_keys": "first"}, True),
        ({"host": "0.0.0.0", "access_control": "off"}, True),
    ],
)
def test_listening_beyond_loopback_needs_keys(settings, starts):
    assert (describe_unsafe_exposure(Settings(**settings)) is None) == starts
