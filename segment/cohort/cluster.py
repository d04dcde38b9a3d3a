"""Tasks on a Dask cluster whose workers share this machine's file system."""

import logging
import os
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any

from threadpoolctl import threadpool_limits
lazy from distributed import Client, KilledWorker, as_completed

from segment.cohort.tasks import SINGLE_THREAD_ENVIRONMENT, Outcome, Task
from segment.errors import InputError

MAX_SUBMITTED = 2000  # tasks that the scheduler holds: enough for any cluster, in bounded memory
CONNECT_TIMEOUT_SECONDS = 10
WORKERS_CRASHED = "Workers crashed on this scan. It may be damaged, or need more memory."

logger = logging.getLogger("segment")


def run_on_cluster[T: Task](tasks: Sequence[T], scheduler: str) -> Generator[tuple[T, Outcome]]:
    """Yield each task with its outcome as it ends. `scheduler` is a Dask scheduler's address."""
    with _connect_client(scheduler) as client:
        if not client.nthreads():
            logger.warning("Waiting for workers to join %s.", scheduler)
        crashed = []
        for task, outcome in _run_tasks(client, tasks, MAX_SUBMITTED):
            if outcome.failure == WORKERS_CRASHED:
                crashed.append(task)
            else:
                yield task, outcome
        # Dask fails every task that a crashed worker held, so each is retried on its own.
        yield from _run_tasks(client, crashed, 1)


def _connect_client(scheduler: str) -> Any:
    try:
        return Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError as error:
        raise InputError(
            "--scheduler needs Dask. Install it with: pip install 'segment-mri[cluster]'"
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler}. Start one with 'dask scheduler', and give "
            "the address that it prints."
        ) from error


def _run_tasks[T: Task](
    client: Any, tasks: Sequence[T], max_submitted: int
) -> Generator[tuple[T, Outcome]]:
    waiting, running, completed = iter(tasks), {}, as_completed(loop=client.loop)

    def submit_tasks(task_count: int) -> None:
        for task in islice(waiting, task_count):
            # In a closure, so that Dask does not traverse the dataclass in search of futures.
            future = client.submit(lambda task=task: _run_single_threaded(task), pure=False)
            running[future.key] = task
            completed.add(future)

    submit_tasks(max_submitted)
    for future in completed:
        try:
            outcome = future.result()
        except KilledWorker:
            outcome = Outcome(failure=WORKERS_CRASHED)
        except Exception as error:  # a task raises nothing, so the error is the cluster's
            raise InputError(
                f"The cluster failed ({type(error).__name__}: {error}). Check that the scheduler "
                "runs and that its workers have segment, then run again to resume."
            ) from error
        yield running.pop(future.key), outcome
        submit_tasks(1)


def _run_single_threaded(task: Task) -> Outcome:
    """Dask runs one task on each core, so a task must not start threads of its own."""
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    threadpool_limits(1)
    return task.run()
