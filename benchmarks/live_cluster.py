"""`marglik scheduler` and `marglik worker` in processes of their own on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, directory: Path) -> None:
        self.directory, self.data_dir, self.port = directory, directory / "tables", find_free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.logs: dict[subprocess.Popen[bytes], Path] = {}
        self.workers: list[subprocess.Popen[bytes]] = []

    def start_scheduler(self) -> None:
        self.scheduler = self._start("scheduler", "--port", str(self.port))

    def start_worker(self, **variables: str) -> None:
        self.workers.append(self._start("worker", **variables))

    def wait(self) -> None:
        """Until each process has said that it is ready."""
        deadline = time.monotonic() + 300  # a first start compiles the kernels
        for process in [self.scheduler, *self.workers]:
            while '"ready"' not in self.logs[process].read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The cluster did not start:\n{self.logs[process].read_text()[-3000:]}")
                time.sleep(0.05)

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        self.workers = [worker for worker in self.workers if worker is not process]

    def _start(self, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        environment = os.environ | {
            "MARGLIK_DASK_SCHEDULER": self.address,
            "MARGLIK_DATA_DIR": str(self.data_dir),
            "MARGLIK_THREADS": "1",
            "TMPDIR": str(self.directory),
            **variables,
        }
        log = self.directory / f"{len(self.logs)}.log"
        with log.open("wb") as stream:
            command = [sys.executable, "-m", "marglik", *arguments]
            process = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, stderr=stream)
        self.logs[process] = log
        return process


@contextmanager
def live_cluster(workers: int = 2) -> Iterator[Cluster]:
    """With an empty store, and one thread a worker."""
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(Path(directory))
        try:
            cluster.start_scheduler()
            for _ in range(workers):
                cluster.start_worker()
            cluster.wait()
            yield cluster
        finally:
            for process in cluster.logs:
                cluster.kill(process)
