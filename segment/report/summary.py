"""The main volumes as text, rounded to the precision that their standard errors support."""

import math

from segment.results import TISSUES, Result

NOT_AVAILABLE = "n/a"
HEADINGS = ("", "Volume (ml)", "% of ICV")
MAIN_VOLUMES = (  # title, scheme, region, tissue
    ("Grey matter", "whole", "intracranial", "gm"),
    ("White matter", "whole", "intracranial", "wm"),
    ("CSF", "whole", "intracranial", "csf"),
    ("CSF in the ventricles", "totals", "ventricles", "csf"),
    ("Other", "whole", "intracranial", "other"),
)
MAX_DECIMALS = 3  # of a millilitre: one 1 mm voxel


def format_with_error(value: float, se: float) -> str:
    """Format a value ± its standard error, which keeps one digit, or two if it starts with 1 or 2.

    >>> format_with_error(231.46, 14.2), format_with_error(18.337, 0.52)
    ('231 ± 14', '18.3 ± 0.5')
    >>> format_with_error(1432.1, 47.0)
    '1430 ± 50'
    >>> format_with_error(1432.14, 0), format_with_error(float("nan"), 1)
    ('1432.1', 'n/a')
    """
    if math.isnan(value):
        return NOT_AVAILABLE
    if not 0.5 * 10**-MAX_DECIMALS < se < math.inf:
        return f"{value:.{1 if abs(value) >= 100 else 2 if abs(value) >= 1 else MAX_DECIMALS}f}"
    decimals = min(-math.floor(math.log10(se / 3)), MAX_DECIMALS)
    return " ± ".join(f"{round(x, decimals) + 0:.{max(decimals, 0)}f}" for x in (value, se))


def build_summary_rows(result: Result) -> list[tuple[str, str, str]]:
    """Format the intracranial volume and `MAIN_VOLUMES` as rows under `HEADINGS`."""
    row_index = {(region.scheme, region.name): i for i, region in enumerate(result.regions)}
    mask_ml = float(result.region_ml[0])
    total = format_with_error(mask_ml, result.icv_se_ml(result.total))
    rows = [("Intracranial volume" if result.whole_cavity else "Inside the mask", total, "")]
    fraction_se = result.fraction_se(result.total)
    for title, scheme, region, tissue in MAIN_VOLUMES:
        if (scheme, region) in row_index:
            index = row_index[scheme, region], TISSUES.index(tissue)
            ml, se_ml = float(result.volume_ml[index]), float(result.total.se_ml[index])
            icv_fraction_se = float(fraction_se[index]) if scheme == "whole" else se_ml / mask_ml
            percent = format_with_error(100 * ml / result.icv_ml, 100 * icv_fraction_se)
            rows.append((title, format_with_error(ml, se_ml), percent))
    return rows
