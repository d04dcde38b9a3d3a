"""The commands that analyse a cohort table."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from segment.cli.options import parse_name_value_pairs, print_flags, print_report
from segment.cli.shared import PATH
lazy from segment.analysis import associate as association
lazy from segment.analysis import classifier
lazy from segment.analysis import evaluate as evaluation
lazy from segment.analysis import harmonize as harmonization
lazy from segment.analysis.features import Method
lazy from segment.analysis.groups import GROUPS_FILES, compare_groups
lazy from segment.analysis.norms import (
    BUILTIN,
    BUILTIN_PATH,
    calibrate_norms,
    fit_norms,
    load_norms,
)
lazy from segment.analysis.study import NOTICE, Selection
lazy from segment.errors import Flag
lazy from segment.io.atomic import check_writable, raise_if_overwriting
lazy from segment.io.tables import format_tsv, split_sheet
lazy from segment.report import study as reports

type Decorator = Callable[[Any], Any]


def _split_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _combine_decorators(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _build_list_option(name: str, description: str) -> Decorator:
    return click.option(name, metavar="A,B", multiple=True, callback=_split_names, help=description)


def _build_output_option(description: str) -> Decorator:
    return click.option(
        "-o", "--out", "--output", "output", type=PATH, required=True, help=description
    )


_label_option = click.option(
    "--label", metavar="COLUMN", required=True, help="The column of classes."
)
_sheet_option = click.option("--sheet", metavar="TITLE", help="The sheet of a workbook.")
_column_options = _combine_decorators(
    click.argument("table", type=PATH),
    _build_list_option("--covariates", "Columns to adjust for, such as age,sex."),
    _build_list_option(
        "--categorical",
        "Covariates whose numbers name categories. Site, scanner and sex always do.",
    ),
    click.option(
        "--features",
        metavar="GLOB",
        help="The measures to use, such as 'hippocampus*,brain_ml' or 'front_*_csf_fraction'.",
    ),
    _build_list_option("--keep-flags", "Use the values that these flags invalidate."),
    _sheet_option,
)
_selection_options = _combine_decorators(
    _column_options,
    click.option(
        "--where",
        metavar="COLUMN=VALUE",
        multiple=True,
        callback=parse_name_value_pairs,
        help="Use only the rows with this value.",
    ),
)
_method_options = _combine_decorators(
    click.option(
        "--batch", metavar="COLUMN", help="Remove its effects by ComBat, fitted to training rows."
    ),
    click.option(
        "--transform",
        type=click.Choice(["arcsine", "sqrt"]),
        default="arcsine",
        show_default=True,
        help="The variance-stabilising transform of proportions.",
    ),
    click.option(
        "--priors",
        type=click.Choice(["equal", "observed"]),
        default="equal",
        show_default=True,
        help="The prior probabilities of the classes: equal, or their frequencies in the table.",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the folds."
    ),
)


@click.command(
    epilog="""\b
Examples:
  segment evaluate cohort.tsv --label diagnosis --covariates age,sex -o evaluation
  segment evaluate cohort.tsv --label diagnosis --holdout site -o by_site"""
)
@_label_option
@_selection_options
@click.option(
    "--holdout", metavar="COLUMN", help="Test on each unseen value of this column, such as site."
)
@click.option(
    "--permutations",
    type=click.IntRange(0),
    default=199,
    show_default=True,
    help="Permutations of the labels, for the p value.",
)
@_method_options
@_build_output_option("Directory for the results.")
def evaluate(
    table: Path, output: Path, holdout: str | None, permutations: int, **options: Any
) -> None:
    """Estimate how well a classifier predicts a label, by nested cross-validation.

    TABLE is CSV, TSV or xlsx, with participant_id and measurement columns. The default features
    are the CSF fractions of the twelve boxes, or else all CSF fractions.
    """
    _validate_directory(output, [evaluation.EVALUATION_FILE], table)
    result = evaluation.evaluate(
        table,
        *_split_options(options),
        holdout=holdout,
        permutations=permutations,
        progress=_show_progress,
    )
    result.save(output)
    report = reports.write_evaluation_report(result, output)
    click.echo(format_tsv(result.columns()), nl=False)
    p_value = f" Permutation p = {result.permutation_p:.3g}." if permutations else ""
    _print_summary(result.flags, result.counts.describe() + p_value, output)
    print_report(report)


@click.command(
    epilog="""\b
Example:
  segment train cohort.tsv --label diagnosis --covariates age,sex -o model.json"""
)
@_label_option
@_selection_options
@click.option("--keep-ids", is_flag=True, help="Store the participant_id of each training row.")
@_method_options
@_build_output_option("The model's JSON file.")
def train(table: Path, output: Path, keep_ids: bool, **options: Any) -> None:
    """Train a classifier on a table, as evaluate does in each fold.

    The model holds the training scans' adjusted features and classes: share it as you would
    share those.
    """
    _protect_inputs([output], table)
    model = classifier.train(table, *_split_options(options), keep_ids=keep_ids)
    model.save(output)
    _print_summary(model.flags, model.counts.describe(), output)


@click.command(
    epilog="""\b
Examples:
  segment classify model.json new_cohort.tsv -o predictions.tsv
  segment classify model.json baseline --age 71 --sex F -o prediction.tsv"""
)
@click.argument("model", type=PATH)
@click.argument("table", metavar="TABLE|RESULT", type=PATH)
@_sheet_option
@click.option(
    "--covariate",
    "covariates",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_name_value_pairs,
    help="For a RESULT: the participant's value of a covariate of the model.",
)
@click.option("--age", metavar="YEARS", help="Short for --covariate age=YEARS.")
@click.option("--sex", metavar="SEX", help="Short for --covariate sex=SEX.")
@_build_output_option("The predictions' TSV file.")
def classify(
    model: Path,
    table: Path,
    output: Path,
    sheet: str | None,
    covariates: dict[str, str],
    **shorthands: str | None,
) -> None:
    """Predict a class and its probabilities, with a MODEL from segment train.

    The input is a TABLE, or one RESULT of segment run: its JSON file or its directory. A row that
    failed, is excluded or lacks a valid value gets n/a.
    """
    _protect_inputs([output], model, table, *table.glob("*_volumes.*"))
    covariates |= {name: value for name, value in shorthands.items() if value}
    predictions = classifier.classify(classifier.load_model(model), table, covariates, sheet=sheet)
    predictions.save(output)
    _print_summary((), predictions.describe(), output)


@click.command(
    epilog="""\b
Examples:
  segment norms cohort.tsv --where diagnosis=control --covariates age,sex -o norms.json
  segment run t1.nii.gz --norms norms.json --age 71 --sex F -o results
  segment norms new_cohort.tsv --where diagnosis=control --calibrate norms.json -o site.json"""
)
@_selection_options
@click.option(
    "--calibrate",
    metavar="NORMS.json|builtin",
    help="Adapt these norms to the table's site. Ten controls are enough.",
)
@_build_output_option("The norms' JSON file.")
def norms(table: Path, output: Path, calibrate: str | None, **options: Any) -> None:
    """Fit a normative model of each measure to a TABLE of controls."""
    selection = Selection(**options)
    _protect_inputs([output], table)
    if calibrate:
        _protect_inputs([output], BUILTIN_PATH if calibrate == BUILTIN else Path(calibrate))
        fitted = calibrate_norms(load_norms(calibrate), table, selection)
    else:
        fitted = fit_norms(table, selection)
    fitted.save(output)
    _print_summary(fitted.flags, fitted.counts.describe(), output)


@click.command(
    epilog="""\b
Examples:
  segment groups cohort.tsv --label diagnosis --covariates age,sex -o differences
  segment groups visits.tsv --label visit --paired -o change
  segment groups visits.tsv --label diagnosis --time years -o rates"""
)
@_label_option
@_selection_options
@click.option(
    "--reference",
    metavar="GROUP",
    help="The group that is subtracted.  [default: the controls or baseline, else the first]",
)
@click.option("--paired", is_flag=True, help="The label names visits: compare within participants.")
@click.option("--complete-pairs", is_flag=True, help="Leave out participants who lack a visit.")
@click.option("--time", metavar="COLUMN", help="Compare rates of change per unit of this column.")
@_build_output_option("Directory for the results.")
def groups(
    table: Path,
    output: Path,
    reference: str | None,
    paired: bool,
    complete_pairs: bool,
    time: str | None,
    **options: Any,
) -> None:
    """Test the difference between groups in each measure, adjusted for covariates."""
    _validate_directory(output, GROUPS_FILES, table)
    result = compare_groups(
        table,
        Selection(**options),
        reference,
        paired=paired,
        complete_pairs=complete_pairs,
        time=time,
    )
    result.save(output)
    report = reports.write_groups_report(result, output)
    click.echo(format_tsv(result.columns()), nl=False)
    _print_summary(result.flags, result.counts.describe(), output)
    print_report(report)


@click.command(
    epilog="""\b
Example:
  segment associate cohort.tsv --outcome mmse --covariates age,sex -o associations"""
)
@click.option(
    "--outcome", metavar="COLUMN", required=True, help="A numeric column, such as a score."
)
@_selection_options
@_build_output_option("Directory for the results.")
def associate(table: Path, output: Path, outcome: str, **options: Any) -> None:
    """Regress a continuous outcome on each measure, adjusted for covariates."""
    _validate_directory(output, association.ASSOCIATIONS_FILES, table)
    result = association.associate(table, outcome, Selection(**options))
    result.save(output)
    report = reports.write_association_report(result, output)
    click.echo(format_tsv(result.columns()), nl=False)
    _print_summary(result.flags, result.counts.describe(), output)
    print_report(report)


@click.command(
    epilog="""\b
Example:
  segment harmonize cohort.tsv --batch site --covariates age,sex,diagnosis -o harmonized.tsv"""
)
@click.option("--batch", metavar="COLUMN", required=True, help="The column of sites or scanners.")
@click.option("--label", metavar="COLUMN", help="A column of groups, whose effect is preserved.")
@_column_options
@_build_output_option("The adjusted table's TSV file.")
def harmonize(table: Path, output: Path, batch: str, **options: Any) -> None:
    """Remove site effects from every measure by ComBat, preserving those of the covariates.

    For a classifier, give evaluate and train the original table with --batch instead.
    """
    if output.suffix.lower() in (".csv", ".xlsx"):
        raise click.BadParameter(f"{output.name}: the table is written as TSV.", param_hint="-o")
    _protect_inputs([output], table)
    result = harmonization.harmonize(table, batch, Selection(**options))
    result.save(output)
    summary = f"Adjusted {len(result.features)} columns. {result.counts.describe()}"
    _print_summary(result.flags, summary, output)


def _split_options(options: dict[str, Any]) -> tuple[Selection, Method]:
    method = {name: options[name] for name in Method.__dataclass_fields__}
    return Selection(**{n: v for n, v in options.items() if n not in method}), Method(**method)


def _protect_inputs(outputs: Iterable[Path], *inputs: Path) -> None:
    raise_if_overwriting(outputs, [split_sheet(path)[0] for path in inputs])


def _validate_directory(directory: Path, names: Iterable[str], table: Path) -> None:
    _protect_inputs([directory / name for name in names], table)
    check_writable(directory)


def _show_progress(steps: range) -> Iterator[int]:
    hidden = not sys.stderr.isatty()
    with click.progressbar(steps, label="Permutations", file=sys.stderr, hidden=hidden) as bar:
        yield from bar


def _print_summary(flags: Iterable[Flag], summary: str, output: Path) -> None:
    print_flags(flags)
    click.echo(summary, err=True)
    click.echo(f"Wrote {click.format_filename(output)}. {NOTICE}", err=True)
