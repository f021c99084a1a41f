"""Delimited text, as written by spreadsheets, by statistics packages and by hand."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.tables.cells import CellError
from marglik.tables.columns import TextColumn
from marglik.tables.dialect import Dialect, detect_dialect
from marglik.tables.header import TOTAL_ROW_MESSAGE, is_total
from marglik.tables.limits import check_shape
from marglik.tables.quoting import normalize_quotes
from marglik.tables.splitting import split_columns
from marglik.tables.table import Table

_BLOCK_BYTES = 2**22
_MAX_PATTERN_CELLS = 100  # keeps a repetition count within the limits of Arrow's regular expressions


def read_delimited(data: bytes, pointer: str = "/data") -> Table:
    """Return the table in the UTF-8 text `data`."""
    data = normalize_quotes(data)
    try:
        dialect = detect_dialect(data)
        if dialect is None:
            raise CellError("it has no header. Its first row must name the columns.")
        check_shape(0, dialect.column_count, pointer)
        body = pa.py_buffer(data)[dialect.body_offset :]
        columns = split_columns(
            _strip_padding(body, dialect.delimiter) if dialect.is_padded else body, dialect, pointer
        )
        if b'"' in data:
            _check_quotes(columns, dialect.delimiter)
            _check_last_quote(data, columns[-1], dialect.delimiter)
        if b"#" in data:
            _check_comments(columns[0])
        _check_total(columns[0])
        names = _match_column_names(columns, dialect)
    except (CellError, csv.Error, pa.ArrowInvalid) as error:
        raise MarglikError("invalid_data", f"The text cannot be read as a table: {error}", pointer) from None
    text_columns = [TextColumn(cells, "comma" if dialect.has_decimal_comma else "plain") for cells in columns]
    return Table(names, len(columns[0]), text_columns.__getitem__, pointer)


def _strip_padding(body: pa.Buffer, delimiter: str) -> pa.Buffer:
    """Return `body` without the unquoted spaces at the start of a cell or the end of a line."""
    text, out = np.frombuffer(body, np.uint8), pa.BufferOutputStream()
    space, line_ends = ord(" "), list(b"\r\n")
    start, in_quotes = 0, False
    while start < len(text):
        get_execution_context().check_cancellation()
        block = text[start : start + _BLOCK_BYTES]
        if start + len(block) < len(text):
            block = block[: len(block) - np.isin(block[::-1], line_ends).argmax()]
        start += len(block)
        outside = np.logical_xor.accumulate(block == ord('"')) == in_quotes
        in_quotes = not outside[-1]
        if delimiter == " ":
            block = np.where(outside & (block == ord("\t")), np.uint8(space), block)
        leading = np.append(True, np.isin(block[:-1], [space, ord(delimiter), *line_ends]))
        keep = ~(outside & leading & (block == space))
        block, outside = block[keep], outside[keep]
        trailing = np.append(np.isin(block[1:], line_ends), True)
        out.write(block[~(outside & trailing & (block == space))])
    return out.getvalue()


def _check_quotes(columns: list[pa.ChunkedArray], delimiter: str) -> None:
    """Refuse an unclosed quote, which would make the following rows part of its cell."""
    separator = f"\\x{ord(delimiter):02x}"
    cell_pattern = f"[^{separator}\\r\\n]*"
    row_pattern = f"[\\r\\n]{cell_pattern}(?:{separator}{cell_pattern}){{{min(len(columns) - 1, _MAX_PATTERN_CELLS)}}}"
    for cells in columns:
        if any(b"\n" in (text := _get_text_bytes(chunk)) or b"\r" in text for chunk in cells.chunks):
            row = pc.index(pc.match_substring_regex(cells, row_pattern + "(?:$|[\\r\\n])"), True).as_py()
            if row >= 0:
                raise CellError(f"a quote in row {row + 1} runs on into the rows below. Close or remove it.")


def _check_last_quote(data: bytes, last_column: pa.ChunkedArray, delimiter: str) -> None:
    """Refuse text that ends inside a quoted cell, which Arrow reads as if the quote were closed."""
    if len(last_column):
        cell = (last_column[-1].as_py() or "").replace('"', '""')
        if data.endswith(f'{delimiter}"{cell}'.encode()):
            raise CellError(
                f"it ends inside a quote in row {len(last_column)}, so it may be cut short. Close the quote."
            )


def _get_text_bytes(chunk: pa.Array) -> bytes:
    """Return the concatenated cells of `chunk`."""
    buffer = chunk.buffers()[2]
    return b"" if buffer is None else buffer.to_pybytes()


def _check_comments(first_column: pa.ChunkedArray) -> None:
    """Refuse a numeric row that starts with #, which NONMEM skips and other programs read."""
    marked = pc.match_substring_regex(first_column, r"^\s*#\s*[0-9]")
    if pc.any(marked).as_py() and pc.any(pc.match_substring_regex(first_column, r"^\s*[0-9]")).as_py():
        row = pc.index(marked, True).as_py() + 1
        raise CellError(f"row {row} starts with #, and may be commented out. Remove the row or the #.")


def _check_total(first_column: pa.ChunkedArray) -> None:
    if (
        len(first_column) > 1
        and is_total(first_column[-1].as_py())
        and pc.index(first_column, first_column[-1]).as_py() == len(first_column) - 1
    ):
        raise CellError(TOTAL_ROW_MESSAGE)


def _match_column_names(columns: list[pa.ChunkedArray], dialect: Dialect) -> list[str]:
    """Return one name for each column. The header's length may differ only by trailing separators or R's row names."""
    names, column_count = dialect.names, dialect.column_count
    extra = columns[len(names) :]
    if not any(names[column_count:]) and all(cells.null_count == len(cells) for cells in extra):
        return (names + [""] * len(extra))[:column_count]  # a separator ends the header, or each row
    # R leaves its row names without a header. Unquoted decimal commas would look the same.
    has_row_names = len(extra) == 1 and (
        dialect.starts_with_quote or dialect.has_decimal_point or dialect.delimiter != ","
    )
    if has_row_names and pc.count_distinct(columns[0]).as_py() == len(columns[0]):
        return ["", *names]
    raise CellError(
        f"the header names {len(names)} columns, and row 1 has {column_count} cells. Name each column, and quote "
        "cells that hold the separator, such as numbers with decimal commas."
    )
