"""The two ways of reporting a problem: raise InputError, or flag the result."""

import html
from collections.abc import Iterable
from dataclasses import dataclass


class InputError(ValueError):
    """Input that cannot be measured. The message names the file, the cause and the remedy."""


@dataclass(frozen=True)
class Flag:
    """A reason to look at a result before using it.

    `code` is stable, for scripts; `message` is for people.
    """

    code: str
    message: str


def format_flags_html(flags: Iterable[Flag]) -> str:
    """Format flags as the HTML that a notebook shows above a result's table."""
    return "".join(f"<p><b>Flag:</b> {html.escape(flag.message)}</p>" for flag in flags)
