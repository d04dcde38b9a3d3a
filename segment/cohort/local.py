"""Tasks on this machine's cores. Each worker has its own pool, so a crash identifies its task."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace

from joblib.externals import loky

from segment.cohort.limits import get_core_limit, get_memory_limit
from segment.cohort.tasks import SINGLE_THREAD_ENVIRONMENT, Outcome, Task
from segment.process import configure_process

MAX_ATTEMPTS = 2  # one crash can be an accident; two on one scan are caused by the scan
PARENT_POLL_SECONDS = 0.2
WORKER_CRASHED = "The worker crashed twice on this scan. It may be damaged, or need more memory."


@dataclass(frozen=True)
class _Attempt[T]:
    task: T
    memory_bytes: int = 0  # estimated when the task is next in the queue
    number: int = 1


def run_locally[T: Task](
    tasks: Sequence[T], worker_count: int | None = None, memory_bytes: int | None = None
) -> Generator[tuple[T, Outcome]]:
    """Yield each task with its outcome as it ends. A task starts when a worker and memory are free.

    `worker_count` and `memory_bytes` default to this process's limits.
    """
    worker_count = worker_count or get_core_limit()
    memory_bytes = memory_bytes or get_memory_limit()
    waiting = deque(_Attempt(task) for task in tasks)
    idle: list[loky.ProcessPoolExecutor] = []
    running: dict[Future[Outcome], tuple[_Attempt[T], loky.ProcessPoolExecutor]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < worker_count:
                required = waiting[0].memory_bytes or waiting[0].task.estimate_memory_bytes()
                waiting[0] = replace(waiting[0], memory_bytes=required)
                in_use = sum(attempt.memory_bytes for attempt, _ in running.values())
                if running and required + in_use > memory_bytes:
                    break
                worker = idle.pop() if idle else _start_worker()
                with suppress(loky.BrokenProcessPool):  # it crashed while idle: take another
                    future = worker.submit(waiting[0].task.run)
                    running[future] = waiting.popleft(), worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                attempt, worker = running.pop(future)
                if not isinstance(future.exception(), loky.BrokenProcessPool):
                    idle.append(worker)
                    yield attempt.task, future.result()
                elif attempt.number < MAX_ATTEMPTS:
                    waiting.appendleft(replace(attempt, number=attempt.number + 1))
                else:
                    yield attempt.task, Outcome(failure=WORKER_CRASHED)
    finally:
        for worker in (*idle, *(worker for _, worker in running.values())):
            worker.shutdown(kill_workers=True)


def _start_worker() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(
        1, initializer=_initialise_worker, initargs=(os.getpid(),), env=SINGLE_THREAD_ENVIRONMENT
    )


def _initialise_worker(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent, and exit when the parent does, even if it is killed."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    configure_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # elsewhere a launcher may be the direct parent
        threading.Thread(target=watch_parent, daemon=True).start()
