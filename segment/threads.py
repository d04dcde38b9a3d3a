"""Use of several cores within one scan. numpy and the compressor release the interpreter lock."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

MAX_THREADS = 4  # the passes over a head are bound by memory, so more threads only add buffers
CHUNK_LENGTH = 1 << 15  # voxels or points whose temporary arrays fit in a core's cache


def get_thread_count() -> int:
    """The cores this process may use: `OMP_NUM_THREADS` if set, else those it is allotted."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(asked) if asked.isdigit() else os.process_cpu_count() or 1, MAX_THREADS))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`function` of each item, in order.

    >>> map_in_threads(abs, [-1, 2])
    [1, 2]
    """
    items = list(items)
    helper_count = min(len(items), get_thread_count()) - 1
    if helper_count < 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    tasks = list(enumerate(items))
    pending = iter(tasks)

    def run_tasks() -> None:
        for index, item in pending:
            try:
                results[index] = function(item)
            except Exception as error:
                errors[index] = error
                tasks.clear()  # no further item is started

    # The caller takes tasks too, so a nested call cannot wait for a pool that is full.
    helpers = [_get_pool().submit(run_tasks) for _ in range(helper_count)]
    run_tasks()
    wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def list_chunks(count: int, length: int = CHUNK_LENGTH, start: int = 0) -> list[slice]:
    """Divide the indices from `start` to `count` into slices, whatever the number of threads.

    >>> list_chunks(5, 3)
    [slice(0, 3, None), slice(3, 5, None)]
    """
    return [slice(i, min(i + length, count)) for i in range(start, count, length)]


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS - 1)


def run_concurrently[Item, Result](
    first: Callable[[], Item], second: Callable[[], Result]
) -> tuple[Item, Result]:
    """The results of two jobs that do not depend on each other.

    Put first the one that keeps more memory: it runs in this thread, and reuses what this freed.

    >>> run_concurrently(int, str)
    (0, '')
    """
    if get_thread_count() < 2:
        return first(), second()
    # Its own thread leaves the pool free for the calls of `map_in_threads` within both jobs.
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()
