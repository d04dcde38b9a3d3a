"""Static pictures of a scan: three orthogonal slices, and the plane of each index."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from segment.image.volume import Array, Volume, apply_affine
from segment.report import style
from segment.report.display import DisplayVolume, build_display_volume
from segment.report.page import encode_jpeg, to_jpeg_url
from segment.results import IndexDrawing, Result

THUMBNAIL_PIXELS_PER_MM = 0.8
TISSUE_LABELS = ("gm", "wm", "csf", "other")  # numbered from 1, as in `Images.tissues`
PLANE_PIXEL_MM = 0.75
PLANE_HALF_WIDTH_MM = 125.0  # contains any head


@dataclass(frozen=True)
class View:
    """An orthogonal view, in neurological convention: the participant's left is on the left."""

    name: str
    axes: tuple[int, int, int]  # of a `DisplayVolume`: through the picture, up it, and across it
    orientation_labels: str  # at the left, right, top and bottom of the picture
    directions: tuple[str, str]  # of decreasing and increasing slice index
    initial_mm: float  # offset from the centre of the mask of a slice through the ventricles

    def get_initial_index(self, display: DisplayVolume) -> int:
        axis = self.axes[0]
        slice_count = display.mask.shape[axis]
        offset = np.clip(self.initial_mm / display.spacing_mm[axis] / slice_count, -0.2, 0.2)
        return round((slice_count - 1) * (0.5 + float(offset)))  # the clip keeps it inside a slab

    def get_size_mm(self, display: DisplayVolume) -> tuple[float, float]:
        """Return the width and height of a slice."""
        size_mm = display.mask.shape * display.spacing_mm
        return float(size_mm[self.axes[2]]), float(size_mm[self.axes[1]])


VIEWS = (
    View("Axial", (0, 1, 2), "LRAP", ("inferior", "superior"), 14),
    View("Coronal", (1, 0, 2), "LRSI", ("posterior", "anterior"), 4),
    View("Sagittal", (2, 0, 1), "PASI", ("left", "right"), -8),
)


@dataclass(frozen=True)
class PlanePicture:
    """An oblique slice. In `lines_mm`, x runs right and y down from its top left corner."""

    url: str
    size_mm: tuple[float, float]
    lines_mm: list[list[float]]  # each (x0, y0, x1, y1)
    orientation_labels: str  # at the left and right of the picture


def draw_montage(
    display: DisplayVolume,
    pixels_per_mm: float,
    opacity: float = style.OVERLAY_OPACITY,
    background: int = 0,
) -> Image.Image:
    """Draw the initial slice of each view side by side, with the mask outlined.

    Parameters
    ----------
    display
        The scan.
    pixels_per_mm
        The resolution of the picture.
    opacity
        Of the tissue colours, from 0 to 1.
    background
        The grey level, from 0 to 255, of all that is not displayed.
    """
    tiles = [_draw_tile(display, v, pixels_per_mm, opacity, background) for v in VIEWS]
    size = sum(tile.width for tile in tiles), max(tile.height for tile in tiles)
    montage, left = Image.new("RGB", size, (background,) * 3), 0
    for tile in tiles:
        montage.paste(tile, (left, (montage.height - tile.height) // 2))
        left += tile.width
    return montage


def write_thumbnail(result: Result, path: Path) -> None:
    """Write the JPEG that represents a scan in the cohort report."""
    display = build_display_volume(result, 1 / THUMBNAIL_PIXELS_PER_MM)
    path.write_bytes(encode_jpeg(draw_montage(display, THUMBNAIL_PIXELS_PER_MM, 0)))


def sample_index_plane(display: DisplayVolume, drawing: IndexDrawing) -> tuple[Array, Array]:
    """Interpolate the scan on the plane of an index, cropped to the head, on a white background.

    Returns
    -------
    picture : (height, width) uint8
        With pixels of PLANE_PIXEL_MM.
    lines_mm : (line_count, 4)
        The drawing's lines as (x0, y0, x1, y1), right and down from the top left corner.
    """
    plane_to_indices = np.linalg.inv(display.affine) @ np.array(drawing.plane_to_world)
    centre = (np.array(display.mask.shape) - 1) / 2
    centre_u, centre_v, _ = apply_affine(np.linalg.inv(plane_to_indices), centre)
    offsets = np.arange(-PLANE_HALF_WIDTH_MM, PLANE_HALF_WIDTH_MM, PLANE_PIXEL_MM)
    u, v = np.meshgrid(centre_u + offsets, centre_v - offsets)
    indices = apply_affine(plane_to_indices, np.array([u, v, 0 * u], np.float32))
    intensity, coverage = (
        _sample_bytes(data, indices) for data in (display.intensity, display.visible)
    )
    rows, columns = np.nonzero(coverage if coverage.any() else 1 - coverage)
    box = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
    picture = (intensity + 255 * (1 - coverage))[box].clip(0, 255).astype(np.uint8)
    corner = u[box][0, 0] - PLANE_PIXEL_MM / 2, v[box][0, 0] + PLANE_PIXEL_MM / 2
    lines_mm = (np.reshape(drawing.lines_mm, (-1, 2)) - corner) * (1, -1)
    return picture, lines_mm.reshape(-1, 4)


def draw_index_plane(display: DisplayVolume, drawing: IndexDrawing) -> PlanePicture:
    """Encode `sample_index_plane` for a report."""
    picture, lines_mm = sample_index_plane(display, drawing)
    height_mm, width_mm = (n * PLANE_PIXEL_MM for n in picture.shape)
    url = to_jpeg_url(encode_jpeg(Image.fromarray(picture)))
    labels = get_orientation_labels(drawing)
    return PlanePicture(url, (width_mm, height_mm), lines_mm.round(1).tolist(), labels)


def get_orientation_labels(drawing: IndexDrawing) -> str:
    """Return the anatomical directions at the left and right of a drawing's plane, such as "LR"."""
    direction = np.array(drawing.plane_to_world)[:3, 0]
    axis = int(np.abs(direction).argmax())
    return ("LR", "PA", "IS")[axis][:: 1 if direction[axis] > 0 else -1]


def _sample_bytes(data: Array, indices: Array) -> Array:
    """Interpolate at (3, ...) `indices`, converting only their bounding box to float."""
    flat, shape = indices.reshape(3, -1), np.array(data.shape)
    start = np.clip(flat.min(axis=1).astype(int) - 1, 0, shape - 1)
    stop = np.clip(flat.max(axis=1).astype(int) + 2, start + 1, shape)
    return (
        Volume(data, np.eye(4))
        .crop(tuple(map(slice, start, stop, strict=True)))
        .sample(indices, outside=0)
    )


def _draw_tile(
    display: DisplayVolume,
    view: View,
    pixels_per_mm: float,
    opacity: float,
    background: int,
) -> Image.Image:
    volumes = display.intensity, display.visible, display.mask, display.face_leak, display.tissues
    intensity, visible, mask, face_leak, labels = (
        data.transpose(view.axes)[view.get_initial_index(display), ::-1] for data in volumes
    )
    width, height = (max(round(mm * pixels_per_mm), 1) for mm in view.get_size_mm(display))
    palette = [ImageColor.getrgb(style.TISSUE_COLOURS[t]) for t in ("other", *TISSUE_LABELS[:3])]
    alpha, grey = opacity * mask[..., None], np.where(visible, intensity, background)[..., None]
    blended = (grey * (1 - alpha) + np.array(palette)[labels] * alpha).astype(np.uint8)
    tile = Image.fromarray(blended).resize((width, height), Image.Resampling.BICUBIC)
    measured = Image.fromarray((mask | face_leak) * np.uint8(255))
    padded = np.pad(np.asarray(measured.resize(tile.size, Image.Resampling.BILINEAR)) > 127, 1)
    eroded = padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
    tile.paste(style.OUTLINE_COLOUR, mask=Image.fromarray(padded[1:-1, 1:-1] & ~eroded))
    return tile
