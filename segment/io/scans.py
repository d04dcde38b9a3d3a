"""One scan of a cohort's source, and the BIDS names that its output files get."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from segment.errors import InputError

MAX_LABEL_LENGTH = 40  # characters of an ID in a file name; three labels fit in 255 bytes
MAX_ERRORS_SHOWN = 50


@dataclass(frozen=True)
class Scan:
    """A row of the source. IDs are as the user wrote them; `scan_id` is safe in a path."""

    scan_id: str
    participant_id: str
    location: str  # for messages: the file name and line that list it
    image: Path | None
    session_id: str = ""
    run: str = ""
    series: str | None = None
    mask: Path | None = None
    regions: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)  # the user's columns
    error: str = ""  # why it cannot be measured, if that is clear from the source

    @property
    def subject(self) -> str:
        """The name of the participant's directory, such as `sub-007`."""
        return f"sub-{format_label(self.participant_id, 'sub')}"

    @property
    def directory(self) -> str:
        """The directory of the scan's files, relative to the output directory."""
        session = f"ses-{format_label(self.session_id, 'ses')}/" if self.session_id else ""
        return f"{self.subject}/{session}anat"


def format_label(identifier: str, entity: str) -> str:
    """Return an ID as a BIDS label. If characters are dropped, a hash keeps it distinct.

    Parameters
    ----------
    identifier
        Any text, with or without the entity's prefix.
    entity
        "sub", "ses" or "run".

    Examples
    --------
    >>> format_label("sub-007", "sub"), format_label("pre+post", "ses")
    ('007', 'pre+post')
    >>> format_label("../a b", "sub")[:3]
    'abx'
    """
    text = identifier.removeprefix(f"{entity}-")
    if re.fullmatch(f"[A-Za-z0-9+]{{1,{MAX_LABEL_LENGTH}}}", text):
        return text
    alphanumeric = re.sub("[^A-Za-z0-9]", "", text)[:MAX_LABEL_LENGTH]
    return f"{alphanumeric}x{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def build_scan_id(participant_id: str, session_id: str = "", run: str = "") -> str:
    """Return the BIDS stem of a scan's files.

    >>> build_scan_id("007", run="2")
    'sub-007_run-2'
    """
    parts = {"sub": participant_id, "ses": session_id, "run": run}
    return "_".join(f"{key}-{format_label(text, key)}" for key, text in parts.items() if text)


def escape_undecodable(text: str) -> str:
    r"""Replace the bytes of a file name that are not UTF-8 by escapes, so that it can be saved.

    >>> print(escape_undecodable("M\udcfcller"))
    M\xfcller
    """
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def raise_if_errors(errors: list[str]) -> None:
    """Raise one InputError that lists all of `errors`, so that they can be corrected together."""
    errors = list(dict.fromkeys(errors))
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        more = ["..."] * (len(errors) > MAX_ERRORS_SHOWN)
        raise InputError("\n  ".join([f"{len(errors)} errors:", *errors[:MAX_ERRORS_SHOWN], *more]))
