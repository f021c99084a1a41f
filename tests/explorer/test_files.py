from pathlib import Path

import pytest


def test_the_page_has_a_strict_policy(client):
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy


@pytest.mark.parametrize("name", ["ecg.csv", "oral_doses.csv"])
def test_the_bundled_tables_equal_the_examples(client, name):
    assert (
        client.get(f"/explorer/tables/{name}").content == (Path(__file__).parents[2] / "examples" / name).read_bytes()
    )
