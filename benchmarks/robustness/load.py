"""Many connections of mixed work, and small requests beside a large fit.

    python -m benchmarks.robustness.load [--seconds 300] [--connections 64]

Every reply under load must be the idle server's, byte for byte, or `busy`; memory must stay flat; and
beside a large fit, a small request's 99th percentile must stay under 10 times its idle one.
"""

import argparse
import http.client
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from benchmarks.live_server import live_server
from benchmarks.robustness.binary_table import build_binary_table
from marglik.api import examples
from marglik.api.operations import OPERATIONS

SMALL = ("/v1/likelihood", msgspec.json.encode(examples.EVALUATION_REQUEST))
SLOPE = {"formula": "y ~ treated + x + (1 + x | id)", "family": "binomial"}


class Caller:
    """One connection. http.client, since a heavier client would take the cores under test."""

    def __init__(self, url: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=660)

    def send(self, path: str, body: bytes | None = None, method: str = "POST") -> bytes:
        self._connection.request(method, path, body)
        return self._connection.getresponse().read()

    def store(self, table: bytes) -> dict[str, str]:
        return {"dataset": msgspec.json.decode(self.send("/v1/datasets", table))["id"]}

    def read_megabytes(self) -> float:
        metrics = self.send("/metrics", method="GET")
        return float(re.findall(rb"\nprocess_resident_memory_bytes (\S+)", metrics)[0]) / 1e6


def run_mixed_load(url: str, seconds: float, connections: int) -> bool:
    caller, medium = Caller(url), build_binary_table(1_000)
    stored = caller.store(build_binary_table(20_000))
    requests = [(operation.path, msgspec.json.encode(operation.example)) for operation in OPERATIONS] + [
        ("/v1/likelihood", msgspec.json.encode(examples.EVALUATION_REQUEST | {"data": stored})),
        ("/v1/likelihood", msgspec.json.encode(examples.EVALUATION_REQUEST | {"data": {"csv": medium.decode()}})),
        ("/v1/fit", msgspec.json.encode(examples.MODEL_REQUEST | {"data": stored})),
    ]
    right = {request: caller.send(*request) for request in requests}
    assert not any(b'"errors"' in reply[:2000] and b'"findings"' not in reply for reply in right.values())
    end = time.monotonic() + seconds

    def work(seed: int) -> Counter[str]:
        caller, choose, outcomes = Caller(url), random.Random(seed).choice, Counter[str]()
        while time.monotonic() < end:
            request = choose([*requests, ("/v1/datasets", medium)])
            reply = caller.send(*request)
            if request in right:
                is_right = reply == right[request]
            elif is_right := msgspec.json.decode(reply).get("n_rows") == 10_000:
                caller.send(f"/v1/datasets/{msgspec.json.decode(reply)['id']}", method="DELETE")
            outcomes["right" if is_right else msgspec.json.decode(reply).get("code", f"wrong {request[0]}")] += 1
        return outcomes

    with ThreadPoolExecutor(connections) as pool:
        futures, memory = [pool.submit(work, seed) for seed in range(connections)], []
        for _ in range(30):
            time.sleep(seconds / 30)
            memory.append(caller.read_megabytes())
    outcomes = sum((future.result() for future in futures), Counter[str]())
    middle, last = np.median(memory[10:20]), np.median(memory[20:])
    print(f"{connections} connections for {seconds:g} s: {dict(outcomes)}")
    print(f"memory: {middle:.0f} MB in the second third, {last:.0f} MB in the last, peak {max(memory):.0f} MB")
    return set(outcomes) <= {"right", "busy"} and last <= 1.1 * middle


def measure_latency_during_fit(url: str, seconds: float) -> bool:
    caller, fitter = Caller(url), Caller(url)
    fit = msgspec.json.encode({"data": fitter.store(build_binary_table(100_000)), "model": SLOPE})

    def percentile(end: float) -> float:
        times = []
        while (start := time.monotonic()) < end:
            assert b'"log_likelihood"' in caller.send(*SMALL)
            times.append(time.monotonic() - start)
            time.sleep(0.005)
        return 1000 * float(np.percentile(times, 99))

    def keep_fitting(end: float) -> None:
        while time.monotonic() < end:
            assert b'"standard_errors"' in fitter.send("/v1/fit", fit)

    idle = percentile(time.monotonic() + seconds)
    with ThreadPoolExecutor() as pool:
        fitting = pool.submit(keep_fitting, end := time.monotonic() + seconds)
        loaded = percentile(end)
    fitting.result()
    print(f"a small request's p99: {idle:.1f} ms idle, {loaded:.1f} ms beside a fit of 1,000,000 rows")
    return loaded < 10 * idle


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--connections", type=int, default=64)
    arguments = parser.parse_args()
    with live_server() as server:
        passed = [
            run_mixed_load(server.url, arguments.seconds, arguments.connections),
            measure_latency_during_fit(server.url, min(30, arguments.seconds)),
        ]
    sys.exit(0 if all(passed) else "A target was missed.")
