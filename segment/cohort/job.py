"""The work on one scan, as a worker process does it."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segment.analysis.protocol import format_protocol
from segment.cohort import fingerprints, records
from segment.cohort.fingerprints import Stamper, compute_checksum, strip_dependencies
from segment.cohort.records import Intensities, Record, Settings
from segment.cohort.tasks import Outcome
from segment.errors import InputError
from segment.io import names
from segment.io.atomic import check_writable
from segment.io.results import MASK, REPORT, RESULT, THUMBNAIL, Writer, is_mask_edited, write_result
from segment.io.scans import Scan
from segment.preprocessing.inputs import ScanInputs
from segment.results import MaskSource, Result
from segment.version import __version__
lazy from segment.io.sizes import count_voxels
lazy from segment.pipeline.measure import segment_scan
lazy from segment.preprocessing.loading import load_inputs
lazy from segment.report.montage import write_thumbnail
lazy from segment.report.scan import write_scan_report

# A worker's peak memory, with a margin over 410 MB for a 2 mm head and 600 MB for a 1 mm head.
BASE_MEMORY_BYTES, MEMORY_BYTES_PER_VOXEL = 420 * 10**6, 40
MNI_MEMORY_BYTES = 420 * 10**6  # measured with --mni on a 1 mm head


@dataclass(frozen=True)
class Job:
    """One scan, with the options under which its result is to be made current."""

    scan: Scan
    output_directory: Path
    corrected_mask: Path | None = None  # takes the place of `scan.mask`
    contrast: str | None = None
    region_names: Path | None = None
    atlas: Path | None = None
    extras: frozenset[str] = frozenset()  # the optional outputs; see `Record.extras`
    is_pooling: bool = False  # with no `intensities` yet, a pooled result is accepted too
    intensities: Intensities | None = None
    version: str = __version__

    @property
    def directory(self) -> Path:
        """The directory of the scan's files."""
        return self.output_directory / self.scan.directory

    @property
    def settings(self) -> Settings:
        """The settings that a current record has."""
        source: MaskSource = "supplied" if self.scan.mask else "automatic"
        return Settings(
            self.contrast, self.scan.series, "corrected" if self.corrected_mask else source
        )

    @property
    def inputs(self) -> dict[str, Path]:
        """The input paths by role, which is their parameter of `load_inputs`."""
        scan = self.scan
        paths = {
            "image": scan.image,
            "mask": self.corrected_mask or scan.mask,
            "regions": scan.regions,
            "atlas": self.atlas,
            "region_names": self.region_names if scan.regions or self.atlas else None,
        }
        return {role: path for role, path in paths.items() if path}

    @property
    def tracked_paths(self) -> dict[str, Path]:
        """The paths whose stamps and checksums a record holds."""
        stem = self.scan.scan_id
        outputs = {"result": stem + RESULT, "saved_mask": stem + MASK}
        return self.inputs | {role: self.directory / name for role, name in outputs.items()}

    def compute_stamps(self, stamper: Stamper) -> dict[str, str]:
        """Return the stamp of each tracked path."""
        return {role: stamper.compute_stamp(role, p) for role, p in self.tracked_paths.items()}

    def compute_checksum(self, role: str) -> str:
        """Return the checksum of one tracked path."""
        series = self.scan.series if role == "image" else None
        return compute_checksum(role, self.tracked_paths[role], series)

    def accepts(self, record: Record) -> bool:
        """Return whether the record is of this job, provided that the inputs are unchanged."""
        return (
            (record.version, record.settings) == (self.version, self.settings)
            and record.extras >= self.extras
            and (
                record.pooled_intensities == self.intensities
                or (self.is_pooling and self.intensities is None)
            )
            and record.is_complete(self.directory)
        )

    def is_stale(self, record: Record, stamper: Stamper) -> bool:
        """Return whether an input that can be read here differs from the recorded one.

        This is the test of `--gather-only`, which needs neither the images nor the options.
        """
        if copy.replace(record.settings, contrast=self.contrast) != self.settings:
            return True
        if "regions" in record.checksums and not self.scan.regions:
            return True
        for role, stamp in self.compute_stamps(stamper).items():
            if role == "saved_mask" or stamp in ("", record.stamps.get(role)):
                continue
            checksum = self.compute_checksum(role)
            if not record.covers_dependencies:
                if role == "mask" and self.corrected_mask:  # recorded before it was imported
                    continue
                checksum = strip_dependencies(checksum)
            if checksum != record.checksums.get(role):
                return True
        return False

    def estimate_memory_bytes(self) -> int:
        """Estimate the worker's peak memory from the image's header."""
        voxel_count = count_voxels(self.scan.image) if self.scan.image else 0
        mni_bytes = MNI_MEMORY_BYTES if self.atlas or "mni" in self.extras else 0
        return BASE_MEMORY_BYTES + MEMORY_BYTES_PER_VOXEL * voxel_count + mni_bytes

    def load_inputs(self) -> ScanInputs:
        """Read and validate the scan's inputs."""
        paths = self.inputs
        inputs = load_inputs(
            paths["image"],
            paths.get("mask"),
            paths.get("regions"),
            paths.get("region_names"),
            atlas=self.atlas,
            series=self.scan.series,
            contrast=self.contrast,
            mni="mni" in self.extras,
            name=self.scan.scan_id,
        )
        return replace(inputs, intensities=self.intensities)

    def run(self) -> Outcome:
        """Make the scan's result current."""
        return run_safely(self._update, [self])

    def _update(self) -> Outcome:
        stamps = self.compute_stamps(Stamper())  # first, so that a later change is noticed
        checksums = {role: self.compute_checksum(role) for role in stamps}
        locations = records.compute_location_digests(self.inputs["image"], self.output_directory)
        previous = records.read_record(self.output_directory, self.scan)
        if previous and self.accepts(previous) and previous.checksums == checksums:
            record = copy.replace(previous, stamps=stamps, image_locations=locations)
            records.write_record(self.output_directory, self.scan, record)
            return Outcome()

        check_writable(self.directory)
        result = segment_scan(self.load_inputs())
        if self.corrected_mask:
            result = replace(result, settings=result.settings | {"mask_source": "corrected"})
        paths, warnings = self._write_result(result, previous)
        for role in self.tracked_paths.keys() - self.inputs.keys():
            stamps[role] = Stamper().compute_stamp(role, self.tracked_paths[role])
            checksums[role] = self.compute_checksum(role)
        unpooled = result.model.get("intensities")
        record = Record(
            version=self.version,
            settings=self.settings,
            stamps=stamps,
            checksums=checksums,
            outputs=fingerprints.describe_outputs(paths),
            extras=self.extras,
            protocol=format_protocol(result.protocol),
            image_locations=locations,
            unpooled_intensities=(
                previous.unpooled_intensities if previous and self.intensities else unpooled
            ),
            pooled_intensities=self.intensities,
        )
        records.write_record(self.output_directory, self.scan, record)
        return Outcome(measured=True, warnings=warnings)

    def _write_result(
        self, result: Result, previous: Record | None
    ) -> tuple[list[Path], tuple[str, ...]]:
        """Return the paths that were written, and a warning for each file that was backed up."""
        saved_mask = self.tracked_paths["saved_mask"]
        if self.corrected_mask != saved_mask and is_mask_edited(self.directory, self.scan.scan_id):
            raise InputError(f"{saved_mask} was edited during this run. Run again to use it.")
        outputs = previous.outputs if previous else {}
        warnings = fingerprints.back_up_edited(
            self.directory,
            {name: o for name, o in outputs.items() if not name.endswith(records.MUTABLE_SUFFIXES)},
        )
        records.get_record_path(self.output_directory, self.scan).unlink(missing_ok=True)
        writers: dict[str, Writer] = {
            REPORT: partial(write_scan_report, result),
            THUMBNAIL: partial(write_thumbnail, result),
        }
        paths = write_result(
            result,
            self.directory,
            maps="maps" in self.extras,
            converted="converted" in self.extras,
            overwrite=True,
            extras=writers if "report" in self.extras else {},
        )
        return paths, tuple(warnings)


def run_safely(update: Callable[[], Outcome], jobs: Sequence[Job]) -> Outcome:
    """Call `update`, and turn any exception into a failure that holds no input path of `jobs`."""
    try:
        if (version := jobs[0].version) != __version__:
            raise InputError(f"The worker has segment {__version__}, not {version}. Install that.")
        return update()
    except InputError as error:
        message = str(error)
    except MemoryError:
        message = "There was not enough memory. Use fewer --jobs, or a larger machine."
    except Exception as error:
        message = f"Unexpected {type(error).__name__}: {error}"
    return Outcome(failure=" ".join(_redact_paths(message, jobs).split()))


def _redact_paths(message: str, jobs: Sequence[Job]) -> str:
    """Replace the paths of the scans' files, which often hold the patient's name, by their role."""
    labels = {str(jobs[0].output_directory): str(jobs[0].output_directory)}
    for job in jobs:
        for role in ("regions", "mask", "image"):
            if path := getattr(job.scan, role):
                label = f"the {role} of {job.scan.location}"
                labels[str(path)] = label
                # Sidecars, data files and DICOM slices.
                for start in (names.strip_extension(str(path)), str(path.parent)):
                    labels.setdefault(start, f"a file of {label}")

    def get_label(match: re.Match[str]) -> str:
        if labels[match[1]] == match[1]:
            return match[0]
        extension = re.search(r"\.(json|img|hdr|mat|raw)$", match[2])
        return labels[match[1]] + (f" ({extension[0]})" if extension else "")

    starts = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    message = re.sub(rf"(?<![\w/])({starts})((?:\S*\w)?)", get_label, message)
    return message[:1].upper() + message[1:]
