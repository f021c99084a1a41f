"""Parquet and Arrow files."""

import base64

import pyarrow as pa
import pyarrow.parquet as pq

from marglik.tables.arrow_columns import build_unusable_column, convert_column, count_text_bytes
from marglik.tables.arrow_sizes import read_declared_size
from marglik.tables.limits import check_expansion, check_shape
from marglik.tables.table import Table

_DELTA_TEXT = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
_DELTA_BATCH_ROWS = 256  # small, since a batch is decoded before its size is checked


def read_parquet(data: bytes) -> Table:
    metadata = pq.read_metadata(pa.py_buffer(data))
    row_groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
    check_shape(max(metadata.num_rows, sum(group.num_rows for group in row_groups)), metadata.num_columns)

    def check_size(byte_count: int) -> None:
        check_expansion(byte_count, len(data), metadata.num_rows * metadata.num_columns)

    check_size(sum(group.total_byte_size for group in row_groups))
    leaves = [metadata.schema.column(k) for k in range(metadata.num_columns)]
    check_size(metadata.num_rows * sum(leaf.length for leaf in leaves))
    chunks = [group.column(k) for group in row_groups for k in range(metadata.num_columns)]
    # Text stays dictionary-encoded until its decoded size is known. Delta-encoded text is measured in batches.
    delta_encoded = {chunk.path_in_schema for chunk in chunks if _DELTA_TEXT.intersection(chunk.encodings)}
    file = pq.ParquetFile(
        pa.py_buffer(data), read_dictionary=[leaf.path for leaf in leaves if leaf.path not in delta_encoded]
    )
    byte_count = 0
    for batch in (
        file.iter_batches(_DELTA_BATCH_ROWS, columns=list(delta_encoded), use_threads=False) if delta_encoded else ()
    ):
        check_size(byte_count := byte_count + batch.nbytes)
    fields = list(file.schema_arrow)
    flat_names = [field.name for field in fields if not pa.types.is_nested(field.type)]
    table = file.read(list(dict.fromkeys(flat_names)), use_threads=False)
    check_size(sum(map(count_text_bytes, table.columns)))
    categorical = _get_categorical_fields(metadata)
    without_dictionary = {chunk.path_in_schema for chunk in chunks if not chunk.has_dictionary_page}
    columns = []
    for field, cells in zip(table.schema, table.columns, strict=True):
        declared = field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        columns.append(
            convert_column(cells, categorical.get(field.name, declared), field.name not in without_dictionary)
        )
    nested_fields = [field for field in fields if pa.types.is_nested(field.type)]
    columns += [build_unusable_column(field.type) for field in nested_fields]
    return Table(table.column_names + [field.name for field in nested_fields], len(table), columns.__getitem__, "")


def _get_categorical_fields(metadata: pq.FileMetaData) -> dict[str, pa.Field]:
    """Return the fields that the writer declared categorical. Parquet's own dictionaries are only compression."""
    entries = metadata.metadata or {}
    if b"ARROW:schema" in entries:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(entries[b"ARROW:schema"])))
        return {field.name: field for field in schema if pa.types.is_dictionary(field.type)}
    return {  # fastparquet writes only pandas's metadata
        column["name"]: pa.field("", pa.dictionary(pa.int32(), pa.string(), column["metadata"]["ordered"]))
        for column in (pa.schema([], entries).pandas_metadata or {}).get("columns", ())
        if column["pandas_type"] == "categorical"
    }


def read_arrow(data: bytes) -> Table:
    is_file = data.startswith(b"ARROW1")
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(data)
    row_count, byte_count = read_declared_size(data, is_file)
    check_shape(row_count, len(reader.schema))
    cell_count = row_count * len(reader.schema)
    check_expansion(byte_count, len(data), cell_count)
    table = reader.read_all()
    table.validate(full=True)  # the reader trusts the file's offsets
    check_expansion(sum(map(count_text_bytes, table.columns)), len(data), cell_count)
    columns = list(map(convert_column, table.columns, table.schema, strict=True))
    return Table(table.column_names, len(table), columns.__getitem__, "")
