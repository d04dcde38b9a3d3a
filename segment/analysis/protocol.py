"""The one definition of a protocol: how a scan was acquired, and how it was measured.

Two results share a protocol exactly when their labels and their versions are equal. A cohort table
holds those in the columns `PROTOCOL_COLUMNS`, so tables and results are compared alike.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from segment.results import Result

PROTOCOL_COLUMNS = ("protocol", "version")
# The first word of DICOM's Manufacturer, and dcm2niix's spelling of the vendor.
MANUFACTURERS = {
    "siemens": "Siemens",
    "philips": "Philips",
    "ge": "GE",
    "gems": "GE",
    "general": "GE",
    "canon": "Canon",
    "toshiba": "Toshiba",
    "hitachi": "Hitachi",
    "bruker": "Bruker",
    "hyperfine": "Hyperfine",
    "uih": "UIH",
    "united": "UIH",
}
# The tags that a label spells out. Rounding absorbs the differences between headers of one
# sequence. All other tags enter the label as a digest.
TAG_FORMATS = {
    "Manufacturer": "{}",
    "ManufacturersModelName": "{}",
    "MagneticFieldStrength": "{:.2g}T",
    "RepetitionTime": "TR={:.2g}s",
    "EchoTime": "TE={:.2g}s",
    "InversionTime": "TI={:.2g}s",
    "FlipAngle": "flip={:.0f}",
}
GRID_KEYS = ("contrast", "voxel_mm", "shape")
DIGEST_LENGTH = 6  # hexadecimal digits: two of 100 protocols collide with probability 3e-4
_SPELLED_OUT = ("contrast", "voxel_mm", *TAG_FORMATS)


def get_protocol_label(result: Result) -> str:
    """Get the text that results share if they were acquired and measured the same way.

    Parameters
    ----------
    result : Result

    Returns
    -------
    str
        `format_protocol` of the acquisition, then each setting that is not the default, as in
        ``t1 1x1x1mm Siemens Prisma 3T mask=supplied``. The version is not part of it.
    """
    return " ".join([format_protocol(result.protocol), *_get_settings(result).values()])


def format_protocol(protocol: Mapping[str, Any]) -> str:
    """Format the acquisition alone, without the settings of the measurement.

    Parameters
    ----------
    protocol : mapping
        `Result.protocol`: "contrast", "voxel_mm" and any scanner tags.

    Examples
    --------
    >>> grid = {"contrast": "t1", "voxel_mm": [1.2, 0.98, 1]}
    >>> format_protocol(grid | {"Manufacturer": "SIEMENS", "MagneticFieldStrength": 3})
    't1 1x1x1.2mm Siemens 3T'
    """
    acquisition = _get_acquisition(protocol)
    words = [acquisition.pop(key) for key in _SPELLED_OUT if key in acquisition]
    if acquisition:
        digest = hashlib.sha256(repr(sorted(acquisition.items())).encode()).hexdigest()
        words.append(f"tags={digest[:DIGEST_LENGTH]}")
    return " ".join(words)


def list_protocol_differences(a: Result, b: Result) -> list[str]:
    """List each tag or setting that differs, or that only one of the results records.

    Parameters
    ----------
    a, b : Result

    Returns
    -------
    list of str
        Such as ``EchoTime (TE=0.003s against TE=0.004s)``. Empty for one protocol.
    """
    first, second = (
        {**_get_acquisition(result.protocol), **_get_settings(result), "version": result.version}
        for result in (a, b)
    )
    return [
        f"{key} ({first.get(key, 'none')} against {second.get(key, 'none')})"
        for key in first | second
        if first.get(key) != second.get(key)
    ]


def _get_acquisition(protocol: Mapping[str, Any]) -> dict[str, str]:
    voxel_size = "x".join(f"{round(mm, 1):g}" for mm in sorted(protocol["voxel_mm"]))
    tags = {
        key: _normalise_tag(key, value)
        for key, value in protocol.items()
        if key not in GRID_KEYS and value not in (None, "")
    }
    return {"contrast": protocol["contrast"], "voxel_mm": f"{voxel_size}mm", **tags}


def _normalise_tag(key: str, value: Any) -> str:
    """Remove the differences in spelling between DICOM and its converters."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return TAG_FORMATS.get(key, "{:.2g}").format(value)
    words = re.findall(r"[^\W_]+(?:[.+-][^\W_]*)*", str(value))
    text = " ".join(words)
    if key == "Manufacturer" and words:
        return MANUFACTURERS.get(words[0].casefold(), text)
    return text if key in TAG_FORMATS else text.casefold()


def _get_settings(result: Result) -> dict[str, str]:
    """Get the settings that change the volumes, where they are not the default."""
    settings = {}
    if (mask_source := result.settings.get("mask_source", "automatic")) != "automatic":
        settings["mask_source"] = f"mask={mask_source}"
    if "lesion_mask" in result.inputs:
        settings["lesion_mask"] = "lesions=supplied"
    if intensities := result.settings.get("intensities"):
        means = "/".join(f"{intensities[tissue]:.2f}" for tissue in sorted(intensities))
        settings["intensities"] = f"pooled={means}"
    if result.settings.get("longitudinal"):
        settings["longitudinal"] = "longitudinal"
    return settings
