"""Finding the slices in a DICOM directory, sorting them into series, and choosing one."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.dataset import Dataset

from segment.errors import InputError
from segment.image.volume import Array

MAX_FILES = 50_000  # several times the largest study of one person
MIN_SLICES = 10  # a head takes 20 slices of 6 mm; localisers have a few in each plane
SAME_DIRECTION = 1e-3  # direction cosines are often stored to only four places
LOCALISER = re.compile(r"locali[sz]er|scout|survey|3.?plane?.?loc", re.IGNORECASE)
# The parts of a complex image, as ImageType and (0008,9208) spell them, in the order of GE's codes.
# The real part is a scan in its own right after inversion recovery.
COMPONENTS = {"magnitude": "M", "phase": "P", "real": "R", "imaginary": "I"}
# Private tags, in the blocks that the scanners use.
GE_COMPONENT = 0x0043102F
PHILIPS_PREPULSE_DELAY = 0x2001101B  # the inversion time of a turbo field echo, in ms
SIEMENS_SERIES_HEADER = 0x00291020  # before the XA software; holds the protocol as text
SIEMENS_FRAME_GROUP, SIEMENS_IMAGE_TYPE = 0x002111FE, 0x00211175  # from the XA software on
# No other tag is kept, so none that names the person can reach an output.
KEYWORDS = """
    Modality ImageType SeriesInstanceUID SeriesNumber SeriesDescription InstanceNumber
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness
    Manufacturer ManufacturerModelName SoftwareVersions MRAcquisitionType MagneticFieldStrength
    RepetitionTime EchoTime InversionTime FlipAngle RescaleSlope RescaleIntercept
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence NumberOfFrames Rows Columns
    SamplesPerPixel PhotometricInterpretation PlanarConfiguration BitsAllocated BitsStored HighBit
    PixelRepresentation PixelData FloatPixelData SOPClassUID ComplexImageComponent
    DeviceSerialNumber ReceiveCoilName ContrastBolusAgent ContrastBolusIngredient
    ContrastBolusAgentSequence
"""
PRIVATE_TAGS = (GE_COMPONENT, PHILIPS_PREPULSE_DELAY, SIEMENS_SERIES_HEADER, SIEMENS_IMAGE_TYPE)
TAGS = [pydicom.tag.Tag(tag) for tag in KEYWORDS.split()]
TAGS += [pydicom.tag.Tag(tag) for tag in PRIVATE_TAGS]
TAGS += [pydicom.tag.Tag(tag >> 16, 0x10) for tag in PRIVATE_TAGS]  # creators, which give the VR
# Where a multi-frame file keeps what a classic file has at its top level.
FUNCTIONAL_GROUPS: dict[str | int, tuple[str | int, str | int]] = {
    "ImagePositionPatient": ("PlanePositionSequence", "ImagePositionPatient"),
    "ImageOrientationPatient": ("PlaneOrientationSequence", "ImageOrientationPatient"),
    "PixelSpacing": ("PixelMeasuresSequence", "PixelSpacing"),
    "SliceThickness": ("PixelMeasuresSequence", "SliceThickness"),
    "RescaleSlope": ("PixelValueTransformationSequence", "RescaleSlope"),
    "RescaleIntercept": ("PixelValueTransformationSequence", "RescaleIntercept"),
    "ImageType": ("MRImageFrameTypeSequence", "FrameType"),
    "ComplexImageComponent": ("MRImageFrameTypeSequence", "ComplexImageComponent"),
    "ReceiveCoilName": ("MRReceiveCoilSequence", "ReceiveCoilName"),
    SIEMENS_IMAGE_TYPE: (SIEMENS_FRAME_GROUP, SIEMENS_IMAGE_TYPE),
    "EchoTime": ("MREchoSequence", "EffectiveEchoTime"),
    "InversionTime": ("MRModifierSequence", "InversionTimes"),
    "RepetitionTime": ("MRTimingAndRelatedParametersSequence", "RepetitionTime"),
    "FlipAngle": ("MRTimingAndRelatedParametersSequence", "FlipAngle"),
}


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: a classic file, or a frame of a multi-frame one."""

    path: Path
    dataset: Dataset
    index: int

    def get(self, keyword: str | int) -> Any:
        """Return the value of a keyword or tag that applies to this frame, or None."""
        if keyword in FUNCTIONAL_GROUPS and "PerFrameFunctionalGroupsSequence" in self.dataset:
            sequence, inner = FUNCTIONAL_GROUPS[keyword]
            own = self.dataset.PerFrameFunctionalGroupsSequence[self.index]
            for groups in (own, *self.dataset.get("SharedFunctionalGroupsSequence", ())):
                items = _get_value(groups, sequence)
                if isinstance(items, pydicom.Sequence) and items and inner in items[0]:
                    return _get_value(items[0], inner)
        return _get_value(self.dataset, keyword)

    def get_words(self, keyword: str | int) -> list[str]:
        """Return the upper-case words of a text value, which may have several parts."""
        return re.findall(r"[A-Z0-9]+", str(self.get(keyword) or "").upper())

    def get_numbers(self, keyword: str | int) -> Array:
        """Return a value as floats; empty if the tag is absent or malformed."""
        with suppress(TypeError, ValueError):
            if (value := self.get(keyword)) is not None:
                return np.array(value, float, ndmin=1)
        return np.empty(0)

    def get_number(self, keyword: str | int, default: float = np.nan) -> float:
        """Return the first number of a value, or `default`."""
        return float(next(iter(self.get_numbers(keyword)), default))

    @property
    def component(self) -> str:
        """The part of a complex image that the frame holds: a key of COMPONENTS."""
        code = self.get(GE_COMPONENT) if self.get_words("Manufacturer")[:1] == ["GE"] else None
        code = int.from_bytes(code, "little") if isinstance(code, bytes) else code
        if code in (1, 2, 3):
            return list(COMPONENTS)[code]
        words = {
            *np.atleast_1d(self.get("ImageType"))[2:],
            *self.get_words("ComplexImageComponent"),
        }
        stated = [name for name, letter in COMPONENTS.items() if {letter, name.upper()} & words]
        return stated[-1] if stated else "magnitude"

    @property
    def name(self) -> str:
        """What a message calls it. File names often hold the patient's."""
        if "PerFrameFunctionalGroupsSequence" in self.dataset:
            return f"frame {self.index + 1}"
        return f"instance {self.get('InstanceNumber')}"


@dataclass(frozen=True, eq=False)
class Stack:
    """Parallel slices of one series, echo, inversion time, image type and component."""

    frames: list[Frame]
    directions: Array  # of a row, then of a column

    @property
    def number(self) -> int:
        return int(self.frames[0].get_number("SeriesNumber", 0))

    @property
    def uid(self) -> str:
        return str(self.frames[0].get("SeriesInstanceUID"))

    @property
    def is_likely(self) -> bool:
        """Whether it could be an anatomical scan."""
        first = self.frames[0]
        return (
            len(self.frames) >= MIN_SLICES
            and first.component == "magnitude"
            and first.get("Modality") == "MR"
            and first.get("SamplesPerPixel") == 1
            and not LOCALISER.search(f"{first.get('SeriesDescription')} {first.get('ImageType')}")
        )

    def __str__(self) -> str:
        first = self.frames[0]
        size = f"{first.get('Columns')} x {first.get('Rows')} x {len(self.frames)}"
        times = {"TE": first.get_number("EchoTime", 0), "TI": first.get_number("InversionTime", 0)}
        details = [size, *(f"{name} {ms:g} ms" for name, ms in times.items() if ms)]
        details += [first.component] * (first.component != "magnitude")
        return f"{first.get('SeriesDescription') or 'no description'} ({', '.join(details)})"


def find_stack(path: Path, series: int | str | None, series_option: str) -> Stack:
    """Find the one series to measure in a directory, or the one that a file belongs to.

    `series` is a number or UID that chooses among several. Without it, InputError lists them as
    values of the option `series_option`.
    """
    stacks = _number_stacks(_group_frames(find_frames(path)))
    if not stacks:
        raise InputError(
            f"{path} is not an image, and holds no DICOM slices with a position. Give a DICOM "
            "directory or a NIfTI, MGZ, Analyze, NRRD or MetaImage file."
        )
    listed = stacks
    if series is not None:
        requested = str(series).strip()
        stacks = {k: s for k, s in stacks.items() if requested in (k, str(s.number), s.uid)}
    likely = {key: stack for key, stack in stacks.items() if stack.is_likely}
    # One file chooses its own echo or inversion time.
    named = {key: s for key, s in likely.items() if any(f.path == path for f in s.frames)}
    complete = {key: stack for key, stack in stacks.items() if len(stack.frames) >= MIN_SLICES}
    candidates = named or likely or complete or stacks
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    problem = f"holds {len(candidates)} series" if candidates else f"has no series {series}"
    choices = "".join(f"\n  {series_option} {k:<6} {s}" for k, s in (candidates or listed).items())
    raise InputError(f"{path} {problem}. Choose one:{choices}")


def find_frames(path: Path) -> list[Frame]:
    """Find the frames below a directory or DICOMDIR, or those of one file's series."""
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        return _read_files(path, (path if path.is_dir() else path.parent).rglob("*"))
    frames = _read_frames(path)
    if len(frames) != 1:
        return frames
    uid = frames[0].get("SeriesInstanceUID")
    return [
        f for f in _read_files(path, path.parent.iterdir()) if f.get("SeriesInstanceUID") == uid
    ]


def _read_files(source: Path, entries: Iterable[Path]) -> list[Frame]:
    files = sorted(itertools.islice(entries, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(
            f"{source} is among more than {MAX_FILES:,} files. Give the directory of one study."
        )
    return [*_read_frames(file) for file in files if file.is_file()]


def _read_frames(path: Path) -> list[Frame]:
    """Return no frames for a stray file. A damaged slice shows later, as a gap in its series."""
    try:
        with path.open("rb") as file:
            lacks_preamble = file.read(2) == b"\x08\x00"  # old archives leave out the preamble
        dataset = pydicom.dcmread(
            path, defer_size="16 KB", force=lacks_preamble, specific_tags=TAGS
        )
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        frame_count = len(dataset.get("PerFrameFunctionalGroupsSequence", ())) or 1
        frames = [Frame(path, dataset, index) for index in range(frame_count)]
        return [frame for frame in frames if _has_position(frame)]
    except MemoryError:
        raise
    except Exception:  # other files' bytes raise many unrelated types
        return []


def _has_position(frame: Frame) -> bool:
    sizes = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
    return all(
        np.isfinite(frame.get_numbers(key)).sum() == len(frame.get_numbers(key)) == size
        for key, size in sizes.items()
    )


def _get_value(dataset: Dataset, keyword: str | int) -> Any:
    with suppress(Exception):  # absent, or damaged, which raises any type on access
        return dataset[keyword].value
    return None


def _group_frames(frames: list[Frame]) -> list[Stack]:
    groups: dict[tuple[str, ...], list[Stack]] = {}
    for frame in frames:
        shared = ("SeriesInstanceUID", "Rows", "Columns", "ImageType", "EchoTime", "InversionTime")
        group = groups.setdefault((*(str(frame.get(key)) for key in shared), frame.component), [])
        directions = frame.get_numbers("ImageOrientationPatient")
        for stack in group:
            if np.abs(stack.directions - directions).max() < SAME_DIRECTION:
                stack.frames.append(frame)
                break
        else:
            group.append(Stack([frame], directions))
    return [*group for group in groups.values()]


def _number_stacks(stacks: list[Stack]) -> dict[str, Stack]:
    """Key the stacks by series number; as 5.1, 5.2 where several share one."""

    def get_sort_key(stack: Stack) -> tuple[Any, ...]:
        first = stack.frames[0]
        times = first.get_number("EchoTime", 0), first.get_number("InversionTime", 0)
        return stack.number, stack.uid, *times, list(COMPONENTS).index(first.component)

    total, seen = Counter(stack.number for stack in stacks), Counter[int]()
    numbered = {}
    for stack in sorted(stacks, key=get_sort_key):
        seen[stack.number] += 1
        part = f".{seen[stack.number]}" if total[stack.number] > 1 else ""
        numbered[f"{stack.number}{part}"] = stack
    return numbered
