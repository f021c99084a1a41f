"""Limits on a table's size."""

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context

MAX_COLUMNS = 20_000  # above a spreadsheet's 16,384
_BASE_EXPANSION_BYTES = 2**26  # small enough for any request, so that no small table is refused
_MAX_COMPRESSION_RATIO = 100  # a worksheet's XML, the most redundant of the formats, deflates by about 10
_EXPANSION_BYTES_PER_CELL = 32  # a long label: run-length coding stores a sorted column of those in a few bytes


def check_shape(row_count: int, column_count: int, pointer: str = "") -> None:
    settings = get_execution_context().settings
    if row_count > settings.max_rows:
        excess = f"{settings.max_rows:,} rows. Send fewer, or raise MARGLIK_MAX_ROWS"
    elif column_count > MAX_COLUMNS:
        excess = f"{MAX_COLUMNS:,} columns. Send only those that the model uses"
    elif row_count * column_count > settings.max_design_cells:
        excess = f"{settings.max_design_cells:,} cells. Send fewer columns, or raise MARGLIK_MAX_DESIGN_CELLS"
    else:
        return
    raise MarglikError("too_large", f"The table has more than {excess}.", pointer)


def check_expansion(byte_count: int, file_size: int, cell_count: int = 0) -> None:
    """Refuse a file whose unpacked size, `byte_count`, is past the limit or out of proportion to `file_size`."""
    check_unpacked_size(byte_count)
    limit = _BASE_EXPANSION_BYTES + _MAX_COMPRESSION_RATIO * file_size + _EXPANSION_BYTES_PER_CELL * cell_count
    if byte_count > limit:
        raise MarglikError(
            "too_large",
            f"The file of {file_size:,} bytes unpacks to more than {limit:,}. "
            "Remove columns that repeat a long text, and cells far outside the table.",
        )


def check_unpacked_size(byte_count: int) -> None:
    limit = get_execution_context().settings.max_body_bytes
    if byte_count > limit:
        raise MarglikError(
            "too_large",
            f"The file unpacks to more than {limit:,} bytes. "
            "Send only the columns that the model uses, or raise MARGLIK_MAX_BODY_BYTES.",
        )
