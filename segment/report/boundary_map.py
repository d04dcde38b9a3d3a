"""Slices of the visits' mean, coloured by how fast the boundary between brain and CSF moves."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor

from segment.image.volume import Array, Volume, find_bounding_box
from segment.report import style
from segment.report.page import encode_jpeg, to_jpeg_url

VIEWS = {"Axial": (2, 1, 0), "Coronal": (1, 2, 0)}  # the axes through, up and across a slice
SLICE_POSITIONS = np.linspace(0.25, 0.8, 5)  # as fractions of the mask's extent
PIXEL_MM = 0.75
WHITE_PERCENTILE = 99.5
LIMITS_MM = (0.1, 0.2, 0.5, 1, 2, 5, 10)  # of the colour scale; the smallest keeps noise faint
LIMIT_PERCENTILE = 99  # of the boundary's speeds, which the scale covers
BOUNDARY_AREA = 0.15  # mm² per mm³: a voxel with this much boundary shows its full colour
LOSS_COLOUR, GAIN_COLOUR = style.VERMILION, style.SKY


@dataclass(frozen=True)
class BoundaryMap:
    """A strip of slices for each view, as data URLs, and their colour scale."""

    urls: dict[str, str]
    limit_mm: float  # per year, at full colour
    loss_colour: str = LOSS_COLOUR
    gain_colour: str = GAIN_COLOUR


def render_boundary_map(
    template: Volume, speed: Volume, area: Array, span_years: float
) -> BoundaryMap:
    """Render the slices. They show no face, as `template` is zero outside the intracranial mask.

    Parameters
    ----------
    template : Volume
        Isotropic, with axes right, anterior and up.
    speed, area
        On the same grid, from `LongitudinalChange.compute_boundary_speed`.
    span_years : float
        From the first visit to the last. The scale is chosen by the displacement over it.
    """
    is_inside, on_boundary = template.data > 0, np.minimum(area / BOUNDARY_AREA, 1)
    largest_mm = span_years * np.percentile(np.abs(speed.data[on_boundary > 0.5]), LIMIT_PERCENTILE)
    limit_mm = next((mm for mm in LIMITS_MM if mm > largest_mm), LIMITS_MM[-1]) / span_years
    grey = 255 * template.data / np.percentile(template.data[is_inside], WHITE_PERCENTILE)
    signed_opacity = on_boundary * np.clip(speed.data / limit_mm, -1, 1)
    box, urls = find_bounding_box(is_inside), {}
    for name, axes in VIEWS.items():
        background, opacity = (_cut_strip(data[box], axes) for data in (grey, signed_opacity))
        colour = np.where(
            opacity < 0, ImageColor.getrgb(LOSS_COLOUR), ImageColor.getrgb(GAIN_COLOUR)
        )
        pixels = background + np.abs(opacity) * (colour - background)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        size = [round(n * template.spacing_mm[0] / PIXEL_MM) for n in image.size]
        urls[name] = to_jpeg_url(encode_jpeg(image.resize(size, Image.Resampling.BICUBIC)))
    return BoundaryMap(urls, limit_mm)


def _cut_strip(data: Array, axes: tuple[int, int, int]) -> Array:
    """Lay slices side by side, shaped (row, column, 1)."""
    stack = data.transpose(axes)
    return np.hstack(list(stack[(SLICE_POSITIONS * len(stack)).astype(int), ::-1]))[..., None]
