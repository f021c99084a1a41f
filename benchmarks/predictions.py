"""Marginal means of 1,000,000 stored rows under a logistic random slope, against NumPy's two usual ways."""

import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet
from scipy import special

from benchmarks.harness import SEED, Row, format_table, measure_median_ms, perturb_parameters, start_service
from marglik.analysis.predictions import compute_predictions
from marglik.language.spec import ModelSpec
from marglik.tables.files import read_file
from marglik.tables.store import TableStore

MODEL = {"formula": "y ~ t + x + (1 + t | id)", "family": "binomial"}
PARAMETERS = {"(Intercept)": -1.0, "t": 0.5, "x": 0.8, "sd(1|id)": 1.5, "sd(t|id)": 0.6, "cor(1,t|id)": -0.3}
BLOCK = 512  # rows at a time, so that NumPy works within the cache


def compute_normal_means(
    t: np.ndarray, x: np.ndarray, p: dict[str, float], u: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The weighted sum over standard normal points u, with the two effects already reduced to one."""
    first, second = p["sd(1|id)"], p["sd(t|id)"] * t
    sd = np.sqrt(first**2 + 2 * p["cor(1,t|id)"] * first * second + second**2)
    lines, points = -np.column_stack([p["(Intercept)"] + p["t"] * t + p["x"] * x, sd]), np.array([u**0, u])
    means, size = np.empty(len(t)), max(1, BLOCK * 100 // len(u))
    for start in range(0, len(t), size):
        block = lines[start : start + size] @ points
        np.exp(block, out=block)
        block += 1
        means[start : start + size] = np.reciprocal(block, out=block) @ weights
    return means


def run_races(n_rows: int = 1_000_000) -> Iterator[Row]:
    rng, file, spec = np.random.default_rng(SEED), io.BytesIO(), ModelSpec(**MODEL)
    t, x = rng.uniform(0, 4, n_rows), rng.normal(size=n_rows)
    parquet.write_table(pa.table({"id": np.arange(n_rows) // 10, "t": t, "x": x}), file)
    with tempfile.TemporaryDirectory() as directory:
        store = TableStore(Path(directory))
        stored = store.open_table(store.save_table(read_file(file.getvalue()), "")["id"], "")
        ours = measure_median_ms(lambda i: compute_predictions(stored, spec, perturb_parameters(PARAMETERS, i)))
        reply = compute_predictions(stored, spec, PARAMETERS)

    grid, some = np.arange(-600, 601) * 0.02, slice(None, None, 100)
    exact = compute_normal_means(t[some], x[some], PARAMETERS, grid, special.softmax(-(grid**2) / 2))
    if (error := np.abs(reply["rows"]["marginal"][some] / exact - 1).max()) > 1e-10:
        raise AssertionError(f"the means are {error:.2g} from a dense grid")

    what = f"marginal means of {n_rows:,} rows, logistic random slope"
    start = time.perf_counter()
    compute_normal_means(t, x, PARAMETERS, rng.normal(size=2000), np.full(2000, 1 / 2000))
    yield Row(what, ours, "NumPy, 2,000 draws", 1000 * (time.perf_counter() - start), at_least=100)
    u, weights = special.roots_hermitenorm(100)
    theirs = measure_median_ms(
        lambda i: compute_normal_means(t, x, perturb_parameters(PARAMETERS, i), u, weights / weights.sum())
    )
    yield Row(what, ours, "NumPy, 100 Gauss-Hermite nodes", theirs, at_least=3)

    writing = measure_median_ms(lambda _: msgspec.json.encode(reply, enc_hook=lambda array: array.tolist()))
    with start_service() as server:
        request = {"data": server.upload(file.getvalue()), "model": MODEL}
        served = measure_median_ms(
            lambda i: server.send(
                "/v1/predictions", msgspec.json.encode(request | {"parameters": perturb_parameters(PARAMETERS, i)})
            )
        )
        yield Row("the same through HTTP, unparsed", served, "computing plus msgspec", ours + writing, at_most=2)
        yield Row(
            "the server's peak memory for it", server.read_peak_megabytes(), "the limit", 1024, at_most=1, unit="MB"
        )


if __name__ == "__main__":
    format_table(run_races())
