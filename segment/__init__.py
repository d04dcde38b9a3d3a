"""CSF and brain tissue volumes from MR scans, with error bars.

Start with `segment.measure("t1.nii.gz")`. Each name is imported when it is first used.
"""

from segment.errors import Flag, InputError
from segment.version import __version__
lazy from segment.analysis.neighbours import ArcsinSqrt, NearestNeighbours
lazy from segment.api import (
    Measurement,
    compare,
    load,
    measure,
    measure_cohort,
    measure_longitudinal,
    plot,
)

__all__ = [
    "ArcsinSqrt",
    "Flag",
    "InputError",
    "Measurement",
    "NearestNeighbours",
    "__version__",
    "compare",
    "load",
    "measure",
    "measure_cohort",
    "measure_longitudinal",
    "plot",
]
