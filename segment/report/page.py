"""Rendering of templates to self-contained HTML files. Every value is escaped."""

import base64
import io
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
lazy from PIL import Image

from segment.report.chart import Chart
from segment.report.style import format_feature, format_label, get_display_unit
from segment.report.summary import NOT_AVAILABLE
from segment.version import __version__

TEMPLATES = Path(__file__).parent / "templates"
MAX_DECIMALS = 8
JPEG_QUALITY = 80


def render_template(name: str, **values: Any) -> bytes:
    """Render `<name>.html` to UTF-8. Undecodable bytes of file names become backslash escapes."""
    text = _get_environment().get_template(f"{name}.html").render(**values)
    return text.encode(errors="backslashreplace")


def write_page(
    path: Path, kind: str, charts: Mapping[str, Chart] | None = None, **values: Any
) -> None:
    """Render a report to a file.

    Parameters
    ----------
    path
        The HTML file to write.
    kind
        The template's name, without `.html`. `is_page` reads it back from the file.
    charts
        Each is drawn in the element whose `data-chart` attribute is its key.
    **values
        The template's variables.
    """
    specifications = {name: chart.to_json() for name, chart in (charts or {}).items()}
    path.write_bytes(render_template(kind, kind=kind, charts=specifications, **values))


def is_page(path: Path, kind: str) -> bool:
    """Test whether `path` is a report of this `kind` from `write_page`."""
    try:
        with path.open("rb") as file:
            return f'data-report="{kind}"'.encode() in file.read(200)
    except OSError:
        return False


def encode_jpeg(image: Image.Image, quality: int = JPEG_QUALITY) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, optimize=True)
    return buffer.getvalue()


def to_jpeg_url(content: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"


def format_number(value: float, format_spec: str = ".2f") -> str:
    """Format a number that may be NaN.

    >>> format_number(0.5), format_number(float("nan"))
    ('0.50', 'n/a')
    """
    return NOT_AVAILABLE if math.isnan(value) else format(value, format_spec)


def format_significant(value: float, digit_count: int = 3) -> str:
    """Format a number that may be NaN to `digit_count` significant digits, without an exponent.

    >>> format_significant(1432.1), format_significant(0.27), format_significant(-3.14159)
    ('1432', '0.270', '-3.14')
    """
    magnitude = math.floor(math.log10(abs(value))) if 0 < abs(value) < math.inf else 0
    return format_number(value, f".{min(max(digit_count - 1 - magnitude, 0), MAX_DECIMALS)}f")


@cache
def _read_asset(name: str) -> Markup:
    return Markup((TEMPLATES / name).read_text(encoding="utf-8"))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(
        asset=_read_asset,
        version=__version__,
        format_feature=format_feature,
        get_display_unit=get_display_unit,
    )
    environment.filters.update(
        number=format_number, significant=format_significant, label=format_label
    )
    return environment
