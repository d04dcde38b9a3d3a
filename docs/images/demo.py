"""Draw demo.png, the result of `segment demo`, in this directory: python docs/images/demo.py"""

import io
from pathlib import Path

import nibabel as nib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import segment
from segment.report.style import GREY, INK, TISSUE_NAMES
from segment.report.summary import format_with_error
from segment.results import TISSUES
from segment.simulate import simulate_head


def draw_volumes(ax: Axes, measurement: segment.Measurement, true_ml: dict[str, float]) -> None:
    columns = [
        (
            "Intracranial",
            measurement.icv_ml,
            measurement.icv_se_ml(measurement.total),
            true_ml["icv"],
        )
    ]
    columns += [
        (
            TISSUE_NAMES[tissue],
            measurement.volume_ml[0, t],
            measurement.total.se_ml[0, t],
            true_ml[tissue],
        )
        for t, tissue in enumerate(TISSUES[:3])
    ]
    for i, (title, ml, se_ml, truth) in enumerate(columns):
        x = (i + 0.5) / len(columns)
        ax.text(x, 0.75, title, ha="center", size=11, color=INK)
        ax.text(x, 0.38, f"{format_with_error(ml, se_ml)} ml", ha="center", size=16, weight="bold")
        ax.text(x, 0.08, f"simulated truth: {truth:.0f}", ha="center", size=10, color=GREY)
    ax.set_axis_off()


def main() -> None:
    head = simulate_head()
    measurement = segment.measure(nib.Nifti1Image(head.image.data, head.image.affine))
    figure = Figure(figsize=(9, 4.9), dpi=130, layout="constrained")
    slices, volumes = figure.subplots(2, height_ratios=(4, 1))
    measurement.plot(slices)
    draw_volumes(volumes, measurement, head.truth.volume_ml)
    figure.savefig(buffer := io.BytesIO(), format="png")
    with_palette = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    with_palette.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
