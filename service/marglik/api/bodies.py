"""Reading and decompression of request bodies, within the size limits."""

import gzip
import io
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context

_SMALL_BODY_BYTES = 2**16  # bodies up to this size are exempt from the limit on buffered bytes
_CHUNK_BYTES = 2**20  # decompressed between two checks for cancellation
# Deflate can expand 1,000 times, and parsed JSON 20 times more, so 500 kB could otherwise claim 10 GB.
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 100, 2**24


@dataclass(frozen=True)
class RequestBody:
    raw_bytes: bytes
    is_gzip: bool
    limit: int

    def decode_content(self) -> bytes:
        if not self.is_gzip:
            return self.raw_bytes
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(self.raw_bytes)) as stream:
                # The first pass only checks the size, so a body that is refused uses no memory.
                for _ in self._decompress(stream):
                    pass
                stream.seek(0)
                content = io.BytesIO()
                content.writelines(self._decompress(stream))
                return content.getvalue()
        except OSError, EOFError, zlib.error:
            raise MarglikError(
                "invalid_request", "The body is marked as gzip, but is truncated or is not valid gzip."
            ) from None

    def _decompress(self, stream: gzip.GzipFile) -> Iterator[bytes]:
        while chunk := stream.read(_CHUNK_BYTES):
            get_execution_context().check_cancellation()
            if stream.tell() > self.limit:
                raise _build_size_error(self.limit)
            if stream.tell() > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * len(self.raw_bytes)):
                detail = (
                    f"A gzip body that expands to more than {_ALWAYS_ALLOWED_BYTES:,} bytes may expand at most "
                    f"{_MAX_EXPANSION} times. Send it uncompressed, or upload the table as Parquet."
                )
                raise MarglikError("too_large", detail)
            yield chunk


class BodyReader:
    """Buffers request bodies of up to `limit` bytes each, and twice `limit` in total."""

    def __init__(self, limit: int) -> None:
        self._limit, self._buffered_bytes = limit, 0

    @asynccontextmanager
    async def read_body(self, request: Request) -> AsyncIterator[RequestBody]:
        is_gzip = self._check_headers(request)
        buffer, size = io.BytesIO(), 0
        try:
            async for chunk in request.stream():
                size += len(chunk)
                self._buffered_bytes += len(chunk)
                if size > self._limit:
                    raise _build_size_error(self._limit)
                if self._buffered_bytes > 2 * self._limit and size > _SMALL_BODY_BYTES:
                    raise MarglikError("busy", "Other large requests are being read. Try again shortly.")
                buffer.write(chunk)
            yield RequestBody(buffer.getvalue(), is_gzip, self._limit)  # getvalue makes no copy
        finally:
            self._buffered_bytes -= size

    def _check_headers(self, request: Request) -> bool:
        """Validate the headers, and return True if the body is compressed with gzip."""
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise _build_size_error(self._limit)
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise MarglikError("invalid_request", "Send the body itself, not a form: curl --data-binary @FILE.")
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise MarglikError("invalid_request", "Content-Encoding must be gzip, or absent.")
        return encoding == "gzip"


def _build_size_error(limit: int) -> MarglikError:
    return MarglikError(
        "too_large", f"A body may hold {limit:,} bytes, after decompression too (MARGLIK_MAX_BODY_BYTES)."
    )
