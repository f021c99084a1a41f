"""Excel workbooks."""

import io
import re
import zipfile
from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.tables.cells import format_list, parse_number, quote_text
from marglik.tables.columns import Column, TextColumn, UnusableColumn
from marglik.tables.header import HEADER_SEARCH_ROWS, TOTAL_ROW_MESSAGE, find_header, is_total, parse_column_names
from marglik.tables.inline import convert_cells
from marglik.tables.limits import check_expansion, check_shape
from marglik.tables.table import Table
from marglik.tables.worksheet import Worksheet, read_worksheet

# Libraries that cannot compute formulas set this attribute, and spreadsheet programs remove it when they save.
_RECALCULATE_ON_LOAD = re.compile(rb"""\bfullCalcOnLoad\s*=\s*["'](?:1|true)["']""")


def read_xlsx(data: bytes, sheet_name: str | None = None) -> Table:
    """Read the worksheet `sheet_name`, or else the only visible one that holds a table."""
    # zipfile reads no more than a member's declared size.
    check_expansion(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()), len(data))
    reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    reader.read()
    sources = {source.title: source for source in reader.wb.worksheets}
    if sheet_name is None:
        sheet_name = _find_data_sheet(sources, len(data))
    elif sheet_name not in sources:
        detail = (
            f"The workbook has no sheet {quote_text(sheet_name)}. Set `sheet` to one of {format_list(list(sources))}."
        )
        raise MarglikError("invalid_data", detail)
    needs_recalculation = _RECALCULATE_ON_LOAD.search(reader.archive.read(reader.parser.workbook_part_name)) is not None
    return _build_table(read_worksheet(sources[sheet_name], len(data)), needs_recalculation)


def _find_data_sheet(sources: dict[str, Any], file_size: int) -> str:
    names = [
        name
        for name, source in sources.items()
        if source.sheet_state == "visible" and _is_table(read_worksheet(source, file_size, HEADER_SEARCH_ROWS).rows)
    ]
    if len(names) == 1:
        return names[0]
    cause = "Several sheets hold tables" if names else "No visible sheet has a header with rows of numbers below it"
    raise MarglikError(
        "invalid_data",
        f"{cause}. Set `sheet` to one of {format_list(names or list(sources))}, as in /v1/datasets?sheet=NAME.",
    )


def _is_table(rows: list[list[Any]]) -> bool:
    """Return False for a cover sheet, which has one or two cells in each row and few numbers."""
    head = [[cell for cell in row if cell is not None] for row in rows]
    numeric_row_count = sum(any(parse_number(str(cell)) is not None for cell in row) for row in head)
    return len(head) > 1 and (2 * numeric_row_count >= len(head) or sum(len(row) > 2 for row in head) > 1)


def _build_table(sheet: Worksheet, needs_recalculation: bool) -> Table:
    if not sheet.rows:
        raise MarglikError("invalid_data", f"The sheet {quote_text(sheet.name)} is empty.")
    width = max(map(len, sheet.rows))
    head = [["" if cell is None else str(cell) for cell in row] for row in sheet.rows[:HEADER_SEARCH_ROWS]]
    head = [row + [""] * (width - len(row)) for row in head]
    header = find_header(head) or 0
    body = sheet.rows[header + 1 :]
    check_shape(len(body), width)
    if len(body) > 1 and is_total(body[-1][0]) and all(row[0] != body[-1][0] for row in body[:-1]):
        raise MarglikError("invalid_data", f"The sheet cannot be read as a table: {TOTAL_ROW_MESSAGE}")
    _check_formulas(sheet, sheet.row_numbers[header], needs_recalculation)
    merged = _find_merged_columns(sheet, header, width)

    def convert_column(k: int) -> Column:
        if k in merged:
            return UnusableColumn(
                f"has the merged cells {merged[k]}, which hold one value for several cells. "
                "Unmerge them, and write each row's own value."
            )
        cells = convert_cells([row[k] if k < len(row) else None for row in body])
        # In a sheet, numbers stored as text are an accident and not a factor.
        return replace(cells, style="plain") if isinstance(cells, TextColumn) else cells

    table = Table(parse_column_names(head[header]), len(body), convert_column, "")
    table.sheet = sheet.name
    return table


def _check_formulas(sheet: Worksheet, header_row_number: int, needs_recalculation: bool) -> None:
    """Refuse a formula with no cached value, or with the placeholder 0 that XlsxWriter caches by default.

    A column in which some formula has another value was given its results by the writer, so its zeros are results.
    """
    values = {cell: value for cell, value in sheet.formula_values.items() if cell[0] >= header_row_number}
    computed_columns = {column for (_, column), value in values.items() if value}
    for (row, column), value in values.items():
        if value is None or (needs_recalculation and column not in computed_columns):
            raise MarglikError(
                "invalid_data",
                f"Cell {get_column_letter(column)}{row} of the sheet {quote_text(sheet.name)} is a formula that has "
                "not been computed. Recalculate and save the workbook in a spreadsheet program, or write values.",
            )


def _find_merged_columns(sheet: Worksheet, header_index: int, width: int) -> dict[int, str]:
    """Map the index of each column with merged cells below the header to one such range."""
    merged: dict[int, str] = {}
    for cells in sheet.merged_ranges:
        get_execution_context().check_cancellation()
        start, stop = bisect_left(sheet.row_numbers, cells.min_row), bisect_right(sheet.row_numbers, cells.max_row)
        cell_count = (stop - start) * (cells.max_col - cells.min_col + 1)  # in non-blank rows
        if stop > header_index + 1 and cell_count > 1:
            merged |= dict.fromkeys(range(cells.min_col - 1, min(cells.max_col, width)), cells.coord)
    return merged
