"""A table of named columns, each converted only when it is read."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa

from marglik.errors import MarglikError
from marglik.tables.cells import CellError, format_list, quote_text
from marglik.tables.columns import Column, ColumnKind, Labels, LevelOrder, TextColumn


def fold_name(name: str) -> str:
    return name.strip().casefold()


class Table:
    key: str | None = None  # a stored table's id
    sheet: str | None = None  # the worksheet that the table was read from

    def __init__(
        self,
        names: Sequence[str],
        n_rows: int,
        column: Callable[[int], Column],
        pointer: str = "/data",
        factor_indices: Collection[int] | None = None,
    ) -> None:
        """`factor_indices` lists the categorical columns, if known, so that no other is converted for its levels."""
        self.factor_indices = factor_indices
        self.names, self.n_rows, self.column, self.pointer = tuple(names), n_rows, column, pointer

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, matched exactly or else ignoring case and outer spaces, or None."""
        if self.names.count(name) == 1:
            return self.names.index(name)
        matches = [k for k, column_name in enumerate(self.names) if fold_name(column_name) == fold_name(name)]
        if len(matches) > 1:
            raise self.build_error(
                f"{quote_text(name)} could be any of the columns {format_list([self.names[k] for k in matches])}. "
                "Give each column its own name."
            )
        return matches[0] if matches else None

    def read_numbers(self, name: str) -> np.ndarray:
        """Return the column as float64, with NaN for a missing cell. The caller must not modify the array."""
        return self._read_column(name, lambda column: column.read_numbers())

    def read_labels(self, name: str, listed: Collection[str] = ()) -> Labels:
        """Return the column as labels. A text in `listed`, such as NA, is a label and not a missing cell."""
        return self._read_column(name, lambda column: column.read_labels(listed))

    def infer_kind(self, name: str) -> tuple[ColumnKind, np.ndarray | None]:
        """Return the column's kind, and its numbers if it has any. Refuse a numeric column that contains some text."""
        return self._read_column(name, lambda column: column.infer_kind())

    def get_level_order(self, name: str) -> LevelOrder | None:
        """Return the stored levels of a categorical column, or None for any other column."""
        index = self._get_index(name)
        if self.factor_indices is not None and index not in self.factor_indices:
            return None
        column = self.column(index)
        return column.level_order if isinstance(column, TextColumn) else None

    def copy_with_constant(self, name: str, text: str) -> Table:
        """Return a copy in which the column `name` holds `text` in every row."""
        index = self._get_index(name)
        constant = TextColumn(pa.chunked_array([pa.repeat(pa.scalar(text, pa.large_string()), self.n_rows)]))
        return Table(
            self.names,
            self.n_rows,
            lambda k: constant if k == index else self.column(k),
            self.pointer,
            self.factor_indices,
        )

    def build_error(self, detail: str) -> MarglikError:
        return MarglikError("invalid_data", detail, self.pointer)

    def _get_index(self, name: str) -> int:
        index = self.find_column(name)
        if index is None:
            raise self.build_error(f"The table has no column {quote_text(name)}. It has {format_list(self.names)}.")
        return index

    def _read_column[T](self, name: str, read: Callable[[Column], T]) -> T:
        try:
            return read(self.column(self._get_index(name)))
        except CellError as error:
            raise self.build_error(f"Column {quote_text(name)} {error.reason}") from None
