"""Colours and display names shared by all reports and plots."""

import colorsys

# The Okabe-Ito palette, which is distinguishable with each type of colour vision deficiency.
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#e69f00", "#009e73", "#cc79a7"
SKY, VERMILION, YELLOW = "#56b4e9", "#d55e00", "#f0e442"
INK, GREY, PALE, FAINT = "#1c2430", "#7b8594", "#d9dee6", "#e9edf2"
SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, INK, GREY)

TISSUE_COLOURS = {"csf": BLUE, "gm": ORANGE, "wm": GREEN, "other": PINK}
TISSUE_NAMES = {"csf": "CSF", "gm": "Grey matter", "wm": "White matter", "other": "Other"}
LESION_COLOUR = "#ff2020"
OUTLINE_COLOUR = YELLOW
OVERLAY_OPACITY = 0.35  # leaves the anatomy visible under a label
GOLDEN_RATIO = (5**0.5 - 1) / 2  # as a hue increment, it separates consecutive labels most

ABBREVIATIONS = ("csf", "gm", "wm", "icv", "wmh")
DISPLAY_NAMES = {
    "icv": "Intracranial volume",
    "wmh": "White-matter hyperintensities",
    "z_evans_index": "z-Evans index",
    "sylvian_convexity_ratio": "Sylvian / high-convexity CSF",
}


def get_series_colour(index: int) -> str:
    """Return the colour of the data series with this index."""
    return SERIES[index % len(SERIES)]


def compute_label_colour(index: int) -> str:
    """Return a colour for a label of a parcellation that has more labels than the palette."""
    channels = colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.85 - 0.25 * (index % 2), 1)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def format_label(name: str) -> str:
    """Format a built-in identifier for display. User-defined names are shown unchanged instead.

    >>> format_label("front_left_upper"), format_label("total_csf"), format_label("icv")
    ('Front left upper', 'Total CSF', 'Intracranial volume')
    """
    text = " ".join(word.upper() if word in ABBREVIATIONS else word for word in name.split("_"))
    return DISPLAY_NAMES.get(name, text[:1].upper() + text[1:])


def format_feature(region: str, tissue: str | None) -> str:
    """Format the name of a scalar measure, or of one tissue in a region.

    >>> format_feature("frontal_left", "gm"), format_feature("evans_index", None)
    ('Frontal left, GM', 'Evans index')
    """
    return format_label(region) + (f", {format_label(tissue)}" if tissue else "")


def get_display_unit(unit: str) -> tuple[float, str]:
    """Return the factor by which values in `unit` are multiplied for display, and their unit.

    >>> get_display_unit("fraction per year"), get_display_unit("n/a")
    ((100, '% of region per year'), (1, ''))
    """
    for prefix, factor, display_unit in (("fraction", 100, "% of region"), ("n/a", 1, "")):
        if unit.startswith(prefix):
            return factor, (display_unit + unit.removeprefix(prefix)).strip()
    return 1, unit
