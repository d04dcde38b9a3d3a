"""Options and messages that several commands share."""

from collections.abc import Iterable
from pathlib import Path

import click

from segment.cli.shared import PATH
from segment.errors import Flag

OUTPUT_DIRECTORY_OPTION = click.option(
    "-o",
    "--out",
    "--output",
    "output_directory",
    type=PATH,
    required=True,
    help="Output directory.",
)
MNI_OPTION = click.option(
    "--mni", is_flag=True, help="Also write tissue maps, the scan and transforms in MNI space."
)
ATLAS_OPTION = click.option(
    "--atlas", type=PATH, metavar="LABELS", help="Label image in MNI space of regions to measure."
)


def parse_name_value_pairs(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    """Parse the values of a repeatable NAME=VALUE option, as its callback."""
    pairs: dict[str, str] = {}
    for pair in values:
        name, _sign, value = (part.strip() for part in pair.partition("="))
        if not (name and value):
            raise click.BadParameter(f"{pair!r} is not of the form NAME=VALUE.")
        if name in pairs:
            raise click.BadParameter(f"{name} is given twice.")
        pairs[name] = value
    return pairs


def print_flags(flags: Iterable[Flag]) -> None:
    """Print each flag on standard error."""
    for flag in flags:
        click.echo(f"{click.style(f'Flag ({flag.code}):', fg='yellow')} {flag.message}", err=True)


def print_report(path: Path) -> None:
    """Print the path of a report on standard error."""
    click.echo(f"Open {click.format_filename(path)}", err=True)
