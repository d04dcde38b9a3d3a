"""The data of the slice viewer: one defaced volume, which `viewer.js` slices in three planes."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from segment.image.volume import Array, Volume
from segment.io.results import require_images
from segment.report import style
from segment.report.chart import to_json_numbers
from segment.report.display import DisplayVolume, build_display_volume
from segment.report.montage import TISSUE_LABELS, VIEWS
from segment.report.page import encode_jpeg, to_jpeg_url
from segment.results import SCHEMES, STRUCTURE_LABELS, Result

MIN_SPACING_MM, MIN_SPACING_INCREASE = 1.0, 1.1
JPEG_QUALITIES = (80, 65)  # tried in turn; below these, block artefacts are visible when zoomed
MAX_VOXEL_BYTES = 1_550_000  # after base64: leaves room for pictures and tables within 2 MB
# Large built-in regions are stored at about this spacing, which takes an eighth of the time.
COARSE_SPACING_MM = 2.0
COARSE_SCHEMES = ("lobes", "csf_spaces", "compartments", "boxes")  # also fields of `Images`
SCHEME_TITLES = {
    "lobes": "Lobes",
    "csf_spaces": "CSF spaces",
    "compartments": "Compartments",
    "totals": "Totals",
    "boxes": "Boxes",
    "custom": "Custom regions",
}

# Tissue and structure boundaries mostly coincide, so one byte holds both and compresses to little
# more than either: class + CLASS_COUNT * structure. Class 0 is outside the mask, and the
# TISSUE_LABELS follow.
OTHER_CLASS, LESION_CLASS, FACE_CLASS, CLASS_COUNT = 4, 5, 6, 7
LESION_THRESHOLD = 128  # of 255: half a voxel

# FreeSurfer's colours, which readers of segmentations know; white matter is darkened to be seen.
STRUCTURE_COLOURS = {
    "hippocampus": "#dcd814",
    "amygdala": "#67ffff",
    "thalamus": "#00a014",
    "caudate": "#7abadc",
    "putamen": "#ec0db0",
    "pallidum": "#0c30ff",
    "accumbens": "#ffa500",
    "ventral_diencephalon": "#a52a2a",
    "cerebral_cortex": "#cd3e4e",
    "cerebral_white_matter": "#d0d0d0",
    "cerebellum_cortex": "#e69422",
    "cerebellum_white_matter": "#dcf8a4",
    "temporal_horn": "#c43afa",
    "lateral_ventricle": "#781286",
    "third_ventricle": "#ccb68e",
    "fourth_ventricle": "#2acca4",
    "brainstem": "#779fb0",
    "outer_csf": "#3c6ea0",
}


@dataclass(frozen=True)
class Layer:
    """An overlay. Its label at a voxel is `lookup[value]`, or the value itself without `lookup`."""

    title: str
    volume: str  # a key of the viewer's "volumes"
    names: Sequence[str]  # of the labels, numbered from 1
    colours: Sequence[str]
    lookup: Sequence[int] | None = None


def build_viewer(result: Result) -> tuple[DisplayVolume, dict[str, Any]]:
    """Encode a result's images at the finest spacing that fits in MAX_VOXEL_BYTES.

    Returns
    -------
    display
        The volume that was encoded, from which the report's other pictures are drawn.
    data
        The JSON document that `viewer.js` reads.
    """
    display, scan, volumes = _encode_within_budget(result)
    views = [
        vars(view)
        | {"size_mm": view.get_size_mm(display), "index": view.get_initial_index(display)}
        for view in VIEWS
    ]
    return display, {
        "shape": display.mask.shape,
        "spacing_mm": to_json_numbers(display.spacing_mm),
        "outline_colour": style.OUTLINE_COLOUR,
        "scan": scan,
        "volumes": volumes,
        "layers": {key: vars(layer) for key, layer in _build_layers(result, display).items()},
        "views": views,
    }


def _encode_within_budget(result: Result) -> tuple[DisplayVolume, dict[str, Any], dict[str, Any]]:
    spacing_mm = MIN_SPACING_MM
    while True:
        display = build_display_volume(result, spacing_mm)
        volumes = _encode_label_volumes(result, display)
        for quality in JPEG_QUALITIES:
            scan = _encode_scan(display.intensity, quality)
            size = len(scan["url"]) + sum(len(volume["data"]) for volume in volumes.values())
            if size <= MAX_VOXEL_BYTES:
                return display, scan, volumes
        # The compressed size falls at least as fast as the square of the spacing rises.
        spacing_mm *= max(math.sqrt(size / MAX_VOXEL_BYTES), MIN_SPACING_INCREASE)


def _encode_scan(intensity: Array, quality: int) -> dict[str, Any]:
    """Tile the axial slices into one JPEG, row by row."""
    slice_count, height, width = intensity.shape
    column_count = math.isqrt(slice_count)
    padded = np.pad(intensity, [(0, -slice_count % column_count), (0, 0), (0, 0)])
    tiles = padded.reshape(-1, column_count, height, width).swapaxes(1, 2)
    mosaic = Image.fromarray(tiles.reshape(-1, column_count * width))
    return {"url": to_jpeg_url(encode_jpeg(mosaic, quality)), "column_count": column_count}


def _encode_label_volumes(result: Result, display: DisplayVolume) -> dict[str, dict[str, Any]]:
    images = require_images(result)
    volumes = {"anatomy": _encode_labels(_combine_anatomy(result, display), 1)}
    stride = max(round(COARSE_SPACING_MM / display.spacing_mm.max()), 1)
    for scheme in COARSE_SCHEMES:
        if (volume := getattr(images, scheme)) is not None:
            labels = display.extract(volume, stride) * display.mask[::stride, ::stride, ::stride]
            volumes[scheme] = _encode_labels(labels.astype(np.uint8), stride)
    if images.custom is not None:
        volumes["custom"] = _encode_labels(_renumber_custom(result, images.custom, display), 1)
    return volumes


def _encode_labels(labels: Array, stride: int) -> dict[str, Any]:
    """Deflate the labels. Each row is XORed with the previous one, which leaves mostly zeros."""
    differences = labels.copy()
    differences[:, 1:] ^= labels[:, :-1]
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)  # as small as the default, and 6x as fast
    content = compressor.compress(differences) + compressor.flush()
    return {
        "shape": labels.shape,
        "stride": stride,
        "item_size": labels.itemsize,
        "data": base64.b64encode(content).decode(),
    }


def _combine_anatomy(result: Result, display: DisplayVolume) -> Array:
    images = require_images(result)
    codes = display.tissues + (display.tissues == 0) * np.uint8(OTHER_CLASS)
    if images.wmh is not None:
        codes[display.extract(images.wmh) >= LESION_THRESHOLD] = LESION_CLASS
    if images.structures is not None:
        offsets = bytearray(256)
        for number, label in enumerate(STRUCTURE_LABELS.values(), 1):
            offsets[label] = number * CLASS_COUNT
        structures = display.extract(images.structures).astype(np.uint8, copy=False)
        codes += np.frombuffer(structures.tobytes().translate(offsets), np.uint8).reshape(
            codes.shape
        )
    return codes * display.mask + display.face_leak * np.uint8(FACE_CLASS)


def _renumber_custom(result: Result, custom: Volume, display: DisplayVolume) -> Array:
    """Number the custom regions from 1 in the order of `result.regions`."""
    labels = np.array([r.label_index for r in result.regions if r.scheme == "custom"], np.int64)
    numbers = np.zeros(display.mask.shape, np.uint8 if len(labels) < 256 else "<u2")
    if len(labels):
        order, values = np.argsort(labels), display.extract(custom)[display.mask]
        index = order[np.searchsorted(labels[order], values).clip(max=len(labels) - 1)]
        numbers[display.mask] = np.where(labels[index] == values, index + 1, 0)
    return numbers


def _build_layers(result: Result, display: DisplayVolume) -> dict[str, Layer]:
    images, layers = require_images(result), {}
    structures, classes = np.divmod(np.arange(256), CLASS_COUNT)
    if images.structures is not None:
        names = [style.format_label(name) for name in STRUCTURE_LABELS]
        colours = [
            STRUCTURE_COLOURS[name.removesuffix("_left").removesuffix("_right")]
            for name in STRUCTURE_LABELS
        ]
        layers["structures"] = Layer("Structures", "anatomy", names, colours, structures.tolist())
    names = [style.TISSUE_NAMES[tissue] for tissue in TISSUE_LABELS]
    colours = [style.TISSUE_COLOURS[tissue] for tissue in TISSUE_LABELS]
    names += ["Lesion" * (images.wmh is not None), "Face, blanked" * bool(display.face_leak.any())]
    colours += [style.LESION_COLOUR, style.GREY]
    layers["tissues"] = Layer("Tissues", "anatomy", names, colours, classes.tolist())
    if images.wmh is not None:
        is_lesion = (classes == LESION_CLASS).astype(int).tolist()
        layers["wmh"] = Layer("Lesions", "anatomy", ["Lesion"], [style.LESION_COLOUR], is_lesion)
    for scheme in (*COARSE_SCHEMES, "custom"):
        if getattr(images, scheme) is not None:
            if scheme == "custom":
                names = [region.name for region in result.regions if region.scheme == scheme]
            else:
                names = [style.format_label(name) for name in SCHEMES[scheme]]
            colours = [style.compute_label_colour(i) for i in range(len(names))]
            layers[scheme] = Layer(SCHEME_TITLES[scheme], scheme, names, colours)
    return layers
