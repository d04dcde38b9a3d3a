"""Parameter types and error handling that all commands share."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import resource

import click

from segment.errors import InputError

PATH = click.Path(path_type=Path, readable=False)  # the readers report what is wrong with a path
CONTRAST = click.Choice(["t1", "t2", "pd", "flair"], case_sensitive=False)
CONTEXT_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
ERROR_EXIT_STATUS = 2
GC_THRESHOLD = 100_000  # imports allocate many objects, and leave no cycles to collect
OUT_OF_MEMORY = "Not enough memory. Raise the limit (ulimit -v, or the job's), or free some."
# What Python raises in place of MemoryError when a thread's stack or a library cannot be mapped.
ALLOCATION_MESSAGES = ("can't start new thread", "failed to map segment", "bad_alloc", "allocate")
# With less, numpy's BLAS can fail to map its buffers, and it then ends the process itself.
MIN_ADDRESS_SPACE_BYTES = 300 * 2**20


class Program(click.Command):
    """An entry point that reports bad input and exhausted resources without a traceback."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        atexit.register(gc.freeze)  # skips the final garbage collection, which takes 0.1 s
        gc.set_threshold(GC_THRESHOLD)
        try:
            return super().main(*args, **kwargs)
        except Exception as error:
            if (message := describe_error(error)) is None:
                raise
        _discard_unwritable_output(sys.stdout)
        with suppress(OSError):
            click.echo(f"Error: {message}", err=True)
        _discard_unwritable_output(sys.stderr)
        sys.exit(ERROR_EXIT_STATUS)

    def invoke(self, ctx: click.Context) -> Any:
        if sys.platform == "linux":
            limit, _ = resource.getrlimit(resource.RLIMIT_AS)
            if 0 <= limit < MIN_ADDRESS_SPACE_BYTES:
                raise MemoryError
        return super().invoke(ctx)


def describe_error(error: Exception) -> str | None:
    """Return the message for an error that the user can remedy, or None for a bug."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError) or any(text in str(error) for text in ALLOCATION_MESSAGES):
        return OUT_OF_MEMORY
    if isinstance(error, OSError):
        target = error.filename or "Input or output failed"
        return f"{target}: {error.strerror or error}. Check the free disk space and permissions."
    return None


def _discard_unwritable_output(stream: Any) -> None:
    """Prevent a second error when the interpreter flushes `stream` at exit."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
