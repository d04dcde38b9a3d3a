"""What `import segment` offers."""

import html
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import nibabel as nib
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from segment.errors import Flag, InputError, format_flags_html
from segment.io.results import (
    NORMS,
    REPORT,
    Writer,
    read_result,
    rename_result,
    require_images,
    write_result,
)
from segment.io.tables import write_tsv
from segment.report.summary import HEADINGS, build_summary_rows
from segment.results import TISSUES, Result
lazy from segment.analysis.compare import compare as compare_results
lazy from segment.analysis.longitudinal import measure_change, name_visits, validate_years
lazy from segment.analysis.norms import FLAG_CODES, NormativeScores, Norms, apply_norms, load_norms
lazy from segment.cohort.run import Options, run_cohort
lazy from segment.io.images import ImageSource
lazy from segment.io.nifti import build_nifti_image
lazy from segment.pipeline.measure import segment_scan
lazy from segment.preprocessing.loading import NamesSource, OtherSource, load_inputs
lazy from segment.report import plots
lazy from segment.report.change import check_longitudinal_destination, write_longitudinal
lazy from segment.report.scan import write_scan_report

type FilePath = str | os.PathLike[str]
# A dataclass evaluates its annotations, which would import the class. An alias stays lazy.
type OptionalScores = NormativeScores | None

FULL_VOXEL = 255  # the stored value of a tissue fraction of 1


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Result):
    """One measured scan: volumes by region and tissue, measures, their errors, flags and maps."""

    standing: OptionalScores = None  # normative z-scores and centiles, from `against`

    @classmethod
    def from_result(cls, result: Result) -> Measurement:
        """Wrap a result without copying its arrays."""
        return cls(**{field.name: getattr(result, field.name) for field in fields(Result)})

    @property
    def measures(self) -> pd.DataFrame:
        """The table of `<stem>_measures.tsv`: `measure`, `value`, `se`, `se_rescan`, `unit`."""
        return pd.DataFrame(self.tabulate_measures())

    def against(
        self, norms: Norms | FilePath, covariates: Mapping[str, float | str]
    ) -> Measurement:
        """Return this measurement with its normative `standing`, and the flags that go with it.

        Parameters
        ----------
        norms
            A normative model, the path of one, or "builtin".
        covariates
            The participant's value of each of its covariates, such as `{"age": 71, "sex": "F"}`.
        """
        model = load_norms(os.fspath(norms)) if isinstance(norms, str | os.PathLike) else norms
        standing = apply_norms(self, model, covariates)
        scan_flags = [flag for flag in self.flags if flag.code not in FLAG_CODES]
        return replace(self, standing=standing, flags=(*scan_flags, *standing.flags))

    def to_frame(self) -> pd.DataFrame:
        """Return the table of `<stem>_volumes.tsv`: one row per region and tissue."""
        return pd.DataFrame(self.columns()).astype({"label_index": "Int64"})

    def tissue_img(self, tissue: str) -> nib.Nifti1Image:
        """Return each voxel's fraction of "csf", "gm", "wm" or "other", on the scan's grid."""
        if tissue.lower() not in TISSUES:
            raise InputError(f"The tissue {tissue!r} is not one of {', '.join(TISSUES)}.")
        images = require_images(self)
        if tissue.lower() == "other":
            total = sum(volume.data.astype(np.int16) for volume in images.fractions.values())
            stored = np.maximum(FULL_VOXEL - total, 0) * images.cavity.data
        else:
            stored = images.fractions[tissue.lower()].data
        volume = images.cavity.with_data(np.divide(stored, FULL_VOXEL, dtype=np.float32))
        scan_record = self.inputs.get("image")
        return build_nifti_image(volume, scan_record.get("geometry") if scan_record else None)

    def plot(self, ax: Axes | None = None, kind: str | None = None) -> Axes:
        """Draw this measurement on `ax`, or on new axes. See `segment.plot` for `kind`."""
        return plot(self, ax, kind)

    def save(
        self,
        folder: FilePath,
        *,
        name: str | None = None,
        maps: bool = True,
        report: bool = True,
        overwrite: bool = False,
    ) -> Path:
        """Write the files that `segment run` writes, and return the path of the JSON file.

        Parameters
        ----------
        folder
            The output directory.
        name
            The stem of the files. If it is given, they hold no path of an input.
        maps, report
            Whether to write the tissue and region maps, and the HTML report.
        overwrite
            Whether to replace another scan's result of this name, or an edited mask.
        """
        result = self if name is None else rename_result(self, name)
        extras: dict[str, Writer] = {}
        if report:
            extras[REPORT] = partial(write_scan_report, result, standing=self.standing)
        if self.standing is not None:
            extras[NORMS] = partial(write_tsv, columns=self.standing.columns())
        return write_result(result, Path(folder), maps=maps, overwrite=overwrite, extras=extras)[0]

    def __repr__(self) -> str:
        volumes = ", ".join(f"{title}: {ml} ml" for title, ml, _ in build_summary_rows(self)[:4])
        return f"<Measurement {self.name!r}: {volumes}; flags: {[f.code for f in self.flags]}>"

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(format_row("td", cells) for cells in build_summary_rows(self))
        return (
            f"{format_flags_html(self.flags)}<table><caption>{html.escape(self.name)}</caption>"
            f"<thead>{format_row('th', HEADINGS)}</thead><tbody>{body}</tbody></table>"
        )


def measure(
    image: ImageSource,
    mask: ImageSource | None = None,
    regions: ImageSource | None = None,
    region_names: NamesSource | None = None,
    *,
    lesion_mask: ImageSource | None = None,
    others: Sequence[OtherSource] = (),
    series: int | str | None = None,
    contrast: str | None = None,
    name: str | None = None,
    mni: bool = False,
    atlas: ImageSource | None = None,
) -> Measurement:
    """Measure one participant's scan. Each image is a path, a DICOM directory or a nibabel image.

    Parameters
    ----------
    image
        The scan of a whole head.
    mask
        The intracranial mask. By default it is estimated.
    regions
        A label image of further regions, in the scan's space.
    region_names
        The names of the labels in `regions` or `atlas`: a file, or a dict from label to name.
    lesion_mask
        Voxels to count as `other`.
    others
        Further contrasts of the same head: each an image, or a pair of DICOM directory and series.
    series
        The number or UID of the series, if a DICOM directory holds several.
    contrast
        "t1", "t2", "pd" or "flair". By default it is detected.
    name
        The stem of the result's files. If it is given, the result holds no path of an input.
    mni
        Whether to normalize the maps to MNI space, as `images.mni`.
    atlas
        A label image in MNI space, which takes the place of `regions`.

    Raises
    ------
    InputError
        If an input cannot be measured.
    """
    inputs = load_inputs(
        image,
        mask,
        regions,
        region_names,
        lesion_mask=lesion_mask,
        others=others if isinstance(others, list | tuple) else [others],  # type: ignore[list-item]
        series=series,
        contrast=contrast,
        name=name,
        mni=mni,
        atlas=atlas,
    )
    return Measurement.from_result(segment_scan(inputs))


def load(path: FilePath, *, maps: bool = True) -> Measurement:
    """Read a saved result from its JSON file, or a directory that holds one, with any maps."""
    return Measurement.from_result(read_result(Path(path), maps=maps))


def compare(a: Result | FilePath, b: Result | FilePath, years: float | None = None) -> pd.DataFrame:
    """Test the change in every volume and measure, as `segment compare` does.

    Parameters
    ----------
    a, b
        The earlier and the later measurement, or their paths.
    years
        The time from `a` to `b`, for yearly rates.

    Returns
    -------
    The table of changes. Each flag is issued as a warning, and kept in `attrs["flags"]`.
    """
    first, second = (x if isinstance(x, Result) else read_result(Path(x)) for x in (a, b))
    comparison = compare_results(first, second, years)
    return _build_flagged_frame(comparison.columns(), comparison.flags)


def measure_longitudinal(
    images: Sequence[ImageSource],
    years: Sequence[float],
    out: FilePath | None = None,
    *,
    contrast: str | None = None,
    name: str | None = None,
    maps: bool = True,
    report: bool = True,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Measure one participant's visits jointly, as `segment longitudinal` does.

    Parameters
    ----------
    images
        The scans of two or more visits.
    years
        The time of each, in years from any origin.
    out
        The output directory. Without it no file is written.
    contrast
        As in `measure`.
    name
        Names the visits `<name>_visit-1` and so on, and keeps their paths out of the outputs.
    maps, report, overwrite
        As in `Measurement.save`.

    Returns
    -------
    The table of `change.tsv`. Each flag is issued as a warning, and kept in `attrs["flags"]`.
    """
    validate_years(years, len(images))
    visits = name_visits(
        [
            load_inputs(image, contrast=contrast, name=name and f"{name}_visit-{number}")
            for number, image in enumerate(images, start=1)
        ]
    )
    if out is not None:
        check_longitudinal_destination(visits, Path(out), overwrite=overwrite)
    change = measure_change(visits, years)
    if out is not None:
        write_longitudinal(change, Path(out), maps=maps, report=report, overwrite=overwrite)
    return _build_flagged_frame(change.columns(), change.flags)


def plot(found: Any, ax: Axes | None = None, kind: str | None = None) -> Axes:
    """Draw a result, and return the axes.

    Parameters
    ----------
    found
        A measurement, norms, an evaluation, group differences, associations, or the table of
        `compare` or `measure_cohort`.
    ax
        By default, the axes of a new figure.
    kind
        For a measurement: "slices" (the default), "boxes", "histogram", "residuals", "indices" or
        "centiles". For an evaluation: "roc", "calibration", "importance" or "means". For the table
        of `compare`, a tissue. For norms or a cohort's table, a column to plot against age.
    """
    return plots.plot(found, ax, kind)


def measure_cohort(source: FilePath, out: FilePath | None = None, **options: Any) -> pd.DataFrame:
    """Measure many scans, as `segment cohort` does.

    Parameters
    ----------
    source
        A manifest, a sheet, a BIDS dataset or a directory of images.
    out
        The output directory. Without it no file is kept.
    **options
        The command's options: `jobs`, `scheduler`, `participant_labels`, `gather_only`,
        `bids_filter_file`, `masks`, `qc`, `reset_masks`, `reset_qc`, `overwrite`, `atlas`,
        `region_names`, `contrast`, `pool_intensities`, `longitudinal`, `maps`, `mni`, `converted`,
        `report` and `progress`.

    Returns
    -------
    The table of `cohort.tsv`, in which a scan that fails is a `failed` row. With
    `participant_labels` it has only their rows, and is not saved. With `longitudinal`,
    `attrs["change"]` holds the columns of `change.tsv`, and each participant that fails is a
    warning.
    """
    with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as directory:
        defaults: dict[str, Any] = {"report": out is not None}
        summary = run_cohort(Path(source), Path(directory), Options(**(defaults | options)))
        for subject, message in summary.longitudinal_failures.items():
            warnings.warn(f"No change was measured for {subject}: {message}", stacklevel=2)
        return summary.to_frame()


def _build_flagged_frame(columns: Mapping[str, Any], flags: tuple[Flag, ...]) -> pd.DataFrame:
    for flag in flags:
        warnings.warn(flag.message, stacklevel=3)
    table = pd.DataFrame(columns)
    table.attrs["flags"] = flags
    return table
