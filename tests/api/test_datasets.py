import base64
import gzip
import io

import openpyxl
import pytest

from marglik.api import examples

FILE = examples.CSV.encode()


@pytest.mark.parametrize(
    "request_options",
    [
        {"content": FILE, "headers": {"Content-Type": "application/octet-stream"}},
        {"content": FILE, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": gzip.compress(FILE), "headers": {"Content-Encoding": "gzip"}},
        {"json": {"base64": base64.b64encode(FILE).decode()}},
        {"json": {"base64": base64.encodebytes(FILE).decode()}},  # in lines, as jsonlite writes it
    ],
)
def test_a_stored_table_gives_the_inline_result(client, evaluation, request_options):
    stored = client.post("/v1/datasets", **request_options).json()
    assert stored["n_rows"] == 48
    assert client.get(f"/v1/datasets/{stored['id']}").json() == stored
    reply = client.post("/v1/likelihood", json=evaluation | {"data": {"dataset": stored["id"]}})
    assert reply.raise_for_status().json() == client.post("/v1/likelihood", json=evaluation).json()


def test_a_deleted_table_is_not_served_from_the_design_cache(client, evaluation):
    name = client.post("/v1/datasets", content=FILE).json()["id"]
    evaluation["data"] = {"dataset": name}
    assert client.post("/v1/likelihood", json=evaluation).status_code == 200
    assert client.delete(f"/v1/datasets/{name}").status_code == 204
    assert client.post("/v1/likelihood", json=evaluation).status_code == 404
    assert client.get(f"/v1/datasets/{name}").status_code == 404
    assert client.delete(f"/v1/datasets/{name}").status_code == 404


@pytest.mark.parametrize(
    "request_options",
    [
        {"files": {"file": FILE}},
        {"json": {"base64": "a"}},
        {"json": {"base64": "é"}},
        {"json": {"base64": examples.CSV}},
        {"json": {"csv": examples.CSV}},
    ],
)
def test_an_invalid_upload_wrapper_is_refused(client, request_options):
    assert client.post("/v1/datasets", **request_options).json()["code"] == "invalid_request"


def test_a_path_is_not_read(client, evaluation, tmp_path):
    (file := tmp_path / "table.csv").write_bytes(FILE)
    for name in (str(file), f"../{tmp_path.name}/table.csv", file.as_uri()):
        assert client.post("/v1/model", json=examples.MODEL_REQUEST | {"data": {"dataset": name}}).status_code == 404
        assert client.post("/v1/model", json=examples.MODEL_REQUEST | {"data": {"csv": name}}).status_code == 422


def test_a_json_upload_names_its_sheet(client):
    workbook = openpyxl.Workbook()
    for sheet, row_count in ((workbook.active, 2), (workbook.create_sheet("clean"), 3)):
        for row in [("id", "y"), *[(1, 2)] * row_count]:
            sheet.append(row)
    workbook.save(file := io.BytesIO())
    body = {"base64": base64.b64encode(file.getvalue()).decode(), "sheet": "clean"}
    stored = client.post("/v1/datasets", json=body).json()
    assert (stored["sheet"], stored["n_rows"]) == ("clean", 3)
    assert client.post("/v1/datasets?sheet=Sheet", json=body).json()["code"] == "invalid_request"
