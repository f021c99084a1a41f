"""Counters from which shutdown determines whether the requests in flight are making progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Activity:
    transferred_bytes: int = 0  # of all request and response bodies
    waiting_requests: int = 0  # waiting for the service, and not for their clients

    @contextmanager
    def count_as_waiting(self) -> Iterator[None]:
        self.waiting_requests += 1
        try:
            yield
        finally:
            self.waiting_requests -= 1
