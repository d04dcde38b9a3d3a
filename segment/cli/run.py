"""`segment run`: one participant's scan in, a directory of results out."""

from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from segment.cli.options import (
    ATLAS_OPTION,
    MNI_OPTION,
    OUTPUT_DIRECTORY_OPTION,
    parse_name_value_pairs,
    print_report,
)
from segment.cli.shared import CONTRAST, PATH
from segment.process import configure_process
from segment.threads import run_concurrently
lazy from segment.analysis.norms import check_covariates, load_norms
lazy from segment.api import Measurement
lazy from segment.cli.summary import print_summary
lazy from segment.io.results import REPORT, check_destination
lazy from segment.pipeline.measure import segment_scan
lazy from segment.preprocessing.loading import load_inputs


@click.command(
    epilog="""\b
Examples:
  segment run t1.nii.gz -o results
  segment run t1.nii.gz --age 71 --sex F -o results
  segment run dicom_directory --series 5 --name sub-01 -o results
  segment run t1.nii.gz --mask edited_mask.nii.gz -o results
  segment run t1.nii.gz --regions aseg.mgz --region-names FreeSurferColorLUT.txt -o results
  segment run t1.nii.gz --mni --atlas labels_in_mni.nii.gz -o results
  segment run t1.nii.gz --with t2.nii.gz -o results"""
)
@click.argument("image", type=PATH)
@OUTPUT_DIRECTORY_OPTION
@click.option("--name", help="Stem of the outputs, which then hold no path.  [default: IMAGE's]")
@click.option("--mask", type=PATH, help="The intracranial mask.  [default: estimate it]")
@click.option("--regions", type=PATH, help="Label image of further regions to measure.")
@ATLAS_OPTION
@click.option("--region-names", type=PATH, help="Label names: TSV, CSV, FreeSurfer or MRIcron.")
@click.option("--series", metavar="N", help="Which series, if a DICOM directory has several.")
@click.option("--with", "others", type=PATH, multiple=True, help="Another contrast of this head.")
@click.option("--with-series", metavar="N", multiple=True, help="The series of each --with.")
@click.option("--contrast", type=CONTRAST, help="The contrast of IMAGE.  [default: detect it]")
@click.option("--lesion-mask", type=PATH, help="Voxels to count as 'other'.")
@click.option("--age", metavar="YEARS", help="With --sex, gives z-scores and centiles.")
@click.option("--sex", metavar="F|M", help="See --age.")
@click.option(
    "--norms",
    "norms_source",
    metavar="FILE|builtin",
    help="The normative model, from segment norms.  [default with --age: builtin]",
)
@click.option(
    "--covariate",
    "covariates",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_name_value_pairs,
    help="This participant's value of another covariate of the norms.",
)
@MNI_OPTION
@click.option("--no-maps", is_flag=True, help="Omit the tissue and region maps.")
@click.option("--no-report", is_flag=True, help="Omit the HTML report.")
@click.option("--overwrite", is_flag=True, help="Replace another input's result of this name.")
def run(
    image: Path,
    output_directory: Path,
    others: tuple[Path, ...],
    with_series: tuple[str, ...],
    norms_source: str | None,
    covariates: dict[str, str],
    age: str | None,
    sex: str | None,
    no_maps: bool,
    no_report: bool,
    overwrite: bool,
    **input_options: Any,
) -> None:
    """Measure CSF, grey and white matter, brain structures and hydrocephalus indices in one scan.

    IMAGE is a DICOM directory or file, or a NIfTI, MGZ, Analyze, NRRD or MetaImage file.
    """
    configure_process()
    if len(with_series) > len(others):
        raise click.UsageError("Each --with-series needs a --with.")
    for name, value in (("age", age), ("sex", sex)):
        if value is not None and covariates.setdefault(name, value) != value:
            raise click.UsageError(f"--{name} {value} contradicts --covariate {name}.")
    norms = load_norms(norms_source or "builtin") if norms_source or covariates else None
    if norms:
        check_covariates(norms, covariates)
    # The first use of a lazy name imports it: the reader here, and then the pipeline in the second
    # thread, while the files are read.
    load = partial(load_inputs, image, others=list(zip_longest(others, with_series)))
    inputs, _ = run_concurrently(lambda: load(**input_options), lambda: segment_scan)
    check_destination(
        output_directory,
        inputs.name,
        inputs.inputs,
        input_files=inputs.input_files,
        overwrite=overwrite,
    )
    measurement = Measurement.from_result(segment_scan(inputs))
    if norms:
        measurement = measurement.against(norms, covariates)
    measurement.save(output_directory, maps=not no_maps, report=not no_report, overwrite=overwrite)
    scores = measurement.standing.scores if measurement.standing else ()
    print_summary(measurement, {score.feature: score.centile for score in scores})
    click.echo(f"Wrote {click.format_filename(output_directory / measurement.name)}_*", err=True)
    if not no_report:
        print_report(output_directory / (measurement.name + REPORT))
