"""pandas and Polars frames, and NumPy's values, in the forms that the client sends.

A frame has the same meaning inline and uploaded. Arrow is imported only where it is needed.
"""

import io
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any, Protocol

import msgspec
import numpy as np
from pydantic_core import from_json, to_json

_NUMERIC_TYPE = re.compile(r"(u?int|float)(8|16|32|64)", re.IGNORECASE)  # as both libraries name them
_NARROW_FLOAT_TYPE = re.compile(r"(float(16|32)|(half)?float(?=\[))(\[pyarrow\])?", re.IGNORECASE)
# Parquet would lose the order of numeric categories, and Arrow would guess one type for Python objects.
_NON_ARROW_TYPE = re.compile(r"object|categor|enum|dictionary|u?int128", re.IGNORECASE)
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})


class DataFrameLike(Protocol):
    @property
    def columns(self) -> Any: ...

    def __getitem__(self, name: Any, /) -> Any: ...


def encode_columns(frame: DataFrameLike) -> dict[str, msgspec.Raw]:
    columns: dict[str, msgspec.Raw] = {}
    for name, series in _iterate_columns(frame):
        # A JSON object cannot repeat a name. The service refuses a column of objects if the model uses it.
        columns[name] = (
            encode_json([{"duplicate column": name}] * len(series)) if name in columns else _encode_series(series)
        )
    return columns


def encode_json(value: Any) -> msgspec.Raw:
    """Encode `value`, keeping infinities so that the service refuses them. msgspec would write them as null."""
    return _dump_json(_normalize_value(value))


def encode_data(data: Mapping[str, Any]) -> msgspec.Raw:
    """Encode a request's `data`, in which `columns` may map names to series."""
    columns: Any = data.get("columns")
    if not hasattr(columns, "items"):
        return encode_json(data)
    arrays = {name: _normalize_series(cells) if hasattr(cells, "to_list") else cells for name, cells in columns.items()}
    return encode_json({**data, "columns": arrays})


def encode_parquet(frame: DataFrameLike) -> bytes:
    """Return `frame` as a Parquet file."""
    import pyarrow as pa
    from pyarrow import parquet

    if hasattr(frame, "dtypes"):
        columns = [_convert_to_arrow(name, series) for name, series in _iterate_columns(frame)]
        table = pa.Table.from_arrays([array for _, array in columns], schema=pa.schema(field for field, _ in columns))
    else:
        table = pa.table(frame)
    # Past the dictionary's size limit the writer would drop the order of the levels.
    parquet.write_table(table, file := io.BytesIO(), dictionary_pagesize_limit=_get_dictionary_limit(table))
    return file.getvalue()


def _get_dictionary_limit(table: Any) -> int:
    """Return Arrow's default of 1 MiB plus room for the largest categorical column's levels."""
    chunks = (chunk for column in table.columns for chunk in column.chunks if hasattr(chunk, "dictionary"))
    return 2**20 + max((chunk.dictionary.nbytes for chunk in chunks), default=0)


def _iterate_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """Yield each column's name and series, then those of the named levels of a pandas index."""
    if hasattr(frame, "items"):
        yield from ((str(name), series) for name, series in frame.items())
        for index, name in enumerate(frame.index.names if hasattr(frame, "index") else ()):
            if name is not None and name not in frame.columns:
                yield str(name), frame.index.get_level_values(index).to_series()
    else:
        yield from ((str(name), frame[name]) for name in frame.columns)


def _dump_json(value: Any) -> msgspec.Raw:
    return msgspec.Raw(to_json(value, inf_nan_mode="constants", serialize_unknown=True))


def _encode_series(series: Any) -> msgspec.Raw:
    if _NUMERIC_TYPE.fullmatch(str(series.dtype)):
        values = _widen_array(series.to_numpy())
        kind = values.dtype.kind
        # Past 2^53 a float may be infinite, or a long id that a missing cell has made a float.
        if kind in "iu" or (kind == "f" and not (np.abs(values) >= 2**53).any()):
            return msgspec.Raw(msgspec.json.encode(values.tolist()))
    return _dump_json(_normalize_series(series))


def _normalize_series(series: Any) -> list[Any] | dict[str, Any]:
    """Return the column as `data.columns` holds it: an array of cells, or a factor."""
    cells = _get_cells(series)
    dtype = series.dtype
    if hasattr(dtype, "ordered"):  # pandas's Categorical
        return {"cells": cells, "levels": _get_cells(dtype.categories), "ordered": bool(dtype.ordered)}
    if type(dtype).__name__ == "Enum":
        return {"cells": cells, "levels": dtype.categories.to_list(), "ordered": True}
    if type(dtype).__name__ == "Categorical":  # Polars's, whose levels have no order
        return {"cells": cells, "levels": None}
    if str(dtype).startswith("dictionary"):  # pandas's ArrowDtype
        levels = series.array.__arrow_array__().combine_chunks().dictionary.to_pylist()
        return {"cells": cells, "levels": _normalize_value(levels), "ordered": bool(dtype.pyarrow_dtype.ordered)}
    return cells


def _get_cells(series: Any) -> list[Any]:
    dtype = series.dtype.categories.dtype if hasattr(series.dtype, "ordered") else series.dtype
    if getattr(series, "hasnans", False):  # pandas has several marks for a missing cell
        series = series.astype(object).where(series.notna(), None)
    if _NARROW_FLOAT_TYPE.fullmatch(name := str(dtype)):
        return _widen_array(
            np.array(series.to_list(), np.float16 if re.search("16|half", name) else np.float32)
        ).tolist()
    return _normalize_value(series.to_list())


def _widen_array(values: np.ndarray) -> np.ndarray:
    if values.dtype not in (np.float16, np.float32):
        return values
    from marglik.tables.floats import widen_floats

    return widen_floats(values.ravel()).reshape(values.shape)


def _normalize_value(value: Any) -> Any:
    """Replace the values that JSON lacks, or whose default text the service would read as a factor."""
    if type(value) in _JSON_SCALARS:
        return value
    match value:
        case list() | tuple():
            return value if _JSON_SCALARS.issuperset(map(type, value)) else list(map(_normalize_value, value))
        case dict() if _JSON_SCALARS.issuperset(map(type, value.values())):
            return value
        case Decimal():
            return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
        case timedelta() | np.timedelta64():  # it has no unit, so the service refuses it if the model uses it
            return {"duration": str(value)}
        case np.ndarray() if value.dtype.kind in "mM":
            return list(map(_normalize_value, value))
        case np.datetime64():
            return None if np.isnat(value) else str(value)
        case np.ndarray() | np.generic():
            return _normalize_value(_widen_array(np.asarray(value)).tolist())
        case bytes():
            return _decode_bytes(value)
    if hasattr(value, "keys"):  # a mapping, or a pandas series of named values
        return {key: _normalize_value(item) for key, item in dict(value).items()}
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def _decode_bytes(value: bytes) -> Any:
    with suppress(UnicodeDecodeError):
        return value.decode()
    with suppress(ValueError):
        return str(uuid.UUID(bytes=value))
    return {"bytes": len(value)}


def _convert_to_arrow(name: str, series: Any) -> tuple[Any, Any]:
    """Return the column's Arrow field and array."""
    import pyarrow as pa

    from marglik.tables.arrow_columns import MIXED_TYPES_KEY
    from marglik.tables.columns import NumberColumn, TextColumn
    from marglik.tables.inline import convert_json_column

    if not _NON_ARROW_TYPE.match(str(series.dtype)):
        with suppress(pa.ArrowException, TypeError):
            array = series.to_arrow() if hasattr(series, "to_arrow") else pa.array(series)
            return pa.field(name, array.type), array
    metadata = None
    match convert_json_column(from_json(bytes(_encode_series(series)))):
        case NumberColumn(values):
            array = pa.array(values)
        case TextColumn(cells, style, None):
            array, metadata = cells, {MIXED_TYPES_KEY: b""} if style == "plain" else None
        case TextColumn(cells, _, order) if order is not None:
            array = _encode_dictionary(cells, order.levels, order.is_ordered)
        case _:
            array = pa.nulls(len(series), pa.struct([("python_object", pa.bool_())]))
    return pa.field(name, array.type, metadata=metadata), array


def _encode_dictionary(cells: Any, levels: list[str], is_ordered: bool) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    # Cells that are not levels, such as padded or missing texts, follow the levels.
    dictionary = pc.unique(pa.chunked_array([pa.array(levels, cells.type), *cells.chunks])).drop_null()
    return pa.DictionaryArray.from_arrays(
        pc.index_in(cells, dictionary).combine_chunks(), dictionary, ordered=is_ordered
    )
