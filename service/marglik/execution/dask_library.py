"""Dask, imported on demand with the same configuration in every process."""

import functools
from typing import Any

from marglik.execution.abort import build_unavailable_error

MISSING_EXTRA_MESSAGE = "A cluster needs the dask extra: pip install 'marglik[dask]'."
CONNECT_TIMEOUT_SECONDS = 3
_CONFIGURATION = {
    "distributed.logging": {"version": 1, "incremental": True},  # keeps the process's log handlers
    "distributed.comm.timeouts.connect": CONNECT_TIMEOUT_SECONDS,
    "distributed.scheduler.worker-ttl": "30s",
    "distributed.scheduler.work-stealing": False,  # a worker keeps its blocks
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@functools.cache
def load_distributed() -> Any:
    """Import, configure and return `distributed`. The import takes a second, so it is deferred until needed."""
    try:
        import dask

        dask.config.set(_CONFIGURATION)
        import distributed
    except ImportError:
        raise build_unavailable_error(MISSING_EXTRA_MESSAGE) from None
    return distributed
