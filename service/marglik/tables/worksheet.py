"""The cells of one worksheet, with its formulas and merged ranges."""

from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import Element

# The public read-only API returns a formula or its cached value, never both, and omits merged ranges.
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange

from marglik.execution.context import get_execution_context
from marglik.tables.header import HEADER_SEARCH_ROWS
from marglik.tables.limits import check_expansion, check_shape

_POINTER_BYTES = 8


@dataclass
class Worksheet:
    """Row and column numbers count from 1, as in the spreadsheet."""

    name: str
    rows: list[list[Any]] = field(default_factory=list)  # without the blank ones
    row_numbers: list[int] = field(default_factory=list)
    merged_ranges: list[CellRange] = field(default_factory=list)
    # (row number, column number) -> cached value, or None if the file has none
    formula_values: dict[tuple[int, int], Any] = field(default_factory=dict)


class _FormulaParser(WorkSheetParser):
    """Reads cached values, and records which cells are formulas."""

    formula_values: dict[tuple[int, int], Any]

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell = super().parse_cell(element)
        if element.find(FORMULA_TAG) is not None:
            if cell["value"] is None and element.get("t") == "str" and element.find(VALUE_TAG) is not None:
                cell["value"] = ""  # the formula's result is the empty string
            self.formula_values[cell["row"], cell["column"]] = cell["value"]
            if cell["value"] is None:
                cell["value"] = 0  # so that the row counts as data until it is refused
        return cell


def read_worksheet(source: Any, file_size: int, max_rows: int | None = None) -> Worksheet:
    """Read up to `max_rows` non-blank rows of openpyxl's read-only sheet `source`."""
    sheet, book, context = Worksheet(source.title), source.parent, get_execution_context()
    width = text_size = 0
    with source._get_source() as xml:
        parser = _FormulaParser(
            xml, source._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        parser.formula_values = sheet.formula_values
        for row_number, cells in parser.parse():
            context.check_cancellation()
            values = {cell["column"]: cell["value"] for cell in cells if cell["value"] not in (None, "")}
            if not values:
                continue
            width = max(width, *values)
            text_size += sum(len(value.encode()) for value in values.values() if type(value) is str)
            check_shape(len(sheet.rows) - HEADER_SEARCH_ROWS, width)
            check_expansion(text_size + _POINTER_BYTES * width * len(sheet.rows), file_size)
            sheet.rows.append(list(map(values.get, range(1, max(values) + 1))))
            sheet.row_numbers.append(row_number)
            if len(sheet.rows) == max_rows:
                break
    sheet.merged_ranges = list(parser.merged_cells.mergeCell) if parser.merged_cells else []
    return sheet
