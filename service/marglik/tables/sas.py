"""SAS transport files, versions 5 and 8."""

import io
import re
from typing import Any

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.tables.encoding import detect_encoding
from marglik.tables.inline import convert_cells
from marglik.tables.limits import check_shape, check_unpacked_size
from marglik.tables.table import Table

_RECORD_BYTES = 80
_OBSERVATION_HEADER = re.compile(rb"HEADER RECORD\*{7}OBS(?:V8|  )   HEADER RECORD!{7}(.{15}).{17}", re.DOTALL)
_MEMORY_EXPANSION = 4  # the library turns each number of 8 bytes into an object of 32


def read_xpt(data: bytes) -> Table:
    import pyreadstat

    header = _OBSERVATION_HEADER.search(data)
    if header is None or len(data) % _RECORD_BYTES:
        raise _build_truncation_error()
    if data.count(b"HEADER RECORD*******MEMB") > 1:
        raise MarglikError("invalid_data", "The SAS xpt file holds several data sets. Export one to a file.")
    check_unpacked_size(_MEMORY_EXPANSION * len(data))
    columns, metadata = pyreadstat.read_xport(
        io.BytesIO(data),
        output_format="dict",
        encoding="ISO-8859-1",  # maps each byte to one character; the format declares no encoding
        disable_datetime_conversion=True,
        row_limit=get_execution_context().settings.max_rows + 1,
    )
    arrays = list(columns.values())
    check_shape(len(arrays[0]), len(arrays))
    # Fewer than 80 blanks pad the last whole row. Only version 8 has a row count; version 5 has zeros there.
    row_count, padding = divmod(len(data) - header.end(), sum(metadata.variable_storage_width.values()))
    declared_row_count = int(header[1]) if header[1].strip().isdigit() else 0
    if row_count < declared_row_count or padding >= _RECORD_BYTES or data[len(data) - padding :].strip(b" "):
        raise _build_truncation_error()
    return Table(list(columns), len(arrays[0]), lambda k: convert_cells(_decode_cells(arrays[k])), "")


def _build_truncation_error() -> MarglikError:
    return MarglikError("invalid_data", "The SAS xpt file is cut short. Export or copy it again.")


def _decode_cells(cells: list[Any]) -> list[Any]:
    raw_texts = {cell: cell.encode("latin-1") for cell in cells if isinstance(cell, str)}
    if not raw_texts:
        return cells
    encoding = detect_encoding(b"\n".join(raw_texts.values())) or "latin-1"
    texts = {cell: raw.decode(encoding, "backslashreplace") for cell, raw in raw_texts.items()}
    return [texts.get(cell) for cell in cells]
