"""Structured logging: one JSON object for each line, with no user data."""

import logging
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

import msgspec


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Other libraries' message arguments may hold user data, so only uvicorn's are interpolated.
        event = record.getMessage() if record.name == "uvicorn.error" else str(record.msg).partition("\n")[0]
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "event": event.strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            # An exception's message may quote a cell, so only its type and stack frames are logged.
            error_type, _, trace = record.exc_info
            line["error"] = error_type.__name__
            line["frames"] = [
                f"{frame.f_code.co_filename}:{line_number}" for frame, line_number in traceback.walk_tb(trace)
            ]
        return msgspec.json.encode(line).decode()


def log_to_stderr(level: str) -> None:
    # The format omits these record attributes, and collecting them doubles the cost of a line.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for name in ("marglik", "uvicorn.error"):
        logging.getLogger(name).setLevel(level.upper())
    warnings.showwarning = _log_warning  # type: ignore[assignment]


def _log_warning(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
    fields = {"category": category.__name__, "frames": [f"{filename}:{lineno}"]}
    logging.getLogger("marglik").warning("warning", extra={"fields": fields})
