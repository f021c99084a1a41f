"""The `marglik` command."""

import argparse
import atexit
import gc
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

import msgspec
from pydantic import ValidationError

from marglik.api import access
from marglik.errors import MarglikError
from marglik.settings import Settings


def main(argv: list[str] | None = None) -> int:
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    address = {name: value for name in ("host", "port") if (value := vars(arguments).get(name)) is not None}
    try:
        settings = Settings(**address)
    except ValidationError as error:
        parser.error("; ".join(f"MARGLIK_{item['loc'][0]}".upper() + f": {item['msg']}" for item in error.errors()))
    _limit_library_threads(settings.threads)
    if arguments.command == "run" and arguments.sheet is not None and arguments.data is None:
        parser.error("--sheet needs --data.")
    if arguments.command == "worker" and not settings.dask_scheduler:
        parser.error("A worker needs MARGLIK_DASK_SCHEDULER, such as tcp://127.0.0.1:8786.")
    if (settings.dask_scheduler or arguments.command == "scheduler") and not importlib.util.find_spec("distributed"):
        from marglik.execution.dask_library import MISSING_EXTRA_MESSAGE

        parser.error(MISSING_EXTRA_MESSAGE)
    try:
        if arguments.command in ("scheduler", "worker"):
            return _join_cluster(settings, arguments)
        if arguments.command == "serve":
            return _run_server(settings)
        return _run_operation(settings, arguments.operation, arguments.request, arguments.data, arguments.sheet)
    except OSError as error:
        parser.error(str(error))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("marglik", epilog="Other settings are MARGLIK_* variables.")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="start the service")
    serve.add_argument("--host", help="127.0.0.1 by default; beyond loopback, set MARGLIK_API_KEYS")
    serve.add_argument("--port", type=int, help="8000 by default")
    run = commands.add_parser("run", help="run one request, with no server")
    run.add_argument("operation", metavar="OPERATION", help="its path under /v1, such as fit or likelihood/batch")
    run.add_argument("request", help="a JSON file, or - for standard input")
    run.add_argument("--data", type=Path, metavar="FILE", help="a table that replaces the request's data")
    run.add_argument("--sheet", metavar="NAME", help="the worksheet to read, if --data is a workbook")
    scheduler = commands.add_parser("scheduler", help="start a cluster's scheduler")
    scheduler.add_argument("--host", default="127.0.0.1", help="anyone who can connect can run code on the workers")
    scheduler.add_argument("--port", type=int, default=8786)
    commands.add_parser("worker", help="work for the scheduler at MARGLIK_DASK_SCHEDULER")
    return parser


def _limit_library_threads(threads: int) -> None:
    """Set the thread counts that libraries read at import, which is why this module imports them late."""
    # Blocks of subjects already run in parallel, and BLAS threads would compete with them.
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # Arrow's readers


def _run_server(settings: Settings) -> int:
    if reason := access.describe_unsafe_exposure(settings):
        print(f"marglik: {reason}", file=sys.stderr)
        return 2
    from marglik.api.server import serve

    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    serve(settings)
    return 0


def _join_cluster(settings: Settings, arguments: argparse.Namespace) -> int:
    from marglik.api.logs import log_to_stderr
    from marglik.execution import nodes

    log_to_stderr(settings.log_level)
    if arguments.command == "scheduler":
        nodes.run_scheduler(arguments.host, arguments.port)
    else:
        from marglik.analysis.warm_up import warm_up

        warm_up()  # before joining the cluster, so that no request waits for the kernels
        nodes.run_worker(settings)
    return 0


def _run_operation(settings: Settings, name: str, request: str, data: Path | None, sheet: str | None) -> int:
    # Imports create many objects and no garbage. Collecting during the run and at exit would take a fifth of its time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from marglik.api.operations import OPERATIONS

    operations = {operation.path.removeprefix("/v1/"): operation for operation in OPERATIONS}
    if name not in operations:
        print(f"marglik: OPERATION is {name!r}, but must be one of {', '.join(operations)}.", file=sys.stderr)
        return 2
    body = sys.stdin.buffer.read() if request == "-" else Path(request).read_bytes()
    file = data.read_bytes() if data else None
    from marglik.execution.context import ExecutionContext
    from marglik.tables.files import read_file

    context = ExecutionContext(settings)
    with context.activate(), ThreadPoolExecutor(1) as reader:
        # The table is read while the libraries load.
        table = None if file is None else reader.submit(copy_context().run, read_file, file, sheet).result
        from marglik.api.engine import Engine
        from marglik.api.problems import convert_to_problem

        try:
            reply = Engine(settings).run_operation(operations[name], body, access.ANONYMOUS_OWNER, table)
        except MarglikError as error:
            context.cancel()
            print(msgspec.json.encode(convert_to_problem(error)).decode(), file=sys.stderr)
            return 1
    sys.stdout.buffer.writelines([reply] if isinstance(reply, bytes) else reply)
    sys.stdout.buffer.write(b"\n")
    return 0
