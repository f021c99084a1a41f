"""Distribution of a computation's blocks over a shared thread pool."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from marglik.execution.context import get_execution_context


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "marglik-block")


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, or raise the exception with the lowest index.

    The calling thread processes items too, so it makes progress even when the pool is busy with other requests.
    """
    context = get_execution_context()
    extra_thread_count = min(context.settings.threads, len(items)) - 1
    results: dict[int, Result] = {}
    if extra_thread_count < 1:
        for i, item in enumerate(items):
            context.check_cancellation()
            results[i] = function(item)
        return list(results.values())
    errors: dict[int, Exception] = {}
    indices = itertools.count()

    def process_items() -> None:
        with context.activate():
            while not errors and (i := next(indices)) < len(items):
                try:
                    context.check_cancellation()
                    results[i] = function(items[i])
                except Exception as error:
                    errors[i] = error

    futures = [_get_thread_pool(context.settings.threads - 1).submit(process_items) for _ in range(extra_thread_count)]
    process_items()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[min(errors)]
    return [results[i] for i in range(len(items))]
