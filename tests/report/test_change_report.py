import base64
import io
from dataclasses import replace

import numpy as np
from PIL import Image

from segment.analysis.change import tabulate_visits
from segment.analysis.compare import compare
from segment.analysis.longitudinal import LongitudinalChange, fit_rates
from segment.image.volume import Volume
from segment.pipeline.longitudinal import JointMeasurement
from segment.report.change import write_comparison_report, write_longitudinal
from tests.builders import build_result

MARKUP = '<b>"x"&'


def build_visits(names):
    before = build_result(names[0], custom=(MARKUP,), images=False)
    volume_ml = before.volume_ml.copy()
    volume_ml[0, :2] += 200, -200
    return before, replace(before, name=names[1], volume_ml=volume_ml)


def test_a_comparison_states_its_finding_and_keeps_names_as_text(open_report, tmp_path):
    write_comparison_report(compare(*build_visits((MARKUP, "b")), years=2), tmp_path / "c.html")
    page = open_report(tmp_path / "c.html")
    assert page.inner_text("h1") == f"Change from {MARKUP} to b"
    assert page.inner_text(".finding").startswith("2 of ")
    assert page.locator("tr.marked th").all_inner_texts() == ["CSF", "Grey matter"]
    assert f"{MARKUP}, GM" in page.inner_text("#changes")


def test_a_loss_on_the_left_is_drawn_on_the_left(open_report, tmp_path):
    results, years = build_visits(("a #1", "b")), np.array([0.0, 2])
    x, y, z = np.indices((40, 40, 40)) - 19.5
    before, after = (
        np.clip(14.5 - loss * (x < 0) - np.sqrt(x**2 + y**2 + z**2), 0, 1) for loss in (0, 0.4)
    )
    brain = (before + after) / 2
    maps = Volume(brain, np.diag([2.0, 2, 2, 1])), brain, np.array([before, after]) - brain
    table = tabulate_visits(results, use_rescan_error=True)
    rates = fit_rates(years, table.values, table.errors)
    change = LongitudinalChange(
        tuple(years), JointMeasurement(results, results, *maps), table, *rates, (), "joint", ()
    )
    page = open_report(write_longitudinal(change, tmp_path))
    content = base64.b64decode(page.get_attribute("#boundaries img", "src").partition(",")[2])
    red, _, blue = np.array(Image.open(io.BytesIO(content)), int).transpose(2, 0, 1)
    left, right = np.array_split(np.array_split(red - blue, 5, axis=1)[2], 2, axis=1)
    assert (left > 40).sum() > 10 * (right > 40).sum() + 20
    page.click("header a")
    assert page.inner_text("h1") == "a #1"
