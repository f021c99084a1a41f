"""The rows of a sheet or text file that are not data: titles, the header, and a closing total."""

import re
from collections.abc import Sequence

from marglik.tables.cells import parse_number

HEADER_SEARCH_ROWS = 200  # the header must be among this many rows
TOTAL_ROW_MESSAGE = "its last row looks like a total of the others. Remove that row."
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)


def find_header(rows: Sequence[Sequence[str]]) -> int | None:
    """Return the index of the header, below any titles, comments and blank rows, or None if every row is blank.

    The candidate is the first row with more than half as many filled cells as the fullest row. Until the data begin,
    a later row without numbers replaces a candidate that is a comment, has a number or has fewer filled cells.
    """
    filled_counts = {
        k: count for k, row in enumerate(rows) if (count := len(row) - list(map(str.strip, row)).count(""))
    }
    if not filled_counts:
        return None
    uncommented = [k for k in filled_counts if not _is_comment(rows[k])] or list(filled_counts)
    width = max(
        len(rows[k]) for k in uncommented[len(uncommented) // 2 :]
    )  # the later rows, since a title can have more cells
    max_filled_count = min(width, max(filled_counts[k] for k in uncommented))
    header, *below = [k for k, count in filled_counts.items() if 2 * count > max_filled_count] or [min(filled_counts)]
    if not _is_comment(rows[header]) and all(_has_number(rows[k]) for k in (header, *below[:2])):
        # These rows are data, so the header may be an earlier row with mostly empty cells.
        above = [k for k in filled_counts if k < header and filled_counts[k] > 1 and len(rows[k]) == len(rows[header])]
        if above and not _has_number(rows[above[-1]]):
            return above[-1]
    for k in below:
        if _is_comment(rows[k]):
            header = k if _is_comment(rows[header]) else header
        elif _has_number(rows[k]):
            if filled_counts[k] == max_filled_count and len(rows[k]) == width:
                break  # the data have begun
        elif (
            _is_comment(rows[header])
            or _has_number(rows[header])
            or not filled_counts[k] <= filled_counts[header] <= width
        ):
            header = k
    return header


def parse_column_names(header: Sequence[str]) -> list[str]:
    """Return the header's stripped cells, without the # that NONMEM files have before the first."""
    return [header[0].strip().lstrip("#").strip(), *(cell.strip() for cell in header[1:])]


def is_total(label: object) -> bool:
    """Return True if `label`, a row's first cell, marks a summary row, which would be read as another subject."""
    return isinstance(label, str) and _TOTAL.fullmatch(label.strip()) is not None


def _is_comment(row: Sequence[str]) -> bool:
    return row[0].lstrip().startswith("#")


def _has_number(row: Sequence[str]) -> bool:
    return any(parse_number(cell.strip()) is not None for cell in row)
