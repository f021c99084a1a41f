"""Distribution of a large computation's blocks over a Dask cluster, with one task for each worker.

A task has a random key and a pickled payload, and returns exceptions as values, so Dask cannot log user data.
"""

import asyncio
import concurrent.futures
import functools
import itertools
import logging
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from marglik.execution.abort import RequestAbort, build_unavailable_error
from marglik.execution.context import get_execution_context
from marglik.execution.dask_library import CONNECT_TIMEOUT_SECONDS, load_distributed
from marglik.execution.release import build_release_error, get_release
from marglik.execution.tasks import run_task

_REPLY_TIMEOUT_SECONDS, _WORKER_POLL_SECONDS = 5, 0.5
_CANCELLATION_POLL_SECONDS = 0.02
log = logging.getLogger("marglik")


def map_on_cluster[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `map_in_parallel`. While the set of workers is unchanged, each gets the same slice of `items`."""
    context = get_execution_context()
    limits = {name: limit for name, limit in context.settings if name.startswith("max_") or name == "deadline_seconds"}

    def build_task(start: int, stop: int) -> bytes:
        return pickle.dumps((function, items[start:stop], limits, context.deadline - time.monotonic()))

    with _lock:
        connection = _get_connection(context.settings.dask_scheduler)
    call = asyncio.run_coroutine_threadsafe(connection.run_tasks(build_task, len(items)), connection.loop)
    try:
        while not concurrent.futures.wait([call], timeout=_CANCELLATION_POLL_SECONDS).done:
            context.check_cancellation()
    finally:
        call.cancel()
    results = []
    for outcome in map(pickle.loads, call.result()):
        if isinstance(outcome, Exception):
            raise outcome
        results += outcome
    return results


class _Connection:
    """An asynchronous Dask client on a dedicated event loop, so that every wait can be cancelled."""

    def __init__(self, address: str) -> None:
        self._distributed, self._address = load_distributed(), address
        self._client: Any = None
        self._connect_lock = asyncio.Lock()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, name="marglik-cluster", daemon=True).start()

    async def run_tasks(self, build_task: Callable[[int, int], bytes], item_count: int) -> list[bytes]:
        try:
            return await self._submit_and_gather(build_task, item_count)
        except RequestAbort:
            raise
        except self._distributed.KilledWorker:
            raise build_unavailable_error(
                "Several workers died on this computation. They may be out of memory."
            ) from None
        except Exception:
            log.warning("cluster_lost", exc_info=True)
            detail = "The cluster's scheduler (MARGLIK_DASK_SCHEDULER) does not answer. Try again when it is back."
            raise build_unavailable_error(detail) from None

    async def _submit_and_gather(self, build_task: Callable[[int, int], bytes], item_count: int) -> list[bytes]:
        client = await self._get_client()
        thread_counts = await _get_worker_threads(client)
        stops = [
            round(item_count * cumulative / sum(thread_counts.values()))
            for cumulative in itertools.accumulate(thread_counts.values())
        ]
        futures = [
            # If its worker dies, the scheduler gives the task to another.
            client.submit(
                run_task,
                get_release(),
                build_task(start, stop),
                key=f"marglik-{secrets.token_hex(16)}",
                workers=[address],
                allow_other_workers=True,
            )
            for address, start, stop in zip(thread_counts, [0, *stops], stops, strict=False)
            if start < stop
        ]
        gather_task = asyncio.create_task(_gather_results(futures))
        try:
            while not (await asyncio.wait([gather_task], timeout=_WORKER_POLL_SECONDS))[0]:
                await _get_worker_threads(client)  # without workers, Dask would wait indefinitely
            return gather_task.result()
        finally:
            gather_task.cancel()
            for future in futures:
                future.release()  # cancels the task if it is still running

    async def _get_client(self) -> Any:
        async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS), self._connect_lock:
            if self._client is None or self._client.status != "running":
                if self._client is not None:
                    self._close_task = asyncio.ensure_future(self._client.close())  # it may take seconds
                self._client = self._distributed.Client(
                    self._address,
                    timeout=CONNECT_TIMEOUT_SECONDS,
                    asynchronous=True,
                    set_as_default=False,
                    direct_to_workers=True,
                )
                await self._client
            return self._client


async def _gather_results(futures: list[Any]) -> list[bytes]:
    # The client's own `gather` leaves tasks behind when it is cancelled.
    return await asyncio.gather(*(future.result() for future in futures))


async def _get_worker_threads(client: Any) -> dict[str, int]:
    """Return each worker's thread count by its address. Raise if there is none, or if one runs another release."""
    async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
        workers = (await client.scheduler.identity(n_workers=-1))["workers"]
    if not workers:
        raise build_unavailable_error("The cluster has no workers. Start some with `marglik worker`, and try again.")
    for worker in workers.values():
        if get_release() not in worker["resources"]:
            raise build_release_error(
                get_release(), next(iter(worker["resources"]), "something other than `marglik worker`")
            )
    return {address: workers[address]["nthreads"] for address in sorted(workers)}


_lock = threading.Lock()
_get_connection = functools.cache(_Connection)
