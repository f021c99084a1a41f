"""Middleware for every request: the origin check, the request id, problem responses, logging and metrics."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from marglik.api import problems
from marglik.api.access import AccessControl
from marglik.api.activity import Activity
from marglik.api.metrics import Metrics
from marglik.errors import MarglikError

_LINGER_SECONDS = 2  # how long the rest of a refused request's body is read and discarded
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for logs and metrics; it is never sent
log = logging.getLogger("marglik")


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], access: AccessControl, metrics: Metrics, activity: Activity
    ) -> None:
        self._app, self._access, self._metrics, self._activity = app, access, metrics, activity
        # Requests are recorded by route pattern, since a path is user input and may contain a dataset id.
        self._patterns: dict[Any, str] = {route.endpoint: route.path for route in routes if isinstance(route, Route)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, channel, code = time.perf_counter(), _RequestChannel(receive, send, self._activity), ""
        try:
            self._access.check_origin(Headers(scope=scope))
            await self._app(scope, channel.receive, channel.send)
        except ClientDisconnect:
            channel.status, code = _CLIENT_CLOSED_REQUEST, "client_disconnected"
        except Exception as error:
            problem = _convert_to_problem(error, channel.request_id)
            code = problem["code"]
            error.__traceback__ = error.__context__ = None  # breaks a reference cycle that holds the body
            if not channel.status:  # a response that has started cannot be replaced
                await channel.send_problem(problems.ProblemResponse(problem))
        seconds = time.perf_counter() - start
        route = self._patterns.get(scope.get("endpoint"), "other")
        self._metrics.record_request(route, channel.status, code, seconds)
        fields = {"request_id": channel.request_id, "method": scope["method"], "route": route}
        fields |= {"status": channel.status, "code": code, "milliseconds": round(1000 * seconds, 2)}
        log.info("request", extra={"fields": fields})


def _convert_to_problem(error: Exception, request_id: str) -> dict[str, Any]:
    match error:
        case MarglikError():
            return problems.convert_to_problem(error)
        case MemoryError():
            return problems.convert_to_problem(
                MarglikError("too_large", "The service ran out of memory for this request.")
            )
    log.error("failure", exc_info=error, extra={"fields": {"request_id": request_id}})
    return problems.build_problem(500, "internal_error", f"An internal error in marglik, logged as {request_id}.", [])


class _RequestChannel:
    """Wraps one request's `receive` and `send`, to add headers and to record the status and bytes transferred."""

    def __init__(self, receive: Receive, send: Send, activity: Activity) -> None:
        self._receive, self._send, self._activity = receive, send, activity
        self.request_id, self.status, self._is_body_read = os.urandom(8).hex(), 0, False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_body_read = not message.get("more_body")
        self._activity.transferred_bytes += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            added_headers = (b"x-request-id", self.request_id.encode()), (b"x-content-type-options", b"nosniff")
            message["headers"] = [*message.get("headers", ()), *added_headers]
        await self._send(message)
        self._activity.transferred_bytes += len(message.get("body", b""))

    async def send_problem(self, response: problems.ProblemResponse) -> None:
        await self.send(dict(type="http.response.start", status=response.status_code, headers=response.raw_headers))
        await self.send(dict(type="http.response.body", body=response.body, more_body=True))
        # Closing while the client is still sending would reset the connection before it reads the problem.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self._is_body_read:
                    await self.receive()
        await self.send(dict(type="http.response.body"))
