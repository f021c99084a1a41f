"""Detection of a delimited file's layout from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice

from marglik.tables.cells import NUMBER_PATTERN
from marglik.tables.header import HEADER_SEARCH_ROWS, find_header, parse_column_names
from marglik.tables.numerals import THOUSANDS_PATTERN

_SAMPLE_BYTES = 2**20
_SAMPLE_LINES = 24  # a heuristic: room for titles, the header and a dozen rows
_DELIMITERS = "\t;,| "
_LINE = re.compile(rb"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_DECIMAL = re.compile(rf"(?!{THOUSANDS_PATTERN}$)(?=.*[.,]){NUMBER_PATTERN}")


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a space stands for any run of spaces and tabs
    names: list[str]
    body_offset: int  # the offset of the first byte below the header
    column_count: int  # the usual number of cells in a row
    is_padded: bool  # has spaces that Arrow's reader would not skip
    has_decimal_comma: bool
    has_decimal_point: bool  # some cell has one
    starts_with_quote: bool  # the first data row starts with a quote


def detect_dialect(data: bytes) -> Dialect | None:
    """Return the dialect of `data`, or None if it has no header. Raise csv.Error if it cannot be split into cells."""
    raw_lines = _read_first_lines(data)
    lines = [line.decode(errors="replace").lstrip("\ufeff") for line in raw_lines]
    delimiter = _detect_delimiter(lines)
    if delimiter == " ":
        lines = [re.sub(r"^(#+) +", r"\1", line.replace("\t", " ").strip()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    numbered_rows = [(row, reader.line_num) for row in reader]
    header = find_header([row for row, _ in numbered_rows])
    if header is None:
        return None
    names, end = parse_column_names(numbered_rows[header][0]), numbered_rows[header][1]
    body = [row for row, _ in numbered_rows[header + 1 :] if "".join(row).strip()]
    widths = Counter(map(len, body))
    cells = list(chain.from_iterable(body))
    decimal_separators = {
        separator
        for separator in ".,"
        if separator in "".join(cells) and any(separator in cell and _is_decimal(cell) for cell in cells)
    }
    return Dialect(
        delimiter,
        names,
        body_offset=sum(map(len, raw_lines[:end])),
        column_count=len(names) if len(names) in widths or not body else widths.most_common(1)[0][0],
        is_padded=delimiter == " " or re.search(f'{re.escape(delimiter)} +"', "".join(lines)) is not None,
        has_decimal_comma=decimal_separators == {","} or (delimiter == ";" and not decimal_separators),
        has_decimal_point="." in decimal_separators,
        starts_with_quote="".join(lines[end:]).lstrip().startswith('"'),
    )


def _is_decimal(cell: str) -> bool:
    return _DECIMAL.fullmatch(cell.strip()) is not None


def _read_first_lines(data: bytes) -> list[bytes]:
    """Return the lines up to the _SAMPLE_LINES-th that is neither blank nor a comment."""
    lines, content_line_count = [], 0
    for match in islice(_LINE.finditer(data, 0, _SAMPLE_BYTES), HEADER_SEARCH_ROWS):
        lines.append(line := match[0])
        content_line_count += line.strip(b' \t,;|"\r\n')[:1] not in (b"", b"#")
        if content_line_count == _SAMPLE_LINES:
            break
    return lines


def _detect_delimiter(lines: list[str]) -> str:
    rows = [line.strip(" \r\n") for line in lines if line.strip()]
    rows = [row for row in rows if not row.startswith("#")] or rows
    row_fractions = {
        character: sum([character in row for row in rows]) / len(rows)
        for character in filter("".join(rows).__contains__, _DELIMITERS)
    }
    candidates = [
        character
        for character in row_fractions
        if row_fractions[character] > 0.5 or all(character in row for row in rows[-2:])
    ]
    if any(
        row_fractions[character] == 1 for character in row_fractions if character != " "
    ):  # then spaces are padding or text
        candidates = [character for character in candidates if character != " "]
    return max(candidates, key=lambda delimiter: _score_delimiter(rows, delimiter), default=",")


def _score_delimiter(rows: list[str], delimiter: str) -> tuple[float, int]:
    """Return the count of rows with the most common width, weighted by their cells and then unweighted.

    A number weighs 1, other text 1/2, and a cell that contains another delimiter 0. Without the weights, a title line
    or two would decide for a delimiter that occurs only inside cells, such as a decimal comma.
    """
    records = list(csv.reader(rows, delimiter=delimiter, skipinitialspace=True))
    width, row_count = Counter(map(len, records)).most_common(1)[0]
    if width < 2:
        return 0, 0
    cells = [cell.strip() for record in records if len(record) == width for cell in record]
    weights = [1 if re.fullmatch(NUMBER_PATTERN, cell) else set(cell).isdisjoint('\t;,|"') / 2 for cell in cells]
    return sum(weights) / width, row_count
