"""Tables given inline in a request's JSON."""

from contextlib import suppress
from datetime import timedelta
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from marglik.errors import MarglikError
from marglik.tables.cells import format_number, quote_text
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
from marglik.tables.delimited import read_delimited
from marglik.tables.limits import check_shape
from marglik.tables.table import Table

_NUMBERS = (pa.int64(), pa.float64())
_MIN_CELLS_FOR_ARROW = 400  # below this, NumPy converts a numeric column about 10 microseconds faster than Arrow


def read_columns(columns: dict[str, Any] | list[Any], pointer: str = "/data") -> Table:
    if isinstance(columns, list):
        return read_records(columns, pointer)
    if not isinstance(columns, dict) or not columns:
        raise MarglikError("invalid_data", "`columns` must map each column's name to an array.", pointer)
    names, first_column = list(columns), next(iter(columns.values()))
    # pandas by default writes each column as an object, from the row's label to its cell.
    if not _is_factor(first_column) and all(
        isinstance(cells, dict) and cells.keys() == first_column.keys() for cells in columns.values()
    ):
        columns = {name: [cells[label] for label in first_column] for name, cells in columns.items()}
    values = list(columns.values())
    arrays = [_wrap_scalar(value["cells"] if _is_factor(value) else value) for value in values]
    row_count = len(arrays[0])
    for name, cells in zip(names, arrays, strict=True):
        if len(cells) != row_count:
            raise MarglikError(
                "invalid_data",
                f"Column {quote_text(name)} has length {len(cells)}, but {quote_text(names[0])} has length "
                f"{row_count}. Give every column one cell for each row, with null for a missing one.",
                pointer,
            )
    check_shape(row_count, len(names), pointer)
    factor_indices = {k for k, value in enumerate(values) if _is_factor(value)}
    return Table(names, row_count, lambda k: convert_json_column(values[k]), pointer, factor_indices)


def convert_json_column(value: Any) -> Column:
    """Convert one value of `columns`: an array of cells, a single cell, or a factor."""
    if not _is_factor(value):
        return convert_cells(_wrap_scalar(value))
    column = convert_cells(_wrap_scalar(value["cells"]))
    if isinstance(column, UnusableColumn):
        return column
    if value["levels"] is None:
        return column.to_factor(LevelOrder(sort_texts(normalize_levels(column)), is_ordered=False))
    level_column, is_ordered = convert_cells(_wrap_scalar(value["levels"])), value.get("ordered", False)
    if isinstance(level_column, UnusableColumn) or not isinstance(is_ordered, bool):
        return UnusableColumn("needs an array of numbers or strings in `levels`, and true or false in `ordered`.")
    levels = normalize_levels(level_column)
    if unlisted := set(column.read_labels().texts).difference(levels):
        return UnusableColumn(f"has the cell {quote_text(min(unlisted))}, which is not among its `levels`.")
    return column.to_factor(LevelOrder(levels, is_ordered))


def _is_factor(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() - {"ordered"} == {"cells", "levels"}


def _wrap_scalar(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_records(records: list[Any] | dict[str, Any], pointer: str = "/data") -> Table:
    rows = records if isinstance(records, list) else [records]
    check_shape(len(rows), 0, pointer)
    if set(map(type, rows)) - {dict}:
        row = next(k for k, record in enumerate(rows, 1) if type(record) is not dict)
        raise MarglikError("invalid_data", f"Each record must be an object, and row {row} is not.", pointer)
    first_has_all_keys = bool(rows) and len(set().union(*rows)) == len(rows[0])
    names = list(rows[0] if first_has_all_keys else dict.fromkeys(chain.from_iterable(rows)))
    check_shape(len(rows), len(names), pointer)
    return Table(
        names,
        len(rows),
        lambda k: convert_cells(list(map(dict.get, rows, repeat(names[k])))),
        pointer,
        factor_indices=(),
    )


def read_csv(text: str, pointer: str = "/data") -> Table:
    return read_delimited(text.encode(errors="backslashreplace"), pointer)


def convert_cells(cells: list[Any]) -> Column:
    """Return the column for a list of Python values of any types."""
    if len(cells) < _MIN_CELLS_FOR_ARROW and set(map(type, cells)) <= {int, float}:
        return _convert_mixed_cells(cells)
    # Most columns are of one type, which Arrow finds and converts in a single pass.
    with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
        first_type = type(cells[0] if cells else None)
        if first_type is str:
            return TextColumn(pa.chunked_array([pa.array(cells, pa.large_string())]), "strings")
        if first_type in (int, float) and (numbers := pa.array(cells)).type in _NUMBERS:
            values = numbers.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
            if numbers.type == pa.float64() or not has_long_ids(values):
                return NumberColumn(values)
    return _convert_mixed_cells(cells)


def _convert_mixed_cells(cells: list[Any]) -> Column:
    types = set(map(type, cells)) - {NoneType}
    if dict in types and {} in cells:  # R's NULL
        return _convert_mixed_cells([None if cell == {} else cell for cell in cells])
    if types & {list, dict}:
        row, cell = next((k, cell) for k, cell in enumerate(cells, 1) if isinstance(cell, list | dict))
        keys = f", with the key {quote_text(next(iter(cell)))}" if isinstance(cell, dict) else ""
        return UnusableColumn(f"has an array or object in row {row}{keys}. Convert it to one number or text.")
    if timedelta in types:  # from a worksheet
        return UnusableColumn("has the type duration. Convert it to numbers or text.")
    try:
        if types <= {int, float}:
            values = np.array(cells, np.float64)
            if int not in types or not has_long_ids(values):
                return NumberColumn(values)
    except OverflowError:
        pass
    texts = cells if types == {str} else list(map(_format_cell, cells))
    try:
        strings = pa.chunked_array([pa.array(texts, pa.large_string())])
    except UnicodeEncodeError:
        return UnusableColumn("has text that is not valid Unicode.")
    return TextColumn(strings, "strings" if types == {str} else "plain")


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        return format_number(cell)
    return None if cell is None else str(cell)
