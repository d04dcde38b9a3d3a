"""A chart specification, rendered by `chart.js` in a report and by `plots` in matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from segment.report.style import GREY, INK

Z_95 = 1.96  # half-width of a 95% normal interval, in standard deviations


@dataclass(frozen=True, eq=False)
class Mark:
    """One data series. A point with a NaN coordinate is omitted.

    An "area" is filled from 0 to `y` and a "band" from `y` to `y2`. "segments" run from (`x`, `y`)
    to (`x2`, `y2`).
    """

    kind: Literal["line", "area", "band", "points", "segments"]
    x: ArrayLike
    y: ArrayLike
    colour: str = INK
    label: str = ""  # legend entry
    size: float = 2  # line width or point diameter, in pixels
    dashed: bool = False
    x2: ArrayLike = ()
    y2: ArrayLike = ()


@dataclass(frozen=True, eq=False)
class Chart:
    """Marks on shared axes. If `rows` is given, y is an index into it, from the top."""

    x_label: str
    y_label: str
    marks: Sequence[Mark]
    rows: Sequence[str] = ()
    aspect: float = 0.6  # height divided by width; ignored with `rows`

    def to_json(self) -> dict[str, Any]:
        marks = [
            vars(mark) | {key: to_json_numbers(vars(mark)[key]) for key in ("x", "y", "x2", "y2")}
            for mark in self.marks
        ]
        return vars(self) | {"marks": marks}


def to_json_numbers(values: ArrayLike) -> list[float | None]:
    """Round `values` to five significant digits, and replace NaN by None.

    >>> to_json_numbers([1 / 3, np.nan])
    [0.33333, None]
    """
    numbers = np.asarray(values, float).tolist()
    return [float(f"{x:.5g}") if math.isfinite(x) else None for x in numbers]


def build_interval_marks(
    x: ArrayLike, low: ArrayLike, high: ArrayLike, y: ArrayLike, colour: str, label: str = ""
) -> list[Mark]:
    """Build points at (`x`, `y`), each on a horizontal bar from `low` to `high`."""
    return [
        Mark("segments", low, y, colour, x2=high, y2=y),
        Mark("points", x, y, colour, label, size=7),
    ]


def build_zero_line(row_count: int) -> Mark:
    """Build the vertical line x = 0 of a chart with `row_count` rows."""
    return Mark("line", [0, 0], [-0.5, row_count - 0.5], GREY, size=1, dashed=True)


def compute_row_offset(series_index: int, series_count: int) -> float:
    """Compute the y offset of one of `series_count` series that share each row."""
    return 0.6 * ((series_index + 0.5) / series_count - 0.5)
