"""atheris on the formula and table readers: any input is answered or refused, within seconds.

pip install atheris
python -m benchmarks.robustness.reader_fuzz formula|table [libFuzzer's options, such as -max_total_time=600]
"""

import gc
import inspect
import io
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec
import polars as pl

from marglik.api import examples
from marglik.api.engine import Engine
from marglik.api.operations import OPERATIONS
from marglik.errors import MarglikError
from marglik.execution.context import ExecutionContext
from marglik.settings import Settings
from marglik.tables.files import read_file

DESCRIBE = next(operation for operation in OPERATIONS if operation.path == "/v1/model")
TABLE = (
    "id,visit,arm,x,y,n,TIME,AMT\n"
    "1,1,a,0.5,1,2,0,10\n1,2,b,1.5,0,3,1,0\n1,2,b,2,1,3,2,0\n2,1,a,-1,1,1,0,10\n2,2,c,0,0,4,3,0\n"
)
FORMULAS = [
    "y ~ arm * x - 1 + offset(log(n)) + (1 + x || id)",
    "cbind(y, n - y) ~ (x + factor(visit))^2 + I(x^2) + (1 | id/visit)",
    "y ~ 0 + ifelse(x >= 1, sqrt(abs(x)), pi) + `arm`:sin(x) + (0 + x | arm:id)",
    "n ~ a * exp(-b * x) / (1 + 1e-3) ~ (a + b | id)",
    "n ~ pk1(ka = exp(lka), cl = cl, v = v, lag = 0.1) ~ (lka | id)",
]


def fuzz_formula(engine: Engine, data: bytes) -> None:
    text = data.decode(errors="replace")
    model = {"formula": text, "family": "binomial" if text.count("~") < 2 else "gaussian"}
    engine.run_operation(DESCRIBE, msgspec.json.encode({"data": {"csv": TABLE}, "model": model}), "")


def fuzz_table(engine: Engine, data: bytes) -> None:
    engine.run_operation(DESCRIBE, msgspec.json.encode({"model": examples.MODEL}), "", file=lambda: read_file(data))


def list_seed_files() -> list[bytes]:
    frame = pl.read_csv(examples.CSV.encode()).head(8)
    frame.write_parquet(parquet := io.BytesIO())
    frame.write_ipc(arrow := io.BytesIO())
    text = frame.write_csv()
    excel = 'Title;;\r\n"id";treated;y\r\n1;0,5;1\r\n2;1,25;#N/A\r\n'
    return [
        text.encode(),
        text.replace(",", "  ").encode(),
        excel.encode("utf-16"),
        parquet.getvalue(),
        arrow.getvalue(),
    ]


def instrument_readers() -> None:
    # By function: atheris's import hook takes a whole package, and Numba cannot compile what it rewrites.
    for function in filter(inspect.isfunction, gc.get_objects()):
        if str(function.__module__).startswith(("marglik.tables", "marglik.language", "marglik.design")):
            atheris.instrument_func(function)


def main(reader: str, *options: str) -> None:
    target, seeds = {"formula": (fuzz_formula, map(str.encode, FORMULAS)), "table": (fuzz_table, list_seed_files())}[
        reader
    ]
    corpus = Path(tempfile.mkdtemp(prefix="marglik-corpus-"))
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    settings = Settings(data_dir=corpus / "unused")
    engine = Engine(settings)

    def one_input(data: bytes) -> None:
        with ExecutionContext(settings).activate(), suppress(MarglikError):
            target(engine, data)

    defaults = ["-max_total_time=600", "-timeout=20", "-seed=1", f"-artifact_prefix={corpus}-"]
    instrument_readers()
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *options], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
