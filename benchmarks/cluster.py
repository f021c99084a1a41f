"""What a cluster adds to a call: time for its tasks, and bytes on the network. Linux, on loopback."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import SEED, Connection, Row, format_table, measure_median_ms, perturb_parameters, start_service
from benchmarks.live_cluster import live_cluster
from benchmarks.workloads import Workload, format_csv


class _TimedEvaluation:
    def __init__(self, connection: Connection, workload: Workload, data: dict[str, str]) -> None:
        self.connection, self.workload = connection, workload
        self.request = {"data": data, "model": workload.model, "output": {"subjects": False, "gradient": True}}

    def __call__(self, i: int) -> dict:
        return self.connection.post(
            "/v1/likelihood", self.request | {"parameters": perturb_parameters(self.workload.parameters, i)}
        )


def _read_loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def _measure_bytes_moved(call: _TimedEvaluation) -> float:
    """Everything on loopback during a call, headers and HTTP included. Other programs' traffic counts too."""
    counts = []
    for i in range(9):
        before = _read_loopback_bytes()
        call(i)
        time.sleep(0.03)  # for the messages that release the tasks
        counts.append(_read_loopback_bytes() - before)
    return statistics.median(counts)


def run_races(subjects: int = 200_000, seconds: float = 2.0) -> Iterator[Row]:
    with (
        live_cluster(workers=2) as cluster,
        start_service(data_dir=cluster.data_dir, threads=2) as local,
        start_service(data_dir=cluster.data_dir, dask_scheduler=cluster.address, dask_min_milliseconds=0) as remote,
    ):

        def both(size: int) -> tuple[_TimedEvaluation, _TimedEvaluation]:
            workload = Workload("binomial", size, 10, (1.5,))
            data = local.upload(format_csv(workload.simulate(SEED)))
            here, there = _TimedEvaluation(local, workload, data), _TimedEvaluation(remote, workload, data)
            if here(0) != there(0):
                raise RuntimeError("The cluster's reply differs from the local one.")
            return here, there

        here, there = both(10)
        yield Row(
            "cluster: a call of one trivial task, less the local call",
            measure_median_ms(there, seconds) - measure_median_ms(here, seconds),
        )
        fixed_bytes = _measure_bytes_moved(there)
        yield Row("cluster: bytes moved by that call", fixed_bytes, unit="B")

        here, there = both(subjects)
        what = f"cluster: binary with its gradient, {subjects:,} subjects, two workers of one thread"
        yield Row(what, measure_median_ms(there, seconds), "two local threads", measure_median_ms(here, seconds))
        moved = _measure_bytes_moved(there)
        yield Row("cluster: further bytes moved, for each subject", (moved - fixed_bytes) / subjects, unit="B")
        saved = max(path.stat().st_size for path in cluster.data_dir.glob("*.design"))
        yield Row("cluster: the saved design, which no call moves, for each subject", saved / subjects, unit="B")


if __name__ == "__main__":
    format_table(run_races())
