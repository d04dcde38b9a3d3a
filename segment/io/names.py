"""File names: their image format, stem and BIDS entities."""

import re
from pathlib import Path

FORMATS = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".nii.bz2": "nifti",
    ".hdr": "analyze",
    ".hdr.gz": "analyze",
    ".img": "analyze",
    ".img.gz": "analyze",
    ".mgz": "mgh",
    ".mgh": "mgh",
    ".nrrd": "nrrd",
    ".nhdr": "nrrd",
    ".mha": "metaimage",
    ".mhd": "metaimage",
}
CONTRAST_SUFFIXES = {"t1": "T1w", "t2": "T2w", "pd": "PDw", "flair": "FLAIR"}
ANATOMICAL_SUFFIXES = (*CONTRAST_SUFFIXES.values(), "UNIT1", "PD", "PDT2", "T2starw", "MP2RAGE")


def get_extension(name: str) -> str:
    """Return the image extension in lower case, or "". DICOM files have no fixed one.

    >>> get_extension("a.b.NII.GZ"), get_extension("IM0001")
    ('.nii.gz', '')
    """
    lower = name.lower()
    return next((extension for extension in FORMATS if lower.endswith(extension)), "")


def get_format(path: Path) -> str:
    """Return the image format that a path implies: a value of FORMATS, or "dicom"."""
    return "dicom" if path.is_dir() else FORMATS.get(get_extension(path.name), "dicom")


def strip_extension(name: str) -> str:
    """Return a file's name without its image extension."""
    return name[: len(name) - len(get_extension(name))]


def get_default_stem(name: str) -> str:
    """Return a file's name without its extension and BIDS suffix.

    >>> get_default_stem("sub-01_run-2_T1w.nii.gz"), get_default_stem("left_side.mgz")
    ('sub-01_run-2', 'left_side')
    """
    start, _, suffix = strip_extension(name).rpartition("_")
    return start if start and suffix in ANATOMICAL_SUFFIXES else strip_extension(name) or "scan"


def parse_entities(name: str) -> dict[str, str]:
    """Return the entities and suffix of a BIDS name.

    >>> parse_entities("sub-01_run-2_T1w.nii.gz")
    {'sub': '01', 'run': '2', 'suffix': 'T1w'}
    """
    start = name.partition(".")[0]
    entities = dict(re.findall(r"(?:^|_)([a-z]+)-([^_]+)", start))
    return {**entities, "suffix": start.rpartition("_")[2]}


def format_input_label(role: str, result_name: str) -> str:
    """Return what messages call an input whose file name must stay out of the outputs.

    >>> format_input_label("image", "P01"), format_input_label("lesion_mask", "P01")
    ('P01', 'P01 (lesion_mask)')
    """
    return result_name if role == "image" else f"{result_name} ({role})"
