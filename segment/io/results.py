"""The files of one result: their names, writing them as a set, and reading them back."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segment.errors import Flag, InputError
from segment.image.volume import Volume
from segment.io import names
from segment.io.atomic import check_writable, raise_if_overwriting, stage_files, write_text
from segment.io.documents import read_json
from segment.io.image import compute_file_checksum
from segment.io.result_json import RESULT_FORMAT, pack_result, parse_result
from segment.io.sidecar import select_scanner_tags
from segment.io.tables import write_tsv
from segment.results import (
    BOXES,
    COMPARTMENTS,
    CSF_SPACES,
    LOBES,
    STRUCTURE_LABELS,
    Acquisition,
    Images,
    InputRecord,
    MniImages,
    Result,
)
from segment.threads import map_in_threads
lazy from segment.io.images import read_image
lazy from segment.io.nifti import write_image
lazy from segment.io.nifti_geometry import MNI_CODE, build_geometry

Writer = Callable[[Path], object]
InputFiles = Mapping[str, Sequence[Path]]

# A file's name is the result's stem followed by one of these suffixes.
RESULT = "_volumes.json"
TABLE = "_volumes.tsv"
MEASURES = "_measures.tsv"
MASK = "_desc-icv_mask.nii.gz"
REPORT = "_report.html"
THUMBNAIL = "_thumbnail.jpg"  # for the report of a cohort
NORMS = "_norms.tsv"
FRACTIONS = {tissue: f"_label-{tissue.upper()}_probseg.nii.gz" for tissue in ("csf", "gm", "wm")}
WMH = "_label-WMH_probseg.nii.gz"
LABELS = {  # by field of `Images`: the suffix without its extension, and the name of each label
    "tissues": ("_dseg", {1: "GM", 2: "WM", 3: "CSF"}),
    "boxes": ("_seg-boxes_dseg", dict(enumerate(BOXES, 1))),
    "compartments": ("_seg-compartments_dseg", dict(enumerate(COMPARTMENTS, 1))),
    "structures": ("_seg-structures_dseg", {i: name for name, i in STRUCTURE_LABELS.items()}),
    "lobes": ("_seg-lobes_dseg", dict(enumerate(LOBES, 1))),
    "csf_spaces": ("_seg-csfspaces_dseg", dict(enumerate(CSF_SPACES, 1))),
}
CONVERTED = {c: f"_desc-converted_{suffix}" for c, suffix in names.CONTRAST_SUFFIXES.items()}
MNI_SPACE = "MNI152NLin2009aSym"
MNI_FRACTIONS = {tissue: f"_space-{MNI_SPACE}{suffix}" for tissue, suffix in FRACTIONS.items()}
MNI_MODULATED = {
    t: s.replace("_probseg", "_desc-modulated_probseg") for t, s in MNI_FRACTIONS.items()
}
MNI_SCANS = {
    contrast: f"_space-{MNI_SPACE}_desc-preproc_{suffix}.nii.gz"
    for contrast, suffix in names.CONTRAST_SUFFIXES.items()
}
SCAN_TO_MNI = f"_from-scan_to-{MNI_SPACE}_mode-image_xfm.nii.gz"
MNI_TO_SCAN = f"_from-{MNI_SPACE}_to-scan_mode-image_xfm.nii.gz"
RESULT_SUFFIXES = (
    *(
        *MNI_FRACTIONS.values(),
        *MNI_MODULATED.values(),
        *MNI_SCANS.values(),
        SCAN_TO_MNI,
        MNI_TO_SCAN,
    ),
    *(RESULT, TABLE, MEASURES, MASK, REPORT, THUMBNAIL, NORMS, *FRACTIONS.values(), WMH),
    *(suffix + extension for suffix, _ in LABELS.values() for extension in (".nii.gz", ".tsv")),
    *(suffix + extension for suffix in CONVERTED.values() for extension in (".nii.gz", ".json")),
)

# Rounded down, so that a full voxel never reads as more than 1.
FRACTION_SCALE = float(np.nextafter(np.float32(1 / 255), np.float32(0)))
MAX_STRIPPED_RATIO = 1.2  # non-zero voxels per intracranial voxel; a whole head has two or more
MAX_STEM_BYTES = 200  # file systems allow 255 in a name; the rest is for the longest suffix


def write_result(
    result: Result,
    directory: str | Path,
    *,
    maps: bool = True,
    converted: bool = True,
    overwrite: bool = False,
    extras: Mapping[str, Writer] | None = None,
) -> list[Path]:
    """Write a result's files, atomically replacing any earlier ones with its stem.

    Parameters
    ----------
    result
        Its name is the stem of the files.
    directory
        The output directory.
    maps
        Whether to write tissue fractions and label images. The mask, and any images in MNI
        space, are always written.
    converted
        Whether to write a scan that was not NIfTI as NIfTI. That file includes the face.
    overwrite
        Whether to replace another scan's result, or an edited mask. An input is never replaced.
    extras
        Further files of the set, such as the report: by suffix, a function that writes to a path.

    Returns
    -------
    The paths of the files, the JSON file first.
    """
    directory, stem = Path(directory), result.name
    writers: dict[str, Writer] = {
        TABLE: partial(write_tsv, columns=result.columns()),
        MEASURES: partial(write_tsv, columns=result.tabulate_measures()),
        **_build_image_writers(result, maps, converted),
        **(extras or {}),
    }
    check_destination(
        directory,
        stem,
        result.inputs,
        input_files=result.input_files,
        overwrite=overwrite,
        suffixes=(RESULT, *writers),
    )
    suffixes = dict.fromkeys((*RESULT_SUFFIXES, *writers))
    input_paths = _list_input_paths(result.inputs, result.input_files)
    kept = {suffix for suffix in suffixes if _is_among(directory / (stem + suffix), input_paths)}
    mask_sha256 = None
    if result.images is None and _has_same_volumes(result, stored := _read_stored(directory, stem)):
        kept |= suffixes.keys() - {RESULT, *writers}  # still valid, and cannot be rebuilt
        mask_sha256 = stored.get("mask_sha256")
    with stage_files(directory, stem, [stem + s for s in suffixes if s not in kept]) as staging:
        pending = [suffix for suffix in writers if suffix not in kept]
        map_in_threads(lambda suffix: writers[suffix](staging / (stem + suffix)), pending)
        if MASK in pending:
            mask_sha256 = compute_file_checksum(staging / (stem + MASK))
        RESULT_FORMAT.write(staging / (stem + RESULT), pack_result(result, mask_sha256))
    return [directory / (stem + suffix) for suffix in (RESULT, *writers)]


def rename_result[R: Result](result: R, name: str) -> R:
    """Return the result under another name, without the paths and file names of its inputs."""
    flags, inputs = result.flags, {}
    for role, record in result.inputs.items():
        inputs[role] = record | {"path": None}
        if path := record.get("path"):
            label = names.format_input_label(role, name)
            flags = tuple(Flag(f.code, f.message.replace(Path(path).name, label)) for f in flags)
    input_files = {
        role: tuple(_list_input_paths(result.inputs, result.input_files, role)) for role in inputs
    }
    return replace(result, name=name, inputs=inputs, flags=flags, input_files=input_files)


def check_destination(
    directory: Path,
    stem: str,
    inputs: Mapping[str, InputRecord],
    *,
    input_files: InputFiles | None = None,
    overwrite: bool,
    suffixes: tuple[str, ...] = (RESULT, TABLE, MEASURES, MASK),
) -> None:
    """Raise InputError if writing a result would fail, or would destroy a file that is not its own.

    `inputs` and `input_files` are as in `Result`, and `suffixes` are those of the files to write.
    """
    check_stem(stem)
    check_writable(directory)
    paths = {suffix: directory / (stem + suffix) for suffix in (*RESULT_SUFFIXES, *suffixes)}
    input_paths = _list_input_paths(inputs, input_files or {})
    if _is_among(paths[MASK], _list_input_paths(inputs, input_files or {}, "mask")):
        suffixes = tuple(s for s in suffixes if s != MASK)  # a mask that is passed back stays
    raise_if_overwriting([paths[suffix] for suffix in suffixes], input_paths)
    if overwrite:
        return
    remedy = "Choose another directory or --name, or replace it with --overwrite."
    stored_inputs = _read_stored(directory, stem).get("inputs")
    if not paths[RESULT].exists():
        for path in paths.values():
            if path.exists() and not _is_among(path, input_paths):
                raise InputError(f"{path} exists and belongs to no result of segment. {remedy}")
    elif _get_scan_checksum(stored_inputs) != _get_scan_checksum(inputs):
        raise InputError(f"{paths[RESULT]} is the result of another input. {remedy}")
    elif MASK in suffixes and is_mask_edited(directory, stem):
        raise InputError(
            f"{paths[MASK]} has been edited and would be lost. Use it with --mask, "
            "or replace it with --overwrite."
        )


def check_stem(stem: str) -> None:
    """Raise InputError if `stem` cannot start the names of a result's files."""
    if len(os.fsencode(stem)) > MAX_STEM_BYTES or not stem.strip() or set(stem) & set("/\\\0\n\r"):
        raise InputError(
            f"{stem!r} cannot start a file name. Give --name a name of up to {MAX_STEM_BYTES} "
            "letters with no slashes."
        )


def is_mask_edited(directory: Path, stem: str) -> bool:
    """Return whether the mask beside a result differs from the one that was written with it."""
    mask, stored = directory / (stem + MASK), _read_stored(directory, stem)
    return (
        "mask_sha256" in stored
        and mask.is_file()
        and stored["mask_sha256"] != compute_file_checksum(mask)
    )


def find_result(path: str | Path) -> Path:
    """Return a result's JSON file, from that file, a table of it, or a directory that holds one."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        suffix = next((s for s in (TABLE, MEASURES) if path.name.endswith(s)), None)
        return path.with_name(path.name.removesuffix(suffix) + RESULT) if suffix else path
    candidates = sorted(path.glob("*" + RESULT)) or sorted(
        file
        for file in path.rglob("*" + RESULT)
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not candidates:
        raise InputError(f"{path} holds no *{RESULT} file. Give an output of segment run.")
    if len(candidates) > 1:
        raise InputError(
            f"{path} holds {len(candidates)} results. Name one, such as {candidates[0]}."
        )
    return candidates[0]


def read_result(path: str | Path, maps: bool = False) -> Result:
    """Read a result of any format version.

    Parameters
    ----------
    path
        Anything that `find_result` takes.
    maps
        Whether to read its images, if they were saved. The scan among them is all NaN if its path
        was not recorded, or if its file has moved or changed.
    """
    path = find_result(path)
    result = parse_result(path)
    return replace(result, images=_read_images(path, result)) if maps else result


def require_images(result: Result) -> Images:
    """Return a result's images, or raise InputError if it was saved or read without them."""
    if result.images is None:
        raise InputError(f"{result.name} has no maps. Measure it again, and save it with maps.")
    return result.images


def _build_image_writers(result: Result, maps: bool, converted: bool) -> dict[str, Writer]:
    if (images := result.images) is None:
        return {}
    record: Mapping[str, Any] = result.inputs.get("image", {})
    write = partial(write_image, geometry=record.get("geometry"))
    writers: dict[str, Writer] = {MASK: partial(write, images.cavity)}
    contrast = result.protocol["contrast"].partition("+")[0]  # the first is the scan's own
    if images.mni is not None:
        writers |= _build_mni_writers(images.mni, contrast)
    has_scan = any(images.scan.data.strides)  # the NaN placeholder is a broadcast scalar
    if converted and has_scan and record.get("format", "memory") not in ("nifti", "memory"):
        suffix = CONVERTED[contrast]
        writers[suffix + ".nii.gz"] = partial(write, images.scan)
        writers[suffix + ".json"] = partial(_write_sidecar, images, result.protocol)
    if not maps:
        return writers
    fractions = {FRACTIONS[tissue]: images.fractions[tissue] for tissue in FRACTIONS}
    for suffix, fraction in {**fractions, WMH: images.wmh}.items():
        if fraction is not None:
            writers[suffix] = partial(write, fraction, scale=FRACTION_SCALE)
    for field, (suffix, label_names) in LABELS.items():
        if (labels := getattr(images, field)) is not None:
            indices = sorted(label_names)
            table = {"index": indices, "name": [label_names[index] for index in indices]}
            writers[suffix + ".nii.gz"] = partial(write, labels)
            writers[suffix + ".tsv"] = partial(write_tsv, columns=table)
    return writers


def _build_mni_writers(mni: MniImages, contrast: str) -> dict[str, Writer]:
    def convert_to_itk(field: Volume) -> Volume:  # LPS vectors, along the fifth axis
        return field.with_data((field.data * [-1, -1, 1]).astype(np.float32)[:, :, :, None])

    volumes = {
        **{MNI_FRACTIONS[tissue]: volume for tissue, volume in mni.fractions.items()},
        **{MNI_MODULATED[tissue]: volume for tissue, volume in mni.modulated.items()},
        MNI_SCANS[contrast]: mni.scan,
    }
    return {
        SCAN_TO_MNI: partial(write_image, convert_to_itk(mni.scan_to_mni)),
        MNI_TO_SCAN: partial(write_image, convert_to_itk(mni.mni_to_scan)),
        **{
            suffix: partial(write_image, volume, geometry=build_geometry(volume.affine, MNI_CODE))
            for suffix, volume in volumes.items()
        },
    }


def _read_images(path: Path, result: Result) -> Images | None:
    prefix = str(path).removesuffix(RESULT)
    suffixes = {"cavity": MASK, **FRACTIONS, "wmh": WMH}
    suffixes |= {field: suffix + ".nii.gz" for field, (suffix, _) in LABELS.items()}
    paths = {key: p for key, suffix in suffixes.items() if (p := Path(prefix + suffix)).is_file()}
    if not paths.keys() >= {"cavity", *FRACTIONS, "tissues", "boxes", "compartments"}:
        return None
    volumes = {
        key: image.volume
        for key, image in zip(paths, map_in_threads(read_image, paths.values()), strict=True)
    }
    grid, mask = volumes["tissues"], volumes["cavity"]
    mask = mask.with_data((mask.data > 0).view(np.uint8))
    for key in volumes.keys() & {*FRACTIONS, "wmh"}:
        volumes[key] = grid.with_data(np.rint(volumes[key].data * 255).astype(np.uint8))
    maps: dict[str, Any] = {key: volumes[key] for key in (*LABELS, "wmh") if key in volumes}
    return Images(
        scan=_read_scan(prefix, result) or grid.with_data(np.broadcast_to(np.nan, grid.shape)),
        cavity=mask if mask.has_same_grid(grid) else mask.resample(grid),
        fractions={tissue: volumes[tissue] for tissue in FRACTIONS},
        **maps,
    )


def _read_scan(prefix: str, result: Result) -> Volume | None:
    record = result.inputs.get("image")
    with suppress(InputError):
        for suffix in CONVERTED.values():
            if (converted := Path(f"{prefix}{suffix}.nii.gz")).is_file():
                return read_image(converted).volume
        if record and (path := record["path"]):
            image = read_image(path)
            return image.volume if image.checksum == record["sha256"] else None
    return None


def _write_sidecar(images: Images, protocol: Acquisition, path: Path) -> None:
    """Write the sidecar of a converted scan, whose tags give it the protocol of its source."""
    ratio = np.count_nonzero(images.scan.data) / np.count_nonzero(images.cavity.data)
    content = {"SkullStripped": bool(ratio < MAX_STRIPPED_RATIO), **select_scanner_tags(protocol)}
    write_text(path, json.dumps(content, indent=2) + "\n")


def _read_stored(directory: Path, stem: str) -> dict[str, Any]:
    """Read the JSON object of an earlier result; empty if there is none that can be read."""
    with suppress(InputError):
        return read_json(directory / (stem + RESULT))
    return {}


def _has_same_volumes(result: Result, stored: dict[str, Any]) -> bool:
    volume_ml = np.array(stored.get("volume_ml", []), float)
    return np.array_equal(volume_ml, result.volume_ml, equal_nan=True)


def _get_scan_checksum(inputs: Any) -> object:
    return inputs.get("image", {}).get("sha256") if isinstance(inputs, dict) else "unreadable"


def _list_input_paths(
    inputs: Mapping[str, InputRecord], input_files: InputFiles, role: str | None = None
) -> list[Path]:
    """List the files that were read for `role`, or for every role."""
    recorded = [(key, Path(path)) for key, r in inputs.items() if (path := r.get("path"))]
    read = [(key, path) for key, paths in input_files.items() for path in paths]
    return [path for key, path in recorded + read if role in (None, key)]


def _is_among(file: Path, paths: Sequence[Path]) -> bool:
    return file.exists() and any(path.exists() and path.samefile(file) for path in paths)
