"""The scheduler and worker processes of a cluster."""

import asyncio
import logging
import socket
from typing import Any

import numpy as np

from marglik.execution.dask_library import load_distributed
from marglik.execution.release import get_release
from marglik.execution.tasks import PLUGIN_NAME
from marglik.settings import Settings

log = logging.getLogger("marglik")
distributed = load_distributed()
_RESOLVE_RETRY_SECONDS = 1
# Dask always opens an HTTP port. It has no routes here, and stays on loopback.
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


def run_scheduler(host: str, port: int) -> None:
    async def run() -> None:
        async with distributed.Scheduler(host=host, port=port, **_NO_DASHBOARD) as scheduler:
            log.info("ready")
            await scheduler.finished()

    asyncio.run(run())


def run_worker(settings: Settings) -> None:
    async def run() -> None:
        # Dask closes a worker that loses its scheduler. Its replacement waits for the scheduler to return.
        while True:
            async with distributed.Worker(
                settings.dask_scheduler,
                host=await _find_local_address(settings.dask_scheduler),  # by default, Dask binds every interface
                nthreads=settings.threads,
                resources={get_release(): 1},
                plugins=(_CancellationPlugin(settings),),
                memory_limit=0,  # MARGLIK_CACHE_BYTES bounds the blocks, and Dask would count mapped files
                **_NO_DASHBOARD,
            ) as worker:
                log.info("ready")
                await worker.finished()

    asyncio.run(run())


async def _find_local_address(scheduler_address: str | None) -> str:
    """Return this machine's address on the route to the scheduler: loopback, if the scheduler is on loopback."""
    host, port = distributed.comm.get_address_host_port(scheduler_address)
    while True:
        # Connecting a datagram socket selects a route and sends nothing.
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((host, port))
                return distributed.comm.unparse_host_port(probe.getsockname()[0])
            except OSError:  # a container's name resolves only while it runs
                log.warning("scheduler_unreachable")
        await asyncio.sleep(_RESOLVE_RETRY_SECONDS)


class _CancellationPlugin(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Sets a task's cancellation flag when Dask abandons the task, since Dask cannot stop its thread."""

    name = PLUGIN_NAME

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cancellation_flags: dict[str, np.ndarray] = {}

    def transition(self, key: str, start: str, finish: str, **_: Any) -> None:
        if finish == "executing":
            self.cancellation_flags[key] = np.zeros(1, np.int64)
        elif key in self.cancellation_flags:
            self.cancellation_flags.pop(key)[0] = 1

    def teardown(self, worker: Any) -> None:
        for flag in self.cancellation_flags.values():
            flag[0] = 1
