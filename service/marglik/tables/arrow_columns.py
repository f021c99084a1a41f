"""Conversion of Arrow arrays to columns."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marglik.execution.context import get_execution_context
from marglik.tables.collation import sort_texts
from marglik.tables.columns import (
    Column,
    LevelOrder,
    NumberColumn,
    TextColumn,
    UnusableColumn,
    has_long_ids,
    normalize_levels,
)
from marglik.tables.floats import widen_floats

MIXED_TYPES_KEY = b"marglik:mixed"  # field metadata: the client wrote a column of numbers and strings as strings
_POLARS_CATEGORICAL_PREFIX = b"_PL_CATEGORICAL"
_UUID_BYTES = 16


def convert_column(cells: pa.ChunkedArray, field: pa.Field, has_level_order: bool = True) -> Column:
    """Convert `cells`, which their writer declared as `field`.

    `has_level_order` is False if the dictionaries of `cells` were built by the reader and not stored by the writer.
    """
    get_execution_context().check_cancellation()
    try:
        if pa.types.is_dictionary(field.type):
            return _convert_factor(cells, field, has_level_order)
        column = _convert_values(_decode_dictionary(cells))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return build_unusable_column(field.type)
    if isinstance(column, TextColumn) and MIXED_TYPES_KEY in (field.metadata or ()):
        return TextColumn(column.cells)
    return column


def build_unusable_column(data_type: pa.DataType) -> Column:
    return UnusableColumn(f"has the type {str(data_type)[:60]}. Convert it to numbers or text.")


def count_text_bytes(cells: pa.ChunkedArray) -> int:
    """Return the size of the column's text once each row has its own copy."""
    byte_count = 0
    for chunk in cells.chunks:
        get_execution_context().check_cancellation()
        if pa.types.is_dictionary(chunk.type) and _is_binary(chunk.type.value_type):
            lengths = _get_lengths(chunk.dictionary)
            byte_count += max(lengths.sum(), lengths[chunk.indices.drop_null().to_numpy()].sum())
        elif _is_binary(chunk.type):
            byte_count += _get_lengths(chunk).sum()
    return int(byte_count)


def _get_lengths(text: pa.Array) -> np.ndarray:
    if text.type in (pa.string_view(), pa.binary_view()):  # each view is four words, its length first
        views = np.frombuffer(text.buffers()[1] or b"", np.uint32, 4 * len(text), 16 * text.offset)
        return views[::4] * text.is_valid().to_numpy(zero_copy_only=False)
    return pc.binary_length(text).fill_null(0).to_numpy()


def _is_binary(data_type: pa.DataType) -> bool:
    """Return True for every string and binary type."""
    return pa.types.is_fixed_size_binary(data_type) or data_type in (
        *(pa.string(), pa.large_string(), pa.string_view()),
        *(pa.binary(), pa.large_binary(), pa.binary_view()),
    )


def _decode_dictionary(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(cells.type):
        return cells
    value_type = cells.type.value_type
    if pa.types.is_nested(value_type) or isinstance(value_type, pa.BaseExtensionType):
        raise pa.ArrowNotImplementedError  # count_text_bytes has not bounded its size
    if _is_binary(value_type):  # take() has no kernel for views
        value_type = pa.large_binary()
    return pa.chunked_array(
        [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in cells.chunks], value_type
    )


def _convert_values(cells: pa.ChunkedArray) -> NumberColumn | TextColumn:
    """Raise ArrowNotImplementedError for a type that is neither numbers nor text."""
    data_type = cells.type
    if data_type in (pa.uuid(), pa.binary(_UUID_BYTES)):
        return _convert_uuids(cells)
    if _is_binary(data_type):
        try:
            return TextColumn(cells.cast(pa.large_string()), "strings")
        except pa.ArrowInvalid:  # not UTF-8; Polars writes UUIDs as variable-length binary
            return _convert_uuids(cells)
    if pa.types.is_boolean(data_type):
        return TextColumn(pc.if_else(cells, "TRUE", "FALSE"))
    if pa.types.is_floating(data_type):
        return NumberColumn(widen_floats(cells.to_numpy()))
    if pa.types.is_integer(data_type) or pa.types.is_null(data_type) or pa.types.is_decimal(data_type):
        # Arrow's direct cast of a decimal is not correctly rounded.
        exact = cells.cast(pa.large_string()) if pa.types.is_decimal(data_type) else cells
        values = exact.cast(pa.float64(), safe=False).to_numpy()
        return TextColumn(exact.cast(pa.large_string())) if has_long_ids(values) else NumberColumn(values)
    # A duration's text is a count of units that the user never chose.
    if pa.types.is_primitive(data_type) and not pa.types.is_duration(data_type):
        return TextColumn(cells.cast(pa.large_string()))
    raise pa.ArrowNotImplementedError


def _convert_uuids(cells: pa.ChunkedArray) -> TextColumn:
    binary = cells.cast(pa.binary(_UUID_BYTES))
    distinct = pc.unique(binary).drop_null()
    texts = pa.array([str(uuid.UUID(bytes=value)) for value in distinct.to_pylist()], pa.large_string())
    return TextColumn(texts.take(pc.index_in(binary, distinct)), "strings")


def _convert_factor(cells: pa.ChunkedArray, field: pa.Field, has_level_order: bool) -> TextColumn:
    column = _convert_values(_decode_dictionary(cells))
    if any(key.startswith(_POLARS_CATEGORICAL_PREFIX) for key in field.metadata or ()):
        levels = sort_texts(normalize_levels(column))
    elif has_level_order and pa.types.is_dictionary(cells.type):
        dictionaries = pa.chunked_array([chunk.dictionary for chunk in cells.chunks], cells.type.value_type)
        levels = normalize_levels(_convert_values(dictionaries))
    elif isinstance(column, NumberColumn):  # Parquet stores the order of text categories only
        levels = normalize_levels(NumberColumn(np.unique(column.values)))
    else:
        return TextColumn(column.cells, "strings", LevelOrder(sort_texts(normalize_levels(column)), is_ordered=False))
    return column.to_factor(LevelOrder(levels, bool(field.type.ordered)))
