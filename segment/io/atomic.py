"""Atomic output: a file, or a set of files, is either replaced completely or left as it was.

Temporary files are created inside the output directory with default permissions, so outputs
inherit its group and access control list and follow the umask. `tempfile` would restrict them to
their owner.
"""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from segment.errors import InputError


@contextmanager
def atomic_write(path: str | Path) -> Generator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    Missing directories are created. The temporary name is hidden and ends in `.part`, so that a
    search for results never finds what a killed process left behind.
    """
    path = Path(path)
    temporary_path = path.parent / f".{secrets.token_hex(8)}.part"
    try:
        with _translate_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: str | Path, text: str) -> None:
    """Write UTF-8 text atomically. Undecodable bytes from file names are written as escapes."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


@contextmanager
def stage_files(directory: Path, stem: str, replaced: Sequence[str]) -> Generator[Path]:
    """Yield a staging directory, whose files are moved to `directory` if the block succeeds.

    Parameters
    ----------
    directory
        The output directory. It is created if it is missing.
    stem
        Identifies the set. Staging directories that killed processes left for it are removed.
    replaced
        Names of the files to remove. The first is the set's commit marker: it is removed first and
        arrives last, so that it never stands beside a mixture of old and new files.
    """
    with _translate_os_errors(f"in {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        for abandoned in directory.glob(f".{glob.escape(stem)}.????????.part"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = directory / f".{stem}.{secrets.token_hex(4)}.part"
        old, new = staging / "old", staging / "new"
        try:
            old.mkdir(parents=True)
            new.mkdir()
            yield new
            existing = (directory / name for name in replaced if os.path.lexists(directory / name))
            written = sorted(new.iterdir(), key=lambda file: file.name == replaced[0])
            _move_files(
                [(file, old / file.name) for file in existing if not file.is_dir()]
                + [(file, directory / file.name) for file in written]
            )
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def check_writable(directory: Path) -> None:
    """Raise InputError now if files could not be written in `directory`. Nothing is created."""
    existing = next(p for p in (directory, *directory.absolute().parents) if os.path.lexists(p))
    with _translate_os_errors(f"in {directory}"), tempfile.TemporaryFile(dir=existing):
        pass


def raise_if_overwriting(outputs: Iterable[str | Path], inputs: Iterable[str | Path]) -> None:
    """Raise InputError if an output is one of the inputs, under any path or link."""
    sources = [source for source in inputs if os.access(source, os.F_OK)]
    for output in outputs:
        if os.access(output, os.F_OK) and any(Path(output).samefile(s) for s in sources):
            raise InputError(f"{output} is an input and would be overwritten. Choose another name.")


def _move_files(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target, and roll all of them back if one fails."""
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                with suppress(OSError):
                    target.replace(source)
        raise


@contextmanager
def _translate_os_errors(destination: object) -> Generator[None]:
    try:
        yield
    except OSError as error:
        is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
        cause = "a file has the name of a required directory" if is_blocked else error.strerror
        raise InputError(
            f"Cannot write {destination}: {cause or error}. "
            "Choose a writable directory that has free space."
        ) from error
