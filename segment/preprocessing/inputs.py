"""The inputs of one participant's measurement."""

from dataclasses import dataclass, field
from pathlib import Path

from segment.errors import Flag
from segment.image.volume import Volume
from segment.results import InputRecord, ScannerTags


@dataclass(frozen=True, eq=False)
class ScanInputs:
    """Validated inputs. Masks and regions are on the scan's grid; the rest are on their own."""

    scan: Volume  # any real type, in the file's voxel order; may hold NaN
    name: str = "scan"  # the stem of the result's files
    label: str = "<image in memory>"  # what messages call the scan
    mask: Volume | None = None  # bool
    regions: Volume | None = None  # integer labels; 0 is no region
    atlas: Volume | None = None  # labels in MNI space, instead of `regions`
    region_names: dict[int, str] = field(default_factory=dict)  # every region to report, in order
    lesions: Volume | None = None  # bool
    others: tuple[ScanInputs, ...] = ()  # further contrasts of the same participant
    contrast: str | None = None  # None: detect it
    mni: bool = False  # whether to normalize the maps to MNI space
    inputs: dict[str, InputRecord] = field(default_factory=dict)  # by role
    input_files: dict[str, tuple[Path, ...]] = field(default_factory=dict)  # all that were read
    tags: ScannerTags = field(default_factory=ScannerTags)
    flags: tuple[Flag, ...] = ()
    intensities: dict[str, float] | None = None  # pooled "csf" and "gm" means, relative to WM
