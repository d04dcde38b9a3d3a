"""`segment demo` and `segment simulate`: heads whose true volumes are known."""

from pathlib import Path

import click

from segment.cli.shared import CONTRAST, PATH
from segment.process import configure_process
from segment.threads import run_concurrently
lazy from segment.api import Measurement
lazy from segment.cli.options import print_flags, print_report
lazy from segment.io.atomic import check_writable
lazy from segment.io.images import read_image
lazy from segment.io.results import REPORT
lazy from segment.pipeline.measure import segment_scan
lazy from segment.preprocessing.inputs import ScanInputs
lazy from segment.simulate import Protocol, simulate_head
lazy from segment.simulate.cohort import draw_participants
lazy from segment.simulate.files import write_head, write_study

DEMO_NAME = "simulated"
DEMO_ROWS = {"csf": "CSF", "gm": "Grey matter", "wm": "White matter"}


@click.command(epilog="\b\nExamples:\n  segment demo\n  segment demo -o demo")
@click.option(
    "-o",
    "--out",
    "output_directory",
    type=PATH,
    help="Directory for the scan, its results and the report.",
)
def demo(output_directory: Path | None) -> None:
    """Simulate a raw head, measure it, and print the estimates beside the truth."""
    configure_process()
    if output_directory is not None:
        check_writable(output_directory)
    click.echo("Simulating a 1 mm T1 scan from the atlas, and measuring it.", err=True)
    # The first use of a lazy name imports it, so the pipeline is imported during the simulation.
    head, _ = run_concurrently(simulate_head, lambda: (Measurement, segment_scan))
    result, truth = run_concurrently(
        lambda: Measurement.from_result(segment_scan(ScanInputs(head.image, name=DEMO_NAME))),
        lambda: head.truth.volume_ml,
    )
    se_ml = result.total.se_ml
    rows = [
        (title, result.volume_ml[0, t], se_ml[0, t], truth[name])
        for t, (name, title) in enumerate(DEMO_ROWS.items())
    ]
    rows.append(("Intracranial", result.icv_ml, result.icv_se_ml(result.total), truth["icv"]))
    click.echo(f"This head is simulated.\n\n{'':14}{'Estimate, ml':>16}{'Truth, ml':>12}")
    for title, estimate_ml, error_ml, true_ml in rows:
        click.echo(f"{title:14}{f'{estimate_ml:.0f} +/- {error_ml:2.0f}':>16}{true_ml:12.0f}")
    print_flags(result.flags)
    if output_directory is not None:
        result.save(output_directory)
        write_head(head, output_directory, DEMO_NAME)
        print_report(output_directory / (DEMO_NAME + REPORT))


@click.command(
    epilog="""\b
Examples:
  segment simulate -o head --seed 3
  segment simulate -o thick --contrast flair --slice-mm 5
  segment simulate -o study --subjects 60 --voxel-mm 2 --disease front --disease back
  segment simulate -o mine --labels whole_head_labels.nii.gz"""
)
@click.option(
    "-o",
    "--out",
    "output_directory",
    type=PATH,
    required=True,
    help="Directory for the scans and their truth.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Another seed gives other heads.")
@click.option("--subjects", type=click.IntRange(1, 999), default=1, help="How many participants.")
@click.option("--labels", type=PATH, help="A whole-head label map.  [default: draw from the atlas]")
@click.option("--contrast", type=CONTRAST, default="t1", show_default=True)
@click.option("--voxel-mm", type=click.FloatRange(0.5, 6), default=1.0, show_default=True)
@click.option("--slice-mm", type=click.FloatRange(0.5, 8), help="If slices are thicker than that.")
@click.option(
    "--noise",
    type=click.FloatRange(0, 0.3),
    default=0.03,
    show_default=True,
    help="SD relative to white matter.",
)
@click.option(
    "--bias",
    type=click.FloatRange(0, 2),
    default=0.2,
    show_default=True,
    help="Range of the log bias field.",
)
@click.option(
    "--ages",
    type=click.FloatRange(18, 100),
    nargs=2,
    default=(20, 85),
    show_default=True,
    help="Youngest and oldest.",
)
@click.option(
    "--disease",
    "diseases",
    multiple=True,
    metavar="BOXES",
    help="Add a group that loses brain in these boxes: front, back_left, front+middle.",
)
@click.option(
    "--loss-ml",
    type=click.FloatRange(0, 200),
    default=50.0,
    show_default=True,
    help="Brain lost to each disease.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier simulation in this directory.")
def simulate(
    output_directory: Path,
    seed: int,
    subjects: int,
    labels: Path | None,
    contrast: str,
    voxel_mm: float,
    slice_mm: float | None,
    noise: float,
    bias: float,
    ages: tuple[float, float],
    diseases: tuple[str, ...],
    loss_ml: float,
    overwrite: bool,
) -> None:
    """Write simulated scans, a sheet that lists them, and their true volumes and maps."""
    write_study(
        output_directory,
        draw_participants(subjects, seed, diseases, loss_ml, (min(ages), max(ages))),
        Protocol(contrast, (voxel_mm, voxel_mm, slice_mm or voxel_mm), noise, bias),
        labels=None if labels is None else read_image(labels).volume,
        overwrite=overwrite,
        progress=lambda name: click.echo(
            f"Wrote {click.format_filename(output_directory / name)}", err=True
        ),
    )
