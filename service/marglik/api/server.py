"""The uvicorn server process."""

import asyncio
import logging
import math
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from marglik.api.activity import Activity
from marglik.api.app import create_app
from marglik.api.logs import log_to_stderr
from marglik.settings import Settings

# During shutdown, transfers that together move fewer bytes than this in this time are stalled.
_STALL_SECONDS, _STALL_BYTES = 3, 2**14
_GIL_SWITCH_SECONDS = 0.0005


def serve(settings: Settings) -> None:
    log_to_stderr(settings.log_level)
    # A small request acquires the GIL several times, and by default waits up to 5 ms for each.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    # uvicorn raises the signal again once the requests in flight are answered.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logging.getLogger("uvicorn.error").addFilter(_is_not_upgrade_warning)
    app = create_app(settings)
    config = uvicorn.Config(
        app,
        host=settings.host,
        port=settings.port,
        workers=1,  # the default is WEB_CONCURRENCY, but marglik uses threads
        # httptools drops the body of a request with `Upgrade: h2c`, and zttp is not yet meant for production.
        http="h11",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than the usual proxy's, so that the proxy closes first
        timeout_graceful_shutdown=math.ceil(settings.deadline_seconds) + 5,
    )
    with suppress(KeyboardInterrupt):
        _Server(config, app.state.activity).run()


def _is_not_upgrade_warning(record: logging.LogRecord) -> bool:
    """Java's HttpClient offers an upgrade in every request, and declining it is normal."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


class _Server(uvicorn.Server):
    """Its shutdown waits for computations and for transfers that advance, but not for stalled clients."""

    def __init__(self, config: uvicorn.Config, activity: Activity) -> None:
        super().__init__(config)
        self._activity = activity

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._abort_stalled_connections())
        await super().shutdown(sockets)
        watchdog.cancel()

    async def _abort_stalled_connections(self) -> None:
        while True:
            was_waiting, start_bytes = self._activity.waiting_requests, self._count_delivered_bytes()
            await asyncio.sleep(_STALL_SECONDS)
            is_busy = was_waiting or self._activity.waiting_requests
            if not is_busy and self._count_delivered_bytes() - start_bytes < _STALL_BYTES:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()

    def _count_delivered_bytes(self) -> int:
        buffered = sum(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        return self._activity.transferred_bytes - buffered
