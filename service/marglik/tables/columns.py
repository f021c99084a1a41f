"""The column types into which every file format is converted. Each is read as numbers or as labels."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from marglik.tables.cells import MISSING_TEXTS, CellError, format_number
from marglik.tables.numerals import is_mostly_words, parse_numbers

# "decimal_strings": fractional numbers in a string type, which may be a numeric variable or a factor's levels.
ColumnKind = Literal["number", "boolean", "text", "decimal_strings"]
TextStyle = Literal["plain", "comma", "strings"]


@dataclass(frozen=True)
class LevelOrder:
    """The levels of a categorical column, as its writer stored them."""

    levels: list[str]
    is_ordered: bool  # the writer declared that the levels are ranks


class Labels(NamedTuple):
    codes: np.ndarray  # each row's index in `texts`; -1 where the cell is missing
    texts: np.ndarray  # distinct, of dtype object


@dataclass(frozen=True)
class NumberColumn:
    values: np.ndarray  # float64; NaN where the cell is missing

    def read_numbers(self) -> np.ndarray:
        return self.values

    def infer_kind(self) -> tuple[ColumnKind, np.ndarray | None]:
        return "number", self.values

    def read_labels(self, listed: Collection[str] = ()) -> Labels:
        codes, values = _encode_numbers(self.values)
        if (values == np.floor(values)).all() and not has_long_ids(values):
            texts = list(map(str, values.astype(np.int64).tolist()))
        else:
            texts = list(map(format_number, values.tolist()))
        return Labels(codes, np.array(texts, object))

    def to_factor(self, level_order: LevelOrder) -> TextColumn:
        codes, texts = self.read_labels()
        cells = pa.array(texts, pa.large_string()).take(pa.array(codes, mask=codes < 0))
        return TextColumn(pa.chunked_array([cells]), "strings", level_order)


@dataclass(frozen=True)
class TextColumn:
    """Unparsed cells, since only the model determines whether 1.10 is a number or a label."""

    cells: pa.ChunkedArray
    # "strings": string cells in a format that also has numeric types. "comma": the file uses decimal commas.
    style: TextStyle = "plain"
    level_order: LevelOrder | None = None  # set for a categorical column, which is a factor whatever its cells are

    def to_factor(self, level_order: LevelOrder) -> TextColumn:
        return TextColumn(self.cells, "strings", level_order)

    def read_numbers(self) -> np.ndarray:
        return parse_numbers(self.cells, self.style == "comma")[0]

    def infer_kind(self) -> tuple[ColumnKind, np.ndarray | None]:
        """Return the kind that the column has as a bare term of a formula, and its numbers if it has any."""
        if self.level_order is not None or is_mostly_words(self.cells):
            return "text", None
        try:
            values, is_boolean = parse_numbers(self.cells, self.style == "comma")
        except CellError as error:
            if error.is_numeric_column:
                raise
            return "text", None
        if is_boolean:
            return "boolean", values
        # R sends a factor with the levels 1, 2, 3 as strings.
        if self.style == "strings":
            return "decimal_strings" if (values > np.floor(values)).any() else "text", values
        return "number", values

    def read_labels(self, listed: Collection[str] = ()) -> Labels:
        codes, distinct = _encode_dictionary(self.cells)
        raw_texts, missing = distinct.to_numpy(zero_copy_only=False).tolist(), MISSING_TEXTS.difference(listed)
        texts = list(map(str.strip, map(str.rstrip, raw_texts, repeat("\0"))))  # fixed-width exports pad with NUL
        if texts != raw_texts or not missing.isdisjoint(texts):
            merged, distinct = _encode_dictionary(
                pa.array([None if text in missing else text for text in texts], distinct.type)
            )
            codes, texts = np.append(merged, np.int32(-1))[codes], distinct.to_pylist()
        return Labels(codes, np.array(texts, object))


@dataclass(frozen=True)
class UnusableColumn:
    """A column that raises CellError when read. A table may contain it if no model uses it."""

    reason: str

    def read_numbers(self) -> np.ndarray:
        raise CellError(self.reason)

    def infer_kind(self) -> tuple[ColumnKind, np.ndarray | None]:
        raise CellError(self.reason)

    def read_labels(self, listed: Collection[str] = ()) -> Labels:
        raise CellError(self.reason)


Column = NumberColumn | TextColumn | UnusableColumn


def normalize_levels(column: NumberColumn | TextColumn) -> list[str]:
    """Return the column's distinct labels in order of appearance, with texts such as NA among them."""
    return column.read_labels(MISSING_TEXTS).texts.tolist()


def has_long_ids(values: np.ndarray) -> bool:
    """Return True if some magnitude is at least 2^53, where distinct integers can round to one float."""
    return bool((np.abs(values) >= 2**53).any())


def _encode_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Adding 0 makes -0 and 0 one label, and from_pandas makes NaN a null.
    if len(values) > 1 and (values[1:] >= values[:-1]).all():  # sorted, as ids usually are; this also excludes NaN
        starts = np.concatenate([[True], values[1:] != values[:-1]])
        return starts.cumsum(dtype=np.int32) - 1, values[starts] + 0.0
    codes, distinct = _encode_dictionary(pa.array(values + 0.0, from_pandas=True))
    return codes, distinct.to_numpy()


def _encode_dictionary(cells: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each cell's index among the distinct cells (-1 for a null), and the distinct cells."""
    encoded = cells.dictionary_encode()
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.combine_chunks()
    codes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return codes.to_numpy(), encoded.dictionary
