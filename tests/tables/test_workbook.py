import io
import zipfile
from datetime import timedelta

import openpyxl
import pytest

from marglik.tables.files import read_file
from tests.errors import assert_raises_error

ROWS = [["id", "x", "y"], [1, 0, 2.5], [1, 1, 3.5], [2, 0, 4.5]]


def build_workbook(merged_ranges=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged_ranges:
            sheet.merge_cells(cells)
    book.save(file := io.BytesIO())
    return file.getvalue()


def replace_xml(data, *replacements):
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file := io.BytesIO(), "w", 8) as target:
        members = {name: source.read(name) for name in source.namelist()}
        for old, new in replacements:
            assert any(old in content for content in members.values())
            members = {name: content.replace(old, new) for name, content in members.items()}
        for name, content in members.items():
            target.writestr(name, content)
    return file.getvalue()


def test_several_data_sheets_need_a_name(client):
    data = build_workbook(**{"notes": [["Trial 7"]], "raw": ROWS, "clean & é": ROWS[:3]})
    problem = client.post("/v1/datasets", content=data)
    assert problem.status_code == 422
    assert "'raw', 'clean & é'" in problem.json()["detail"]
    stored = client.post("/v1/datasets", content=data, params={"sheet": "clean & é"}).json()
    assert (stored["sheet"], stored["n_rows"]) == ("clean & é", 2)
    assert client.get(f"/v1/datasets/{stored['id']}").json() == stored
    with assert_raises_error("invalid_data", "'other'", "'raw'"):
        read_file(data, "other")
    with assert_raises_error("invalid_request", "not an xlsx"):
        read_file(b"id,y\n1,2\n", "raw")


def test_only_data_sheet_is_selected():
    assert read_file(build_workbook(notes=[["Trial 7"]], raw=ROWS)).sheet == "raw"


def build_formula_workbook(cached_values, is_saved_by_spreadsheet):
    data = build_workbook(data=[["id", "y"], [1, "=A2-1"], [2, "=A3-1"]])
    cells = [b"<f>A2-1</f>", b"<f>A3-1</f>"]
    replacements = [(cell + b"<v />", cell + value) for cell, value in zip(cells, cached_values, strict=True)]
    return replace_xml(data, *replacements, *[(b'fullCalcOnLoad="1"', b"")] * is_saved_by_spreadsheet)


@pytest.mark.parametrize(
    ("cached_value", "is_saved_by_spreadsheet"), [(b"<v/>", False), (b"", True), (b"<v>0</v>", False)]
)
def test_uncomputed_formulas_are_refused(cached_value, is_saved_by_spreadsheet):
    with assert_raises_error("invalid_data", "B2", "formula"):
        read_file(build_formula_workbook([cached_value] * 2, is_saved_by_spreadsheet))


@pytest.mark.parametrize(("values", "is_saved_by_spreadsheet"), [([0, 0], True), ([0, 1], False)])
def test_computed_formulas_are_read(values, is_saved_by_spreadsheet):
    data = build_formula_workbook([b"<v>%d</v>" % value for value in values], is_saved_by_spreadsheet)
    assert read_file(data).read_numbers("y").tolist() == values


def test_merged_cells_are_refused_only_in_a_used_column():
    table = read_file(build_workbook(["A1:C1", "C3:C4"], data=[["Trial 7"], *ROWS]))
    assert table.read_numbers("x").tolist() == [0, 1, 0]
    with assert_raises_error("invalid_data", "'y'", "C3:C4"):
        table.read_numbers("y")


def test_durations_are_not_a_factor():
    with assert_raises_error("invalid_data", "duration"):
        read_file(build_workbook(data=[["id", "t"], [1, timedelta(hours=30)]])).infer_kind("t")


def test_repeated_long_cell_is_refused():
    data = build_workbook(data=[["id", "note"], *([k, "long"] for k in range(2500))])
    with assert_raises_error("too_large", "repeat a long text"):
        read_file(replace_xml(data, (b">long<", b">%b<" % (b"a" * 32_000))))


def test_cells_far_outside_the_table_are_refused():
    with assert_raises_error("too_large", "far outside"):
        read_file(build_workbook(data=[["id", "y"], *({1: k, 2: 0, 16_384: 0} for k in range(1000))]))
