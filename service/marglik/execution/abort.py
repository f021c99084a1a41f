"""Exceptions that abort a whole request."""

from marglik.errors import MarglikError


class RequestAbort(Exception):
    """Carries `error` to the client. Unlike a MarglikError, it is not caught by a batch entry or an optimiser step."""

    def __init__(self, error: MarglikError) -> None:
        super().__init__(error)
        self.error = error


def build_unavailable_error(detail: str) -> RequestAbort:
    return RequestAbort(MarglikError("busy", detail))


class RetryableRequestAbort(RequestAbort):
    """Its cause has been removed, so the request is retried once before `error` is returned."""
