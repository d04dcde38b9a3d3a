"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import datetime
import sys
import time
from collections.abc import Iterable, Iterator

lazy from rich import progress
lazy from rich.console import Console

LOG_INTERVAL_SECONDS = 30
SPEED_WINDOW_SECONDS = 600  # long enough to average over many scans


def track_progress[Item](items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """Yield `items`, and show how many of `total` are done."""
    return (_show_bar if sys.stderr.isatty() else _print_lines)(items, total, title)


def _show_bar[Item](items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    left = progress.TextColumn("left")
    columns = (*progress.Progress.get_default_columns(), left, progress.MofNCompleteColumn())
    with progress.Progress(
        *columns, console=Console(stderr=True), speed_estimate_period=SPEED_WINDOW_SECONDS
    ) as bar:
        yield from bar.track(items, total, description=title)


def _print_lines[Item](items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    start_time = last_log_time = time.monotonic()
    for done_count, item in enumerate(items, start=1):
        now = time.monotonic()
        if done_count in (1, total) or now - last_log_time > LOG_INTERVAL_SECONDS:
            seconds = round((now - start_time) * (total - done_count) / done_count)
            remaining = datetime.timedelta(seconds=seconds)
            print(f"{title}: {done_count}/{total}, {remaining} left", file=sys.stderr, flush=True)
            last_log_time = now
        yield item
