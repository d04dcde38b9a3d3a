"""A directory with every file that the manual's examples assume, and shortcuts for slow steps."""

import shutil
from dataclasses import replace
from unittest.mock import create_autospec

import nibabel as nib
import numpy as np
import pytest

import segment
from segment import simulate
from segment.io.images import write_image
from segment.io.tables import write_tsv
from segment.pipeline.measure import segment_scan
from segment.simulate import files, head
from tests.analysis.tables import build_cohort, build_table
from tests.builders import segment_command
from tests.dicom_files import write_series

VOXEL_MM = (3.0, 3.0, 3.0)
COPIES_OF_T1 = ("bids_dataset/sub-01/anat/sub-01_T1w.nii.gz", "sub-01_T1w.nii.gz", "visit1.nii.gz")
CALLERS_OF_SEGMENT_SCAN = ("api", "cli.run", "cli.simulate", "cohort.job")
ROW_COUNT = 40


@pytest.fixture(scope="module")
def phantom():
    return simulate.build_body(simulate.anatomy_from(), simulate.Person())


@pytest.fixture(scope="module")
def t1(phantom):
    return simulate.scan_body(phantom, simulate.Protocol("t1", VOXEL_MM), 0)


@pytest.fixture(scope="module")
def shortcuts(phantom, t1):
    """Reuse one phantom, segment each distinct input once, and run a cohort in this process."""
    results = {}

    def segment_once(inputs):
        key = inputs.scan.shape, inputs.contrast, inputs.mni, *sorted(inputs.inputs)
        if key not in results:
            results[key] = segment_scan(inputs)
        provenance = {name: getattr(inputs, name) for name in ("name", "inputs", "input_files")}
        return replace(results[key], **provenance)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("anatomy_from", phantom.shapes), ("build_body", phantom)):
            stub = create_autospec(getattr(simulate, name), return_value=value)
            for module in (simulate, files, head):
                patch.setattr(module, name, stub)
        patch.setattr("segment.cli.simulate.simulate_head", lambda: t1)
        for module in CALLERS_OF_SEGMENT_SCAN:
            patch.setattr(f"segment.{module}.segment_scan", segment_once)
        patch.setattr(
            "segment.cohort.run.run_locally", lambda tasks, _: ((t, t.run()) for t in tasks)
        )
        yield


@pytest.fixture(scope="module")
def study(phantom, t1, shortcuts, tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    write_image(t1.image, root / "t1.nii.gz")
    for name, contrast, seed in (("t2", "t2", 0), ("visit2", "t1", 1)):
        scan = simulate.scan_body(phantom, simulate.Protocol(contrast, VOXEL_MM), seed)
        write_image(scan.image, root / f"{name}.nii.gz")
    write_image(t1.truth.cavity, root / "edited_mask.nii.gz")
    write_series(root / "dicom_directory", t1.image)
    shutil.copytree(root / "dicom_directory", root / "dicom_folder")
    for name in COPIES_OF_T1:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "t1.nii.gz", root / name)
    wm_labels = np.int32(2) * (t1.truth.fractions["wm"] > 0.5)
    nib.save(nib.MGHImage(wm_labels, t1.image.affine), root / "aseg.mgz")
    (root / "FreeSurferColorLUT.txt").write_text("2 Left-Cerebral-White-Matter 245 245 245 0\n")
    write_tsv(root / "scans.tsv", {"participant_id": ["01"], "image": ["t1.nii.gz"], "age": [71]})
    write_tsv(root / "qc.tsv", {"scan_id": ["sub-01"], "include": ["yes"]})
    for seed, name in enumerate(("cohort.tsv", "new_cohort.tsv")):
        write_tsv(root / name, build_study_table(seed))
    visits = build_study_table(0).assign(visit=["baseline", "follow_up"] * (ROW_COUNT // 2))
    first_visits = visits[::2].loc[lambda rows: rows.index.repeat(2)].set_axis(visits.index)
    diagnoses = ["control", "control", "patient", "patient"] * (ROW_COUNT // 4)
    visits = visits.assign(**first_visits[["participant_id", "age", "sex"]], diagnosis=diagnoses)
    write_tsv(root / "visits.tsv", visits.assign(years=[0, 2] * (ROW_COUNT // 2)))
    segment.measure(root / "t1.nii.gz").save(root / "baseline", report=False)
    shutil.copytree(root / "baseline", root / "follow_up")
    arguments = (root / "cohort.tsv", "--covariates", "age,sex", "-o", root / "norms.json")
    assert segment_command("norms", *arguments).exit_code == 0
    return root


def build_study_table(seed):
    table = build_cohort(ROW_COUNT, seed).assign(**build_table(ROW_COUNT, effect=2, seed=seed))
    scores = np.random.default_rng(seed).normal(27, 1, ROW_COUNT)
    sites = np.resize(list("AABBCC"), ROW_COUNT)
    return table.assign(diagnosis=table["group"], site=sites, mmse=scores, score=scores)


@pytest.fixture
def in_study(study, tmp_path, monkeypatch):
    """Work in a copy of the study."""
    monkeypatch.chdir(shutil.copytree(study, tmp_path / "study"))
