"""Prometheus metrics."""

from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from marglik.api.admission import AdmissionController

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, admission: AdmissionController) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("marglik_requests", "Completed requests.", ["route", "status", "code"], registry=registry)
        seconds = Histogram(
            "marglik_request_seconds", "Request duration.", ["route"], buckets=_BUCKET_SECONDS, registry=registry
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        jobs = Gauge("marglik_jobs", "Running and waiting computations.", ["lane", "state"], registry=registry)
        for name, limiter in (("quick", admission.quick), ("long", admission.long)):
            for state in ("running", "waiting"):
                jobs.labels(name, state).set_function(partial(getattr, limiter, state))

    def record_request(self, route: str, status: int, code: str, seconds: float) -> None:
        self._requests(route, status, code).inc()
        self._seconds(route).observe(seconds)
