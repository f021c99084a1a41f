"""The ways in: what a request takes through each, and what libraries take to parse the same bytes."""

import functools
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import Connection
from benchmarks.workloads import format_csv
from marglik import Client
from marglik.tables.files import read_file

Request = dict[str, Any]


def measure_call(call: Callable[..., Any], *arguments: Any) -> float:
    """Milliseconds."""
    start = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - start)


class Sample:
    """One table, in the forms that the ways start from."""

    def __init__(self, columns: dict[str, Any], server: Connection, client: Client) -> None:
        self.frame, self.file, self.server, self.client = pl.DataFrame(columns), format_csv(columns), server, client
        self.frame.write_parquet(typed := io.BytesIO())
        self.table, self.data = read_file(typed.getvalue()), server.upload(self.file)

    def time_reading(self) -> float:
        return measure_call(lambda: pyarrow.csv.read_csv(io.BytesIO(self.file)))


class Interface:
    name: str
    needs_cells = False  # as Python objects, which the largest table has too many of

    def __init__(self, sample: Sample) -> None:
        self.sample = sample

    def time(self, path: str, request: Request) -> float:
        raise NotImplementedError

    def parsing(self) -> float:
        """Of the table, as far as typed columns."""
        raise NotImplementedError

    def besides(self, path: str, reply: bytes) -> float:
        """What else this way cannot do without."""
        return 0


class _Inline(Interface):
    def data(self) -> Request:
        raise NotImplementedError

    @functools.cached_property
    def json(self) -> bytes:
        return msgspec.json.encode(self.data())

    def time(self, path: str, request: Request) -> float:
        body = msgspec.json.encode(request | {"data": msgspec.Raw(self.json)})
        return measure_call(self.sample.server.send, f"/v1/{path}", body)


class Columns(_Inline):
    name, needs_cells = "inline `columns`", True

    def data(self) -> Request:
        return {"columns": self.sample.frame.to_dict(as_series=False)}

    def parsing(self) -> float:
        return measure_call(lambda: pyarrow.table(msgspec.json.decode(self.json)["columns"]))


class Records(_Inline):
    name, needs_cells = "inline `records`", True

    def data(self) -> Request:
        return {"records": self.sample.frame.to_dicts()}

    def parsing(self) -> float:
        return measure_call(lambda: pyarrow.array(msgspec.json.decode(self.json)["records"]))


class Csv(_Inline):
    name = "inline `csv`"

    def data(self) -> Request:
        return {"csv": self.sample.file.decode()}

    def parsing(self) -> float:
        return measure_call(msgspec.json.decode, self.json) + self.sample.time_reading()


class Upload(Interface):
    """Its parsing includes writing the table durably to disk as Parquet, reading it back, and the round
    trip of its second request."""

    name = "upload, then the request"

    def time(self, path: str, request: Request) -> float:
        server, start = self.sample.server, time.perf_counter()
        data = server.upload(self.sample.file)
        server.send(f"/v1/{path}", msgspec.json.encode(request | {"data": data}))
        taken = 1000 * (time.perf_counter() - start)
        self.sample.client.delete_dataset(data["dataset"])
        return taken

    def parsing(self) -> float:
        return self.sample.time_reading() + measure_call(self._through_disk)

    def besides(self, path: str, reply: bytes) -> float:
        return measure_call(self.sample.server.send, "/healthz")

    def _through_disk(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            pyarrow.parquet.write_table(self.sample.frame.to_arrow(), file.file, compression="lz4")
            file.flush()
            os.fsync(file.fileno())
            os.fsync(directory := os.open(tempfile.gettempdir(), os.O_RDONLY))  # or a crash could lose its name
            os.close(directory)
            pyarrow.parquet.read_table(file.file, use_threads=False)


class PythonClient(Interface):
    """Its parsing is the frame to JSON and back, and the reply from JSON."""

    name, needs_cells = "the Python client, from a frame", True

    def time(self, path: str, request: Request) -> float:
        client, request = self.sample.client, request | {"data": self.sample.frame}
        if path.startswith("plots/"):
            return measure_call(lambda: client.plot(path.removeprefix("plots/"), **request))
        return measure_call(lambda: client.call(path, **request))

    def parsing(self) -> float:
        return measure_call(
            lambda: pyarrow.table(msgspec.json.decode(msgspec.json.encode(self.sample.frame.to_dict(as_series=False))))
        )

    def besides(self, path: str, reply: bytes) -> float:
        return 0 if path.startswith("plots/") else measure_call(msgspec.json.decode, reply)


class CommandLine(Interface):
    """It cannot do without a process that starts Python, imports NumPy, SciPy's special functions, Arrow, msgspec,
    pydantic and Numba, and readies Numba as loading any kernel would. A plot needs matplotlib too, and the
    diagnostics need SciPy's Sobol points."""

    name = "`marglik run`"

    def time(self, path: str, request: Request) -> float:
        with tempfile.NamedTemporaryFile(suffix=".csv") as saved, tempfile.TemporaryFile() as reply:
            saved.write(self.sample.file)
            saved.flush()
            command = [sys.executable, "-m", "marglik", "run", path, "-", "--data", saved.name]
            return measure_call(
                lambda: subprocess.run(command, input=msgspec.json.encode(request), stdout=reply, check=True)
            )

    def parsing(self) -> float:
        return self.sample.time_reading()

    def besides(self, path: str, reply: bytes) -> float:
        return _time_process_start(
            {"plots": ", matplotlib.figure", "diagnostics": ", scipy.stats.qmc"}.get(path.split("/")[0], "")
        )


def _time_process_start(more: str) -> float:
    """Timed beside each run, since the host's speed drifts."""
    script = "import numba, numpy, msgspec, pyarrow.compute, pyarrow.csv, pydantic.main, scipy.special"
    script += more + "; numba.core.registry.cpu_target.target_context.refresh()"
    return measure_call(subprocess.check_call, [sys.executable, "-c", script])


WAYS = (Columns, Records, Csv, Upload, PythonClient, CommandLine)
