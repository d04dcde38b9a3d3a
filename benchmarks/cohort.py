"""How `segment cohort` scales: with workers, against single runs, in memory, and when resumed.

    python benchmarks/cohort.py DIRECTORY_OF_T1W_IMAGES

Every figure is of a whole process. Larger cohorts list the directory's images again under new IDs.
The finished cohort that is resumed is made by copying one measured result.
"""

import copy
import logging
import math
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

import click
from timing import (
    SMOKE,
    Command,
    Cost,
    Feature,
    Target,
    build_python_command,
    build_segment_command,
    create_scratch_directory,
    measure_cost,
    publish_costs,
    publish_table,
    publish_targets,
    time_features,
    time_side_by_side,
)

from segment.cohort.fingerprints import Stamper
from segment.cohort.job import Job
from segment.cohort.records import compute_location_digests, read_record, write_record
from segment.cohort.sources import read_source

SMALL, LARGE, FINISHED, SINGLES, SAMPLE = (2, 4, 20, 1, 2) if SMOKE else (12, 60, 1000, 2, 6)
LARGE_STUDY = 50_000
WORKER_COUNT = 2


def repeat_images(images: list[Path], count: int) -> list[Path]:
    return list(islice(cycle(images), count))


def write_sheet(directory: Path, images: list[Path]) -> Path:
    rows = (f"{i:05}\t{image}\t{20 + i % 65}\n" for i, image in enumerate(images))
    path = directory / f"scans{len(images)}.tsv"
    path.write_text("participant_id\timage\tage\n" + "".join(rows))
    return path


def build_cohort_command(
    source: Path, worker_count: int, options: Sequence[str] = ("--no-report",)
) -> Command:
    return build_segment_command("cohort", source, "-o", ".", "-j", worker_count, *options)


def build_feature(directory: Path, images: list[Path], report: bool = False) -> Feature:
    source = write_sheet(directory, images)
    options = f"jobs={WORKER_COUNT}, report={report}"
    code = f"import segment; segment.measure_cohort(args[0], '.', {options})"
    return Feature(
        f"{len(images)} scans, {WORKER_COUNT} workers",
        images,
        build_cohort_command(source, WORKER_COUNT, [] if report else ["--no-report"]),
        build_python_command(code, source),
    )


def copy_first_result(source: Path, measured: Path, output_directory: Path) -> None:
    """Make `output_directory` as if every scan of `source`, all of one image, had been measured."""
    logging.getLogger("segment").setLevel(logging.ERROR)  # the image is listed again on purpose
    scans = read_source(source)
    first, record = scans[0], read_record(measured, scans[0])
    for scan in scans:
        job, outputs = Job(scan, output_directory), {}
        job.directory.mkdir(parents=True)
        for name, output in record.outputs.items():
            renamed = name.replace(first.scan_id, scan.scan_id)
            shutil.copy(measured / first.directory / name, job.directory / renamed)
            outputs[renamed] = output
        stamps = job.compute_stamps(Stamper())
        locations = compute_location_digests(scan.image, output_directory)
        copied = copy.replace(record, stamps=stamps, outputs=outputs, image_locations=locations)
        write_record(output_directory, scan, copied)


def time_workers(work: Path, images: list[Path]) -> tuple[Cost, Cost, Cost]:
    """One worker, two, and a separate run. They alternate, since a machine's speed drifts."""
    source = write_sheet(work, repeat_images(images, SMALL))
    commands = {
        f"{count} workers": build_cohort_command(source, count) for count in (1, WORKER_COUNT)
    }
    for i, image in enumerate(repeat_images(images, SINGLES)):
        run = build_segment_command("run", image, "-o", ".", "--no-maps", "--no-report")
        commands[f"run {i}"] = [shutil.which("env"), "OMP_NUM_THREADS=1", *run]
    one, two, *singles = time_side_by_side(commands, time_limit_s=math.inf).values()
    return one, two, replace(singles[0], seconds=mean(run.seconds for run in singles))


def time_resuming(work: Path, image: Path) -> tuple[Cost, Cost]:
    """A finished cohort: first to write its tables, then with nothing to do."""
    measure_cost(build_cohort_command(write_sheet(work, [image]), 1), work / "first")
    source = write_sheet(work, [image] * FINISHED)
    copy_first_result(source, work / "first", work / "finished")
    command = build_cohort_command(source, WORKER_COUNT)
    gathering, resumed = (measure_cost(command, work / "finished") for _ in range(2))
    if not all("Measured 0 of" in run.messages for run in (gathering, resumed)):
        sys.exit("The finished cohort was measured again.")
    return gathering, replace(resumed, disk_mb=0)


def time_scaling(images: list[Path]) -> list[Target]:
    with create_scratch_directory() as work:
        sizes = [build_feature(work, repeat_images(images, count)) for count in (SMALL, LARGE)]
        small, large = time_features("Cohorts", sizes)
        one, two, single = time_workers(work, images)
        gathering, resumed = time_resuming(work, images[0])

    publish_costs(
        "Cohorts: other ways to run",
        {
            "One separate run, on one core": single,
            f"{SMALL} scans, one worker": one,
            f"{SMALL} scans, two workers": two,
            f"{FINISHED} finished scans, writing the tables": gathering,
            f"{FINISHED} finished scans, nothing to do": resumed,
        },
    )
    measuring_s = large.seconds / LARGE * FINISHED
    targets = [
        Target("One worker / two", one.seconds / two.seconds, minimum=1.7),
        Target(
            "Core seconds a scan / separate run", one.seconds / SMALL / single.seconds, maximum=0.8
        ),
        Target(f"Memory, {LARGE} scans / {SMALL}", large.peak_mb / small.peak_mb, maximum=1.1),
        Target("Nothing to do / measuring, %", 100 * resumed.seconds / measuring_s, maximum=0.5),
    ]
    publish_targets("Cohorts: targets", targets)
    return targets


def project_large_study(images: list[Path]) -> None:
    """Time and disk for a large study of such scans, from a sample. Its start counts too."""
    rows = []
    with create_scratch_directory() as work:
        source = write_sheet(work, repeat_images(images, SAMPLE))
        for i, options in enumerate((["--no-report"], [], ["--maps"])):
            run = measure_cost(build_cohort_command(source, WORKER_COUNT, options), work / str(i))
            core_s, mb = WORKER_COUNT * run.seconds / SAMPLE, run.disk_mb / SAMPLE
            study = core_s * LARGE_STUDY / 3600, mb * LARGE_STUDY / 1000
            rows.append([" ".join(options) or "none", core_s, mb, *study])
    header = ["Options", "Core seconds a scan", "MB a scan", "Core hours", "GB"]
    publish_table(f"{LARGE_STUDY} scans", header, rows)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    images = sorted(directory.absolute().glob("*_T1w.nii*"))
    if not images:
        raise click.UsageError(f"{directory} holds no *_T1w.nii.gz")
    targets = time_scaling(images)
    project_large_study(images)
    sys.exit(not all(target.is_met for target in targets))


if __name__ == "__main__":
    main()
