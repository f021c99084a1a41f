"""After kill -9 in the middle of uploads, and on a full disk, every acknowledged table opens whole.

    python -m benchmarks.robustness.durability [--kills 20]

The full disk is a small tmpfs that only the server sees, so this needs Linux and `unshare`.
"""

import argparse
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
from pyarrow import parquet

from benchmarks.live_server import live_server
from benchmarks.robustness.binary_table import build_binary_table
from marglik import Client, Problem
from marglik.api import examples

TABLE = build_binary_table(10_000)
MODEL = {"formula": "y ~ treated + x + (1 | id)", "family": "binomial"}


def compute_likelihood(client: Client, data: object) -> float:
    """A number that depends on every cell."""
    parameters = examples.PARAMETERS | {"x": 0.3}
    return client.likelihood(data, MODEL, parameters, output={"subjects": False})["log_likelihood"]


def check_tables_intact(client: Client, acknowledged: list[str], directory: Path) -> None:
    """The acknowledged tables open whole, and no file under a table's name is partial."""
    right = compute_likelihood(client, {"csv": TABLE.decode()})
    assert all(compute_likelihood(client, name) == right for name in acknowledged)
    for file in directory.glob("*.parquet"):
        assert parquet.read_table(file).num_rows == 100_000


def upload_until_killed(url: str, acknowledged: list[str]) -> None:
    with Client(url) as client, suppress(httpx.TransportError):
        for _ in range(1000):
            acknowledged.append(client.upload(TABLE))


def check_after_kill(directory: Path, kills: int) -> None:
    acknowledged: list[str] = []
    for delay in (random.Random(seed).uniform(0.2, 1) for seed in range(kills)):
        with live_server(data_dir=directory) as server, ThreadPoolExecutor() as pool:
            with Client(server.url) as client:
                acknowledged.append(client.upload(TABLE))  # so that the readers are loaded
            uploads = [pool.submit(upload_until_killed, server.url, acknowledged) for _ in range(4)]
            time.sleep(delay)
            server.process.kill()
            for upload in uploads:
                upload.result()
    with live_server(data_dir=directory) as server, Client(server.url) as client:
        check_tables_intact(client, acknowledged, directory)
    assert len(acknowledged) > kills
    print(f"{kills} kills: all {len(acknowledged)} acknowledged tables are whole, and no partial one is seen")


def check_full_disk(directory: Path) -> None:
    mount = 'mount -t tmpfs -o size=4m tmpfs "$MARGLIK_DATA_DIR" && exec "$@"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        "sh",
        sys.executable,
        "-m",
        "marglik",
    ]
    with live_server(command=command, data_dir=directory) as server, Client(server.url, retries=0) as client:
        acknowledged, refusals = [], []
        for _ in range(30):
            try:
                acknowledged.append(client.upload(TABLE))
            except Problem as problem:
                refusals.append(problem)
        assert acknowledged and refusals and all(problem.status != 500 for problem in refusals)
        check_tables_intact(client, acknowledged, Path(f"/proc/{server.process.pid}/root{directory}"))
        client.delete_dataset(acknowledged[0])
        client.upload(TABLE)  # the failures left nothing behind to take up the room
    print(f"full disk: {len(acknowledged)} tables are whole; {len(refusals)} got {refusals[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        check_after_kill(Path(first), parser.parse_args().kills)
        check_full_disk(Path(second))
