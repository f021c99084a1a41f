"""Schemathesis over every operation: no 500, no hang and no reply off the schema.

    python -m benchmarks.robustness.schema_fuzz [--requests 50000] [--seed 1]

A wholly random request seldom gets past validation, so most are grafted onto the operation's example.
"""

import argparse
from collections import Counter

import hypothesis
import requests as http
import schemathesis
from hypothesis import strategies as st
from schemathesis import checks

from benchmarks.live_server import live_server
from marglik.api.operations import OPERATIONS

EXAMPLES = {operation.path: operation.example for operation in OPERATIONS}
HANG_SECONDS = 60


def fuzz(url: str, requests: int, seed: int) -> Counter[int]:
    """Send about this many requests, and count the replies by status. A fault raises."""
    operations = [each.ok() for each in schemathesis.openapi.from_url(f"{url}/openapi.json").get_all_operations()]
    # The probes have few requests to offer, so the share is that of the others.
    share = max(1, requests // sum(operation.method == "post" for operation in operations))
    statuses: Counter[int] = Counter()
    with http.Session() as session:
        for operation in operations:
            _fuzz_operation(operation, share, seed, session, statuses)
    return statuses


def _fuzz_operation(operation, share, seed, session, statuses) -> None:
    modes = list(schemathesis.GenerationMode) if operation.method == "post" else [schemathesis.GenerationMode.POSITIVE]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=share, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(st.one_of([operation.as_strategy(mode) for mode in modes]), st.data())
    def send(case, data):
        if operation.path in EXAMPLES and isinstance(case.body, dict) and data.draw(st.integers(0, 4)):
            case.body = _graft(data, EXAMPLES[operation.path], case.body)
        reply = case.call(session=session, timeout=HANG_SECONDS)
        statuses[reply.status_code] += 1
        assert reply.status_code != 500, f"{operation.label} {case.body!r}"
        conformance = [
            checks.status_code_conformance,
            checks.content_type_conformance,
            checks.response_schema_conformance,
        ]
        case.validate_response(reply, checks=conformance)

    send()


def _graft(data, example: dict, random: dict) -> dict:
    """The example, with a few of its fields replaced or added."""
    grafted = dict(example)
    for name in data.draw(st.lists(st.sampled_from(list(example | random)), max_size=2, unique=True)):
        old, new = example.get(name), random.get(name)
        if isinstance(old, dict) and name != "data":
            grafted[name] = _graft(data, old, new if isinstance(new, dict) else {})
        elif isinstance(old, float):
            grafted[name] = data.draw(st.floats(allow_nan=False, allow_infinity=False))
        else:
            grafted[name] = new
    return grafted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with live_server(deadline_seconds=HANG_SECONDS / 2, log_level="error") as server:
        try:
            statuses = fuzz(server.url, arguments.requests, arguments.seed)
        finally:
            print(server.log.read_text()[-3000:])
    print(f"{statuses.total()} requests, no fault. By status: {dict(statuses)}")
