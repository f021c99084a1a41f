"""Splitting of delimited rows into columns of text cells."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from marglik.execution.context import get_execution_context
from marglik.execution.pool import map_in_parallel
from marglik.tables.cells import CellError, quote_text
from marglik.tables.dialect import Dialect
from marglik.tables.limits import check_shape

_CHUNK_BYTES = 2**21
_MAX_ROW_BYTES = 2**22
_LINE_END = re.compile(rb"[\r\n](?=[^\r\n])")


def split_columns(body: pa.Buffer, dialect: Dialect, pointer: str) -> list[pa.ChunkedArray]:
    """Parse chunks in parallel. Parse sequentially to number an invalid row, or if a boundary is inside quotes."""
    with suppress(pa.ArrowInvalid, _SplitQuoteError):
        return _ColumnReader(dialect, pointer).read_in_parallel(body)
    return _ColumnReader(dialect, pointer).read_sequentially(body)


class _SplitQuoteError(Exception):
    """A chunk may have ended inside a quoted cell of several lines."""


def _build_text_options(column_count: int) -> tuple[pa.Schema, arrow_csv.ReadOptions, arrow_csv.ConvertOptions]:
    schema = pa.schema([(str(k), pa.string()) for k in range(column_count)])
    read_options = arrow_csv.ReadOptions(use_threads=False, block_size=_MAX_ROW_BYTES, column_names=schema.names)
    return (
        schema,
        read_options,
        arrow_csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True),
    )


class _ColumnReader:
    def __init__(self, dialect: Dialect, pointer: str) -> None:
        self.dialect, self.pointer, self.context = dialect, pointer, get_execution_context()
        self.schema, self.read_options, self.convert_options = _build_text_options(dialect.column_count)
        self.first_invalid_row: arrow_csv.InvalidRow | None = None
        self.blank_row_count = 0
        self.batch_lengths: list[int] = []  # appended to by every thread

    def read_in_parallel(self, body: pa.Buffer) -> list[pa.ChunkedArray]:
        starts = [0]
        while end := _LINE_END.search(body, starts[-1] + _CHUNK_BYTES):
            starts.append(end.end())

        def read_chunk(k: int) -> list[pa.RecordBatch]:
            is_last = k == len(starts) - 1
            chunk = arrow_csv.read_csv(*self._build_arguments(body[starts[k] : None if is_last else starts[k + 1]]))
            # A split quote in any other column gives a short row, which raises ArrowInvalid.
            if not is_last and len(chunk) and (chunk.column(-1)[-1].as_py() or "").endswith(("\r", "\n")):
                raise _SplitQuoteError
            return [self._filter_and_count_rows(batch) for batch in chunk.to_batches()]

        return self._concatenate_batches(
            [batch for batches in map_in_parallel(read_chunk, range(len(starts))) for batch in batches]
        )

    def read_sequentially(self, body: pa.Buffer) -> list[pa.ChunkedArray]:
        try:
            return self._concatenate_batches(
                [self._filter_and_count_rows(batch) for batch in arrow_csv.open_csv(*self._build_arguments(body))]
            )
        except pa.ArrowInvalid:
            if (row := self.first_invalid_row) is None:
                raise
            raise CellError(
                f"row {row.number - self.blank_row_count} ({quote_text(row.text)}) has {row.actual_columns} cells, "
                f"and the others have {self.dialect.column_count}. Give each row one cell for each column, quote cells "
                "that hold the separator, and remove notes below the header."
            ) from None

    def _build_arguments(self, text: pa.Buffer) -> tuple[object, ...]:
        parse_options = arrow_csv.ParseOptions(
            delimiter=self.dialect.delimiter, newlines_in_values=True, invalid_row_handler=self._handle_invalid_row
        )
        return text if text.size else pa.py_buffer(b"\n"), self.read_options, parse_options, self.convert_options

    def _handle_invalid_row(self, row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f"{self.dialect.delimiter} \t\x1a"):
            self.first_invalid_row = self.first_invalid_row or row
            return "error"
        self.blank_row_count += 1
        return "skip" if self.blank_row_count <= self.context.settings.max_rows else "error"

    def _filter_and_count_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` without its blank rows, after checking the running row count against the limits."""
        self.context.check_cancellation()
        if all(cells.null_count for cells in batch.itercolumns()):
            filled = [cells.is_valid().to_numpy(zero_copy_only=False) for cells in batch.itercolumns()]
            batch = batch.filter(np.any(filled, 0))
        self.batch_lengths.append(len(batch))
        check_shape(sum(self.batch_lengths), self.dialect.column_count, self.pointer)
        return batch

    def _concatenate_batches(self, batches: list[pa.RecordBatch]) -> list[pa.ChunkedArray]:
        return pa.Table.from_batches(batches, self.schema).columns
