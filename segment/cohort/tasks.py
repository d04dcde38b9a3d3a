"""What the executors run, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    ),
    "1",
)


@dataclass(frozen=True)
class Outcome:
    """How a task ended."""

    measured: bool = False  # False if it failed, or if its result turned out to be current
    failure: str | None = None
    warnings: tuple[str, ...] = ()


class Task(Protocol):
    """Work that can be pickled and sent to a worker process."""

    def run(self) -> Outcome:
        """Do the work. A failure is an outcome, not an exception."""

    def estimate_memory_bytes(self) -> int:
        """Estimate the worker's peak memory."""
