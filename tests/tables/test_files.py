import base64
import datetime
import gzip
import io
import json
import random
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from marglik.errors import MarglikError
from marglik.tables.files import read_file
from tests.errors import assert_raises_error, override_settings

COLUMNS = {"arm": ["é", None, "b"], "dose": [0.0, None, 1.25], "id": [1, 1, 2]}


def write_parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def write_delta_parquet(columns):
    return write_parquet(columns, use_dictionary=False, column_encoding={"arm": "DELTA_BYTE_ARRAY"})


def write_arrow(columns, open_writer=pa.ipc.new_file):
    table, file = pa.table(columns), io.BytesIO()
    with open_writer(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return file.getvalue()


def write_arrow_stream(columns):
    return write_arrow(columns, pa.ipc.new_stream)


def write_xlsx(columns):
    book = openpyxl.Workbook()
    for row in ["Notes"], ["Exported", "today"]:
        book.active.append(row)
    sheet = book.create_sheet()
    for row in ["Trial 7"], [], list(columns), *zip(*columns.values(), strict=True):
        sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


FORMATS = [write_parquet, write_delta_parquet, write_arrow, write_arrow_stream, write_xlsx]


def assert_expected_columns(table):
    np.testing.assert_array_equal(table.read_numbers("dose"), [0, np.nan, 1.25])
    assert [part.tolist() for part in table.read_labels("arm")] == [[0, -1, 1], ["é", "b"]]
    assert table.read_labels("id").texts.tolist() == ["1", "2"]


@pytest.mark.parametrize("write", FORMATS)
def test_formats(write):
    assert_expected_columns(read_file(write(COLUMNS)))


@pytest.mark.parametrize("version", [5, 8])
def test_xpt(tmp_path, version):
    pyreadstat.write_xport(pd.DataFrame(COLUMNS), tmp_path / "t.xpt", file_format_version=version)
    data = (tmp_path / "t.xpt").read_bytes()
    assert_expected_columns(read_file(data))
    assert_expected_columns(read_file(data.replace("é".encode(), "é ".encode("cp1252"))))
    with assert_raises_error("invalid_data", "cut short"):
        read_file(data[:-50])


@pytest.mark.parametrize("write", [write_parquet, write_arrow])
def test_column_types(write):
    columns = {
        "long": [2**60, 2**60 + 1],
        "flag": [True, False],
        "category": pa.array(["2", "1"]).dictionary_encode(),
        "decimal": [Decimal("1.50"), Decimal("2.25")],
        "day": [datetime.date(2024, 1, 2)] * 2,
        "list": [[1], []],
    }
    table = read_file(write(columns))
    assert table.read_labels("long").texts.tolist() == [str(2**60), str(2**60 + 1)]
    assert [table.infer_kind(name)[0] for name in ("flag", "category", "day")] == ["boolean", "text", "text"]
    assert table.read_numbers("decimal").tolist() == [1.5, 2.25]
    with assert_raises_error("invalid_data", "'list'"):
        table.read_numbers("list")


@pytest.mark.parametrize("write", FORMATS)
def test_limits_count_what_a_file_unpacks_to(write):
    data = write({"arm": [f"{'a' * 10_000}{k % 2}" for k in range(50)], "id": [1] * 50})
    with override_settings(max_body_bytes=max(len(data), 25_000)), assert_raises_error("too_large"):
        read_file(data)
    with override_settings(max_rows=49), assert_raises_error("too_large"):
        read_file(data)


@pytest.mark.parametrize("write", FORMATS)
def test_damaged_files_are_read_or_refused(write):
    rng, data, refused_count = random.Random(1), write(COLUMNS), 0
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            table = read_file(bytes(damaged))
            for name in table.names:
                table.read_labels(name)
        except MarglikError:
            refused_count += 1
    assert refused_count > 0


def test_other_formats():
    with assert_raises_error("invalid_data", "Unpack"):
        read_file(gzip.compress(b"id,y\n1,0\n", mtime=0))


@pytest.mark.parametrize("version", [5, 8])
def test_xpt_truncated_at_a_record_boundary_is_refused(tmp_path, version):
    frame = pd.DataFrame({name: np.arange(1.0, 41) / 7 for name in "abc"})
    pyreadstat.write_xport(frame, tmp_path / "t.xpt", file_format_version=version)
    data = (tmp_path / "t.xpt").read_bytes()
    assert read_file(data).n_rows == 40
    for removed_bytes in range(80, len(data), 80):
        if version == 8 or removed_bytes % 24:  # version 5 cannot show a truncation between two rows
            with assert_raises_error("invalid_data"):
                read_file(data[:-removed_bytes])


@pytest.mark.parametrize("write", FORMATS)
def test_truncated_files_are_refused(write):
    data = write(COLUMNS)
    for length in range(16, len(data), 8):
        with assert_raises_error("invalid_data"):
            read_file(data[:length])


def test_truncated_text_is_refused():
    for data in b'id,arm\n1,"low"\n2,"lo', "id,x\n1,25\n".encode("utf-16")[:-3]:
        with assert_raises_error("invalid_data", "cut short"):
            read_file(data)


@pytest.mark.parametrize(("encoding", "note"), [("shift_jis", "東京、表示あり。表"), ("cp850", "Müller É Å")])
@pytest.mark.parametrize("row_count", [2, 500])
def test_unused_column_in_another_code_page(encoding, note, row_count):
    text = "id,note,x\n" + "".join(f'{k},"{note}",0.5\n' for k in range(row_count))
    assert read_file(text.encode(encoding)).read_numbers("x").tolist() == [0.5] * row_count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(client, encoding):
    body = json.dumps({"base64": base64.b64encode(b"id,y\n1,2\n").decode()}).encode(encoding)
    assert client.post("/v1/datasets", content=body).json()["columns"] == ["id", "y"]
