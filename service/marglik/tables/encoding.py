"""Detection of a file's text encoding."""

import chardet

# A table has too few words to distinguish other code pages. Listing ASCII lets chardet skip its statistical models.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def detect_encoding(data: bytes) -> str | None:
    """Return the encoding, or None for binary data. Other code pages give Windows-1252, which preserves ASCII."""
    result = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="cp1252")
    return result["encoding"]
