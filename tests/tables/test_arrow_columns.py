import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from marglik.design.levels import infer_levels
from marglik.tables.files import read_file
from marglik.tables.store import TableStore
from tests.errors import assert_raises_error
from tests.tables.test_files import write_arrow, write_arrow_stream, write_parquet

WRITERS = [write_parquet, write_arrow, write_arrow_stream]


def get_levels(table, name="x"):
    assert table.infer_kind(name) == ("text", None)
    return infer_levels(table.read_labels(name).texts.tolist(), table.get_level_order(name))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("levels", [["placebo", "low", "high"], ["2.5", "10", "0.5"]])
def test_dictionary_order_is_kept_and_stored(write, levels, tmp_path):
    cells = pd.Categorical([levels[2], None, levels[1], levels[0]], ["unused", *levels])
    table, store = read_file(write({"x": pa.array(cells)})), TableStore(tmp_path)
    assert get_levels(table) == get_levels(store.open_table(store.save_table(table, "")["id"], "")) == levels


def test_numeric_categories_are_a_factor():
    columns = {"x": pa.array(pd.Categorical([10, 2, 5], [5, 10, 2]))}
    assert get_levels(read_file(write_arrow(columns))) == ["5", "10", "2"]
    assert get_levels(read_file(write_parquet(columns))) == ["2", "5", "10"]  # Parquet does not store their order


def test_parquet_compression_dictionary_is_not_a_level_order():
    assert read_file(write_parquet({"x": ["b", "a"]})).get_level_order("x") is None


@pytest.mark.parametrize("method", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_polars_enum_keeps_its_order_and_categorical_is_sorted(method):
    frame = pl.DataFrame({"x": ["b", "c", "a"], "y": ["b", "c", "a"]}, {"x": pl.Enum(list("cab")), "y": pl.Categorical})
    getattr(frame, method)(file := io.BytesIO())
    table = read_file(file.getvalue())
    assert (get_levels(table, "x"), get_levels(table, "y")) == (list("cab"), list("abc"))


@pytest.mark.parametrize("write", WRITERS)
def test_narrow_floats_decimals_and_uuids(write):
    ids = [uuid.UUID(int=2**127 + 5), uuid.UUID(int=2**127 + 6)]
    binary = [ids[0].bytes, None, ids[1].bytes]
    columns = {
        "single": pa.array([24.1, None, 0.3], pa.float32()),
        "half": pa.array(np.array([24.1, np.nan, 0.3], np.float16)),
        "decimal": [Decimal("24.10"), None, Decimal("0.30")],
        "uuid": pa.array(binary, pa.uuid()),
        "fixed": pa.array(binary, pa.binary(16)),
        "binary": binary,
    }
    table = read_file(write(columns))
    for name in "single", "half", "decimal":
        np.testing.assert_array_equal(table.read_numbers(name), [24.1, np.nan, 0.3])
    for name in "uuid", "fixed", "binary":
        assert [part.tolist() for part in table.read_labels(name)] == [[0, -1, 1], list(map(str, ids))]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("value_type", [pa.string(), pa.binary(30_000)])
def test_repeated_long_dictionary_value_is_refused(write, value_type):
    cells = pa.DictionaryArray.from_arrays(np.zeros(3000, np.int32), pa.array([b"a" * 30_000]).cast(value_type))
    with assert_raises_error("too_large", "repeat a long text"):
        read_file(write({"x": cells}))


def test_stream_truncated_between_batches_is_refused():
    batch, file = pa.record_batch({"x": [1, 2]}), io.BytesIO()
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write(batch)
        first_batch = file.getvalue()
        writer.write(batch)
    assert read_file(file.getvalue()).n_rows == 4
    for data in first_batch, file.getvalue() * 2:
        with assert_raises_error("invalid_data", "end-of-stream"):
            read_file(data)


def test_categories_declared_only_in_pandas_metadata():
    table = pa.table(pd.DataFrame({"x": pd.Categorical(["a", "b"], ["b", "a"])}))
    with pq.ParquetWriter(file := io.BytesIO(), table.schema, store_schema=False) as writer:
        writer.write(table)
        writer.add_key_value_metadata(table.schema.metadata)
    assert get_levels(read_file(file.getvalue())) == ["b", "a"]
