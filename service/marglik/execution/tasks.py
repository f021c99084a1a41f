"""Execution of one task on a cluster's worker."""

import logging
import pickle
import time
from typing import Any

import numpy as np

from marglik.errors import MarglikError
from marglik.execution.abort import RequestAbort
from marglik.execution.context import ExecutionContext
from marglik.execution.dask_library import load_distributed
from marglik.execution.pool import map_in_parallel
from marglik.execution.release import build_release_error, get_release

PLUGIN_NAME = "marglik"  # of the worker's plugin, which holds its settings and each task's cancellation flag
log = logging.getLogger("marglik")


def run_task(service_release: str, task: bytes) -> bytes:
    """Return the task's results or its exception, pickled."""
    if service_release != get_release():  # this worker joined after the service checked the releases
        return pickle.dumps(build_release_error(service_release, get_release()))
    try:
        return pickle.dumps(_compute_results(task))
    except (MarglikError, RequestAbort, MemoryError, FileNotFoundError) as error:
        return pickle.dumps(error)
    except Exception:
        log.exception("failure")
        return pickle.dumps(RuntimeError("A worker failed; its log has the traceback."))


def _compute_results(task: bytes) -> list[Any]:
    function, items, limits, remaining_seconds = pickle.loads(task)
    worker = load_distributed().get_worker()
    plugin = worker.plugins[PLUGIN_NAME]
    cancellation_flag = plugin.cancellation_flags.get(worker.get_current_task(), np.ones(1, np.int64))
    context = ExecutionContext(
        plugin.settings.model_copy(update=limits), time.monotonic() + remaining_seconds, cancellation_flag
    )

    def process_item(item: Any) -> Any:
        result = function(item)
        context.check_cancellation()  # a cancelled kernel returns a partial result
        return result

    with context.activate():
        return map_in_parallel(process_item, items)
