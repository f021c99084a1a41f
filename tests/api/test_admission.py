import asyncio
import math
import threading
import time

import pytest

from marglik.api import admission
from marglik.api.admission import AdmissionController
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.settings import Settings


@pytest.fixture(autouse=True)
def _shorten_time_slice(monkeypatch):
    monkeypatch.setattr(admission, "TIME_SLICE_SECONDS", 0.02)


def build_blocking_computation(event):
    def compute():
        while not event.wait(0.002):
            get_execution_context().check_cancellation()
        return b"long"

    return compute


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def test_long_computations_do_not_block_short_ones_and_all_finish():
    async def run_scenario():
        controller, release = AdmissionController(Settings(threads=1, max_long_jobs=1)), threading.Event()
        long_tasks = [
            asyncio.create_task(controller.run_computation(build_blocking_computation(release), math.inf))
            for _ in range(6)
        ]
        await wait_until(
            lambda: (controller.long.running, controller.long.waiting, controller.quick.running) == (1, 5, 0)
        )
        assert await controller.run_computation(lambda: b"short", math.inf) == b"short"
        release.set()
        assert await asyncio.gather(*long_tasks) == [b"long"] * 6
        assert (controller.long.running, controller.quick.running) == (0, 0)

    asyncio.run(run_scenario())


def test_a_full_queue_is_busy():
    async def run_scenario():
        controller, release = AdmissionController(Settings(max_long_jobs=1, max_queue=1)), threading.Event()
        admitted = [
            asyncio.create_task(controller.run_computation(build_blocking_computation(release), math.inf, is_long=True))
            for _ in range(2)
        ]
        await wait_until(lambda: controller.long.waiting)
        with pytest.raises(MarglikError) as raised:
            await controller.run_computation(build_blocking_computation(release), math.inf)
        assert raised.value.code == "busy"
        release.set()
        await asyncio.gather(*admitted)

    asyncio.run(run_scenario())


def test_a_slot_is_released_only_when_its_thread_finishes():
    async def run_scenario():
        controller, release = AdmissionController(Settings()), threading.Event()
        task = asyncio.create_task(controller.run_computation(lambda: bytes(release.wait(30)), math.inf))
        await wait_until(lambda: controller.long.running)
        task.cancel()
        await asyncio.wait([task])
        assert controller.long.running == 1
        release.set()
        await wait_until(lambda: not controller.long.running)

    asyncio.run(run_scenario())


def test_a_computation_gets_its_deadline():
    with pytest.raises(MarglikError) as raised:
        asyncio.run(
            AdmissionController(Settings()).run_computation(
                build_blocking_computation(threading.Event()), time.monotonic() + 0.05
            )
        )
    assert raised.value.code == "deadline_exceeded"
