"""Scanner tags from the JSON sidecars that BIDS keeps beside and above an image."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from segment.io.documents import read_json
from segment.io.names import parse_entities, strip_extension
from segment.results import ScannerTags

# Only these are copied from a header, so that nothing about the participant is.
TEXT_TAGS = (
    "Manufacturer",
    "ManufacturersModelName",
    "SoftwareVersions",
    "MRAcquisitionType",
    "ReceiveCoilName",
    "DeviceHash",
    "ContrastBolusIngredient",
)
TIME_TAGS = ("RepetitionTime", "EchoTime", "InversionTime")  # seconds
NUMBER_TAGS = ("MagneticFieldStrength", "FlipAngle", "SliceThickness", *TIME_TAGS)
BIDS_DEPTH = 4  # dataset, subject, session, anat
# What headers and `ce-` labels say, in letters only, if no contrast agent was given.
NO_CONTRAST_AGENT = re.compile(r"|none|na|false|native?|(no|non|pre|without)(contrast|gad\w*|gd)?")
# Eight hexadecimal digits tell a study's scanners apart.
DEVICE_HASH_LENGTH = 8

type JsonLister = Callable[[Path], Iterable[Path]]


def list_sidecars(image: Path, list_json_files: JsonLister | None = None) -> list[Path]:
    """List the JSON files that apply to an image under BIDS inheritance, the most specific last.

    `list_json_files(directory)` replaces `directory.glob("*.json")`, so that a caller with many
    images can cache the listings.
    """
    own = image.with_name(strip_extension(image.name) + ".json")
    entities = parse_entities(image.name)
    parents = image.absolute().parents[:BIDS_DEPTH] if "sub" in entities else ()
    depth = next(
        (i for i, d in enumerate(parents) if (d / "dataset_description.json").exists()), -1
    )
    inherited = [
        file
        for directory in reversed(parents[: depth + 1])
        for file in sorted(
            list_json_files(directory) if list_json_files else directory.glob("*.json"),
            key=lambda file: len(file.name),
        )
        if parse_entities(file.name).items() <= entities.items() and file != own.absolute()
    ]
    return [*inherited, own] if own.is_file() or own.is_symlink() else inherited


def read_sidecar_tags(image: Path, sidecars: Iterable[Path]) -> ScannerTags:
    """Read an image's scanner tags from its `sidecars`, and from the `ce-` entity of its name."""
    metadata = {key: value for file in sidecars for key, value in read_json(file).items()}
    entities = parse_entities(image.name)
    if "sub" in entities and _names_contrast_agent(entities.get("ce")):
        metadata["ContrastBolusAgent"] = entities["ce"]
    return select_scanner_tags(metadata)


def select_scanner_tags(metadata: Mapping[str, Any]) -> ScannerTags:
    """Select the scanner tags from BIDS metadata.

    Numbers are rounded to the five digits on which DICOM and its conversions agree. The serial
    number is kept only as a digest, and a contrast agent's free-text name not at all.

    >>> select_scanner_tags({"EchoTime": 0.00229999, "PatientName": "Doe", "FlipAngle": "8"})
    {'FlipAngle': 8.0, 'EchoTime': 0.0023}
    """
    metadata = {"ReceiveCoilName": metadata.get("CoilString", ""), **metadata}  # GE and Philips
    tags: dict[str, Any] = {
        key: value for key in TEXT_TAGS if isinstance(value := metadata.get(key), str) and value
    }
    for key in NUMBER_TAGS:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(metadata[key])):  # some converters write it as text
                tags[key] = float(f"{number:.5g}")
    if isinstance(is_corrected := metadata.get("NonlinearGradientCorrection"), bool):
        tags["NonlinearGradientCorrection"] = is_corrected
    if serial := "".join(filter(str.isalnum, str(metadata.get("DeviceSerialNumber") or ""))):
        tags["DeviceHash"] = hashlib.sha256(serial.encode()).hexdigest()[:DEVICE_HASH_LENGTH]
    if not _names_contrast_agent(tags.get("ContrastBolusIngredient")):
        tags.pop("ContrastBolusIngredient", None)
        if _names_contrast_agent(metadata.get("ContrastBolusAgent")):
            tags["ContrastBolusIngredient"] = "UNKNOWN"
    return cast(ScannerTags, tags)


def _names_contrast_agent(value: object) -> bool:
    letters = "".join(filter(str.isalpha, str(value).lower()))
    return not NO_CONTRAST_AGENT.fullmatch(letters)
