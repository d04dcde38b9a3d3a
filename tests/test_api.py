import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import segment
from segment.errors import Flag
from tests.builders import AFFINE, build_result, files_in

MEASUREMENT = segment.Measurement.from_result(build_result(custom=("a", "outside")))


def test_every_public_name_can_be_imported():
    assert all(getattr(segment, name) for name in segment.__all__)
    assert not hasattr(segment, "nothing")


def test_a_path_and_its_nibabel_image_give_one_table_and_the_image_is_left_alone(heads):
    loaded = nib.load(heads / "sub-001_T1w.nii.gz")
    data = np.asarray(loaded.dataobj).copy()
    from_memory = segment.measure(nib.Nifti1Image(data, loaded.affine))
    from_path = segment.measure(heads / "sub-001_T1w.nii.gz")
    pd.testing.assert_frame_equal(from_memory.to_frame(), from_path.to_frame())
    np.testing.assert_array_equal(data, loaded.dataobj)


def test_a_saved_measurement_loads_as_it_was_and_its_table_is_the_tsv(tmp_path):
    loaded = segment.load(MEASUREMENT.save(tmp_path, name="x", report=False))
    pd.testing.assert_frame_equal(loaded.to_frame(), MEASUREMENT.to_frame())
    np.testing.assert_array_equal(
        loaded.tissue_img("wm").dataobj, MEASUREMENT.tissue_img("wm").dataobj
    )
    saved = pd.read_csv(tmp_path / "x_volumes.tsv", sep="\t", dtype={"label_index": "Int64"})
    pd.testing.assert_frame_equal(saved, MEASUREMENT.to_frame(), check_dtype=False)
    saved = pd.read_csv(tmp_path / "x_measures.tsv", sep="\t", keep_default_na=False)
    pd.testing.assert_frame_equal(saved, loaded.measures)
    assert list(saved) == ["measure", "value", "se", "se_rescan", "unit"]


def test_saving_under_a_name_leaves_the_path_out(tmp_path):
    inputs = {"image": {"path": "/data/Doe_Jane.nii", "sha256": "0"}}
    result = build_result("Doe_Jane", inputs=inputs, flags=(Flag("f", "Doe_Jane.nii is odd."),))
    segment.Measurement.from_result(result).save(tmp_path, name="P01")
    assert "Doe_Jane" not in repr(files_in(tmp_path))


def test_the_four_tissue_images_fill_the_intracranial_mask():
    images = [MEASUREMENT.tissue_img(tissue) for tissue in ("csf", "GM", "wm", "other")]
    np.testing.assert_allclose(
        sum(i.get_fdata() for i in images), MEASUREMENT.images.cavity.data, 1e-6
    )
    np.testing.assert_allclose(images[0].affine, AFFINE)


def test_a_tissue_image_needs_a_known_tissue_and_maps(tmp_path):
    with pytest.raises(segment.InputError, match="not one of"):
        MEASUREMENT.tissue_img("bone")
    with pytest.raises(segment.InputError, match="no maps"):
        segment.load(MEASUREMENT.save(tmp_path, maps=False, report=False)).tissue_img("csf")


def test_a_notebook_shows_a_users_text_as_text():
    page = segment.Measurement.from_result(
        build_result('<b>"x"&', flags=(Flag("f", "<i>"),))
    )._repr_html_()
    assert "&lt;b&gt;&quot;x&quot;&amp;" in page
    assert "<i>" not in page
    assert "<td>Intracranial volume</td><td>1440 ± " in page


def test_compare_takes_measurements_or_their_files(tmp_path):
    later = segment.Measurement.from_result(build_result(seed=1, custom=("a", "outside")))
    change = segment.compare(MEASUREMENT, later.save(tmp_path, report=False))
    assert change["change_ml"][0] == pytest.approx(
        later.volume_ml[0, 0] - MEASUREMENT.volume_ml[0, 0]
    )
    tested = change.query("scheme == 'measures'")["region"]
    assert {"hippocampus_left", "evans_index"} <= set(tested)


def test_measure_longitudinal_checks_the_times_before_reading_an_image():
    with pytest.raises(segment.InputError, match="3 times for 2 images"):
        segment.measure_longitudinal(["a.nii", "b.nii"], [0, 1, 2])
