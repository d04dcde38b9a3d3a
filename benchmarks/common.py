"""What the benchmarks share: measuring an array, scoring, and printing tables."""

from collections.abc import Callable, Iterable

import click
import numpy as np
from scipy import ndimage

from segment.image.volume import Array, Volume, apply_affine, build_translation
from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from segment.results import Result

PADDING_VOXELS = 14  # keeps a head that is rotated by 15 degrees in the field of view
BOOTSTRAP_COUNT = 1000


def measure_volume(image: Volume, mask: Array | None = None, **options) -> Result:
    return segment_scan(
        ScanInputs(image, mask=None if mask is None else image.with_data(mask), **options)
    )


def get_measure(result: Result, *names: str) -> float:
    """Get the sum of the named measures."""
    return sum(measure.value for measure in result.scalars if measure.name in names)


def transform_head(image: Volume, transform: Array, order: int = 3) -> Volume:
    """Apply a rigid transform about the centre of the grid, with spline interpolation."""
    image = image.to_canonical()
    padding = build_translation(np.full(3, -PADDING_VOXELS))
    grid = Volume(np.pad(image.data, PADDING_VOXELS), image.affine @ padding)
    centre = build_translation(apply_affine(image.affine, np.array(image.shape) / 2))
    to_source = (
        np.linalg.inv(image.affine) @ centre @ transform @ np.linalg.inv(centre) @ grid.affine
    )
    data = ndimage.affine_transform(
        image.data, to_source, output_shape=grid.shape, output=np.float32, order=order
    )
    return grid.with_data(np.maximum(data, 0))


def compute_percent_error(actual: Array | float, expected: Array | float) -> Array:
    return 100 * (np.divide(actual, expected) - 1)


def compute_dice(first: Array, second: Array) -> float:
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def format_interval(statistic: Callable[[Array], float], by_head: Array) -> str:
    """Format a statistic with its 95% interval, from resampling whole heads."""
    by_head = np.asarray(by_head)
    draws = np.random.default_rng(0).integers(len(by_head), size=(BOOTSTRAP_COUNT, len(by_head)))
    low, high = np.quantile([statistic(by_head[draw]) for draw in draws], (0.025, 0.975))
    return f"{statistic(by_head):.3g} ({low:.3g} to {high:.3g})"


def print_table(
    title: str, header: Iterable[str], rows: Iterable[Iterable], digits: int = 3
) -> None:
    """Print a Markdown table."""

    def format_cell(value: object) -> str:
        if isinstance(value, np.ndarray):
            return ", ".join(map(format_cell, value))
        return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else str(value)

    header = list(header)
    lines = [header, ["---"] * len(header), *([format_cell(v) for v in row] for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def run_sections(sections: dict[str, Callable[[], None]], description: str | None) -> None:
    """Run the sections that the command line names, or all of them."""

    @click.command(help=description)
    @click.argument("names", nargs=-1, type=click.Choice(list(sections)))
    def main(names: tuple[str, ...]) -> None:
        for name in names or sections:
            sections[name]()

    main()
