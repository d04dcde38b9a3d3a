"""A small study whose scans are not segmented: each gets a built result, in this process."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.builders import build_result, build_volume, save_nifti, segment_command


def build_result_for(inputs):
    """Return a result that depends on the scan's content, and keeps the given mask."""
    seed = int(inputs.inputs["image"]["sha256"][:6], 16)
    result = build_result(inputs.name, seed, inputs=inputs.inputs, input_files=inputs.input_files)
    images = replace(result.images, scan=inputs.scan)
    if inputs.mask is not None:
        images = replace(images, cavity=inputs.mask.with_data(inputs.mask.data.astype(np.uint8)))
    intensities = inputs.intensities or {"csf": 0.2 + seed % 97 / 1000, "gm": 0.65}
    return replace(
        result,
        images=images,
        flags=inputs.flags,
        model={"intensities": intensities},
        settings={"mask_source": "automatic" if inputs.mask is None else "supplied"},
    )


@dataclass(frozen=True)
class Study:
    """A directory with `scans.csv`, the images in `raw`, and the results in `out`."""

    root: Path

    @property
    def out(self):
        return self.root / "out"

    def run(self, *args, source="scans.csv", exit_code=0):
        """Run `segment cohort`, and return its standard error."""
        outcome = segment_command(
            "cohort", self.root / source, "-o", self.out, "--no-report", *args
        )
        assert outcome.exit_code == exit_code, outcome.output
        return outcome.stderr

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")
        return self.root / name

    def write_image(self, name, seed):
        return save_nifti(self.root / name, build_volume(seed=seed))

    def write_mask(self, name, margin):
        mask = build_volume("uint8")
        data = np.pad(np.ones(np.subtract(mask.shape, 2 * margin), np.uint8), margin)
        return save_nifti(self.root / name, mask.with_data(data))

    def read_table(self, name="cohort.tsv"):
        return pd.read_csv(self.out / name, sep="\t", dtype=str, keep_default_na=False)

    def read_column(self, name):
        return self.read_table()[name].tolist()


@pytest.fixture
def stubbed_segmentation(monkeypatch):
    monkeypatch.setattr("segment.cohort.job.segment_scan", build_result_for)
    monkeypatch.setattr(
        "segment.cohort.run.run_locally", lambda tasks, _: ((task, task.run()) for task in tasks)
    )


@pytest.fixture
def study(tmp_path, stubbed_segmentation):
    """Three scans, `sub-1` to `sub-3`, that are not measured yet."""
    study = Study(tmp_path / "study")
    for number in (1, 2, 3):
        study.write_image(f"raw/{number}.nii.gz", number)
    rows = "".join(f"{number},raw/{number}.nii.gz,6{number}\n" for number in (1, 2, 3))
    study.write("scans.csv", "participant_id,image,age\n" + rows)
    return study
