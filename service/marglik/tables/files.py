"""Reading of an uploaded file, whose format is detected from its first bytes."""

from collections.abc import Callable

from marglik.errors import MarglikError
from marglik.tables.arrow import read_arrow, read_parquet
from marglik.tables.delimited import read_delimited
from marglik.tables.encoding import detect_encoding
from marglik.tables.sas import read_xpt
from marglik.tables.table import Table


def _read_workbook(data: bytes, sheet: str | None = None) -> Table:
    from marglik.tables.workbook import read_xlsx  # openpyxl is slow to import

    return read_xlsx(data, sheet)


_ZIP = b"PK\3\4"
_FORMATS: dict[bytes, tuple[str, Callable[[bytes], Table]]] = {
    b"PAR1\x15": ("Parquet", read_parquet),
    b"ARROW1\0\0": ("Arrow", read_arrow),
    b"\xff\xff\xff\xff": ("Arrow", read_arrow),
    _ZIP: ("xlsx", _read_workbook),
    b"HEADER RECORD*******LIB": ("SAS xpt", read_xpt),
}
_GZIP = b"\x1f\x8b\x08"  # a short gzip file can be detected as UTF-16


def read_file(data: bytes, sheet: str | None = None) -> Table:
    """Read the table in `data`. `sheet` names the worksheet of a workbook."""
    if sheet is not None and not data.startswith(_ZIP):
        raise MarglikError("invalid_request", "`sheet` selects a worksheet, but the file is not an xlsx workbook.")
    for signature, (name, read) in _FORMATS.items():
        if data.startswith(signature):
            try:
                return read(data) if sheet is None else _read_workbook(data, sheet)
            except MarglikError:
                raise
            except Exception as error:  # each library raises its own exception types for a damaged file
                raise MarglikError(
                    "invalid_data",
                    f"The file starts like {name} but cannot be read as that. Export it again.",
                ) from error
    return read_delimited(_convert_to_utf8(data), "")


def _convert_to_utf8(data: bytes) -> bytes:
    encoding = detect_encoding(data)
    if encoding is None or data.startswith(_GZIP):
        raise MarglikError(
            "invalid_data",
            "The file is not delimited text, Parquet, Arrow, xlsx or SAS xpt. "
            "Unpack it if it is compressed, or export it as one of those; text is best as UTF-8.",
        )
    if encoding.lower().startswith(("utf-16", "utf-32")) and len(data) % (4 if "32" in encoding else 2):
        raise MarglikError("invalid_data", "The text is cut short inside a character. Export or copy it again.")
    return data if encoding in ("ascii", "utf-8") else data.decode(encoding, "backslashreplace").encode()
