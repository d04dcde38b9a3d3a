"""The `segment` command."""

from importlib import import_module

import click

from segment.cli.shared import CONTEXT_SETTINGS, Program
from segment.version import __version__

COMMANDS = {  # each command's module and summary, in the order of a study
    "demo": ("simulate", "Measure a simulated head, to see what a result looks like."),
    "run": ("run", "Measure one participant's scan."),
    "compare": ("compare", "Test the change between two results."),
    "longitudinal": ("longitudinal", "Measure one participant's visits jointly, for rates."),
    "cohort": ("cohort", "Measure many scans, and make one table."),
    "evaluate": ("tables", "Cross-validate a classifier on a table."),
    "train": ("tables", "Train a classifier on a table."),
    "classify": ("tables", "Apply a trained classifier to a table or a result."),
    "norms": ("tables", "Fit a normative model to a table."),
    "groups": ("tables", "Test the differences between groups in a table."),
    "associate": ("tables", "Relate the measures in a table to a continuous outcome."),
    "harmonize": ("tables", "Remove site effects from a table with ComBat."),
    "simulate": ("simulate", "Write simulated heads with known volumes."),
}


class LazyGroup(Program, click.Group):
    """Imports the module of a subcommand only when that subcommand is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(import_module(f"segment.cli.{COMMANDS[cmd_name][0]}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(
    "segment",
    cls=LazyGroup,
    context_settings=CONTEXT_SETTINGS,
    epilog="""\b
Examples:
  segment demo
  segment run t1.nii.gz -o results
  segment cohort bids_dataset -o results

Exit status: 0 done; 1 some scans of a cohort failed; 2 bad input, usage, memory or disk.""",
)
@click.version_option(__version__, prog_name="segment", message="%(prog)s %(version)s")
def main() -> None:
    """Measure CSF and brain tissue in MR scans, with error bars."""
