"""The decompressed size of an Arrow IPC file, which PyArrow does not report before it allocates.

The sizes are read from each message's FlatBuffer. Field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator

import pyarrow as pa

from marglik.errors import MarglikError

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_declared_size(data: bytes, is_file: bool) -> tuple[int, int]:
    """Return the row count and the decompressed size in bytes."""
    row_count = byte_count = 0
    for message in _read_file_messages(data) if is_file else _read_stream_messages(data):
        if message.type == "schema":
            continue
        metadata = message.metadata.to_pybytes()
        batch = _find_child(metadata, _follow_offset(metadata, 0), 2)
        if message.type == "dictionary":
            batch = _find_child(metadata, batch, 1)
        elif length := _find_field(metadata, batch, 0):
            row_count += struct.unpack_from("<Q", metadata, length)[0]
        compressed = _find_field(metadata, batch, 3)
        for offset, size in _unpack_structs(metadata, _find_child(metadata, batch, 2), "<QQ"):
            # A compressed buffer starts with its decompressed length, or with -1 if it is stored uncompressed.
            byte_count += max(size, struct.unpack_from("<q", message.body, offset)[0] if compressed and size else 0)
    return row_count, byte_count


def _read_stream_messages(data: bytes) -> Iterator[pa.ipc.Message]:
    """Yield each message. Without its end marker, a stream truncated between batches would be a smaller table."""
    source, end = pa.BufferReader(data), 0
    for message in pa.ipc.MessageReader.open_stream(source):
        end = source.tell()
        yield message
    if memoryview(data)[end:] != _END_OF_STREAM:
        raise MarglikError(
            "invalid_data",
            "The Arrow stream is cut short, or has bytes after its end-of-stream marker. "
            "Close the writer, and export or copy the file again.",
        )


def _read_file_messages(data: bytes) -> Iterator[pa.ipc.Message]:
    (footer_length,) = struct.unpack_from("<I", data, len(data) - 10)
    footer = _follow_offset(data, len(data) - 10 - footer_length)
    for blocks in (2, 3):  # dictionaries, record batches
        if _find_field(data, footer, blocks):
            for offset, _, _ in _unpack_structs(data, _find_child(data, footer, blocks), "<QQQ"):
                yield pa.ipc.read_message(pa.py_buffer(data)[offset:])


def _follow_offset(data: bytes, position: int) -> int:
    return position + struct.unpack_from("<I", data, position)[0]


def _find_field(data: bytes, table: int, number: int) -> int:
    """Return the offset of field `number` of the FlatBuffer table at offset `table`, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    slot = 4 + 2 * number
    is_present = slot < struct.unpack_from("<H", data, vtable)[0]
    offset = struct.unpack_from("<H", data, vtable + slot)[0] if is_present else 0
    return offset and table + offset


def _find_child(data: bytes, table: int, number: int) -> int:
    return _follow_offset(data, _find_field(data, table, number))


def _unpack_structs(data: bytes, vector: int, layout: str) -> Iterator[tuple[int, ...]]:
    (count,) = struct.unpack_from("<I", data, vector)
    return struct.iter_unpack(layout, data[vector + 4 : vector + 4 + count * struct.calcsize(layout)])
