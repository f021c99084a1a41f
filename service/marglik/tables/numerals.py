"""Parsing of text columns as numbers."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marglik.tables.cells import FALSE_TEXTS, MISSING_TEXTS, NUMBER_PATTERN, TRUE_TEXTS, CellError, quote_text

_MINUS = "\u2212"
# Also matches 1,234.5, 1 234, 45% and $3, which are not parsed but must not become factor levels.
_LOOKS_NUMERIC = rf"^(?:{NUMBER_PATTERN}|[+-]?\p{{Sc}}?\pZ?[+-]?[0-9][0-9.,'\x{{2019}}\pZ]*[%\p{{Sc}}]?)$"
_READABLE = rf"^(?:{NUMBER_PATTERN}|[+-]?(?i:inf|infinity|nan))$"
_NOT_WORDS = ["na", "nan", "inf", "infinity", "true", "false"]
_TO_FLOAT = pc.CastOptions(pa.float64())
THOUSANDS_PATTERN = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"


def parse_numbers(cells: pa.ChunkedArray, decimal_comma: bool) -> tuple[np.ndarray, bool]:
    """Return the cells' values, with NaN where missing, and whether they were written as booleans."""
    if not decimal_comma:
        with suppress(pa.ArrowInvalid):
            return _cast_to_floats(cells), False
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_TEXTS, pa.string())), None, cells)
    if not decimal_comma:
        with suppress(pa.ArrowInvalid):
            return _cast_to_floats(cells), False
    boolean_indices = pc.index_in(cells, pa.array(FALSE_TEXTS + TRUE_TEXTS))
    if boolean_indices.null_count == cells.null_count < len(cells):
        return _cast_to_floats(pc.greater_equal(boolean_indices, len(FALSE_TEXTS))), True
    cells = pc.replace_substring(cells, _MINUS, "-")
    try:
        values = _cast_to_floats(pc.replace_substring(cells, ",", "."))
    except pa.ArrowInvalid:
        raise _build_number_error(cells) from None
    _check_decimal_separators(cells, *(",." if decimal_comma else ".,"))
    return values, False


def is_mostly_words(cells: pa.ChunkedArray) -> bool:
    """Return True if the first cell and at least half of all cells start with a letter, so parsing can be skipped."""
    if not len(cells) or not (cells[0].as_py() or "").lstrip()[:1].isalpha():
        return False
    counts = pc.value_counts(cells.drop_null())
    texts = pc.utf8_trim_whitespace(counts.field("values"))
    starts_with_letter = pc.utf8_is_alpha(pc.utf8_slice_codeunits(texts, 0, 1))
    words = pc.and_not(starts_with_letter, pc.is_in(pc.ascii_lower(texts), pa.array(_NOT_WORDS)))
    return 2 * counts.field("counts").filter(words).to_numpy().sum() >= len(cells)


def _cast_to_floats(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.call_function("cast", [cells], _TO_FLOAT).to_numpy()


def _check_decimal_separators(cells: pa.ChunkedArray, usual: str, other: str) -> None:
    """Refuse the separator `other` if it could separate thousands, or if the column also has `usual`."""
    has_other = pc.match_substring(cells, other)
    if not pc.any(has_other).as_py():
        return
    could_be_thousands = pc.all(pc.match_substring_regex(cells.filter(has_other), f"^{THOUSANDS_PATTERN}$")).as_py()
    if could_be_thousands or pc.any(pc.match_substring(cells, usual)).as_py():
        row = pc.index(has_other, True).as_py()
        raise CellError(
            f"has {quote_text(cells[row].as_py())} in row {row + 1}, where '{other}' could mark decimals or "
            "thousands. Write numbers with a decimal point and no thousands separator.",
            is_numeric_column=True,
        )


def _build_number_error(cells: pa.ChunkedArray) -> CellError:
    numeric_count = pc.sum(pc.match_substring_regex(cells, _LOOKS_NUMERIC)).as_py()
    row = pc.index(pc.match_substring_regex(cells, _READABLE), False).as_py()
    return CellError(
        f"has {quote_text(cells[row].as_py())} in row {row + 1}, which is not a plain number. Correct the cell "
        "(no unit or thousands separator; NA if it is missing) or, if the column holds categories, mark it "
        "with factor() or `levels`.",
        is_numeric_column=2 * numeric_count > len(cells) - cells.null_count,
    )
