"""Decoding the text files that users save: UTF-8, UTF-16 or Windows-1252."""

import math
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

lazy from charset_normalizer import from_bytes

from segment.errors import InputError

# By priority. Ranking by plausibility instead would read short UTF-8 tables as Windows-1252.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
BLOCK_BYTES = 1 << 20  # a cohort table may have hundreds of these


def detect_encoding(path: Path) -> str:
    """Return the codec that decodes a text file and drops its byte order mark.

    It is UTF-8 if none fits, so that decoding the file reports the first invalid byte.
    """
    matches = from_bytes(_read_non_ascii_block(path), cp_isolation=ENCODINGS, threshold=math.inf)
    valid = {encoding for match in matches for encoding in match.could_be_from_charset}
    return min(valid, key=ENCODINGS.index, default="utf_8").replace("utf_8", "utf_8_sig")


def read_text(path: Path) -> str:
    """Read a text file with universal newlines. Raises InputError if it cannot be read."""
    with translate_read_errors(path):
        return path.read_text(encoding=detect_encoding(path))


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Convert errors in reading or decoding `path` to InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or mixes them. Save it as UTF-8."
        ) from error


def _read_non_ascii_block(path: Path) -> bytes:
    """Read the first block that is not ASCII, to the end of a character; empty if there is none."""
    with path.open("rb") as file:
        while (block := file.read(BLOCK_BYTES)) and block.isascii():
            pass
        while not block[-1:].isascii() and (code_unit := file.read(2)):
            block += code_unit
    return block
