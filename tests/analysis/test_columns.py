import numpy as np
import pytest

from segment.analysis.columns import read_header, select_classifier_features, select_features
from segment.errors import InputError
from tests.analysis.tables import FEATURES, build_cohort


@pytest.fixture(scope="module")
def table():
    return build_cohort(3, custom=("Hippocampus",)).assign(Thickness_mm=2.5, putamen_ml=9.0)


@pytest.fixture(scope="module")
def header(table):
    return read_header(table)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("ventricles_csf*", ["ventricles_csf_percent_icv"]),
        ("custom_hippocampus_gm*", ["custom_hippocampus_gm_percent_icv"]),
        ("sylvian_left_csf*", ["sylvian_left_csf_percent_icv"]),
        ("front_left_upper_csf*", ["front_left_upper_csf_fraction"]),
        (
            "ventricles_csf_fraction, ventricles_csf_ml",
            ["ventricles_csf_fraction", "ventricles_csf_ml"],
        ),
        ("Hippocampus*", ["hippocampus_left_ml", "hippocampus_right_ml"]),
        ("hippocampus_left_percent_icv", ["hippocampus_left_percent_icv"]),
        (
            "brain_ml,*evans*,callosal*",
            ["brain_ml", "evans_index", "z_evans_index", "callosal_angle_deg"],
        ),
        ("putamen_ml,thickness*", ["putamen_ml", "Thickness_mm"]),
    ],
)
def test_a_pattern_selects_the_size_of_anatomy_and_the_composition_of_a_box(
    header, patterns, expected
):
    assert select_features(header, patterns) == expected


def test_a_size_is_in_ml_where_no_row_has_an_icv(table):
    header = read_header(table.assign(icv_ml=np.nan, ventricles_csf_percent_icv=np.nan))
    assert select_features(header, "ventricles_csf*") == ["ventricles_csf_ml"]


def test_a_pattern_leaves_out_a_covariate(header):
    actual = select_features(header, "*_ml", used=["icv_ml"])
    assert "brain_ml" in actual and "icv_ml" not in actual


def test_the_default_covers_brain_tissues_structures_and_csf_once_each(header):
    actual = select_features(header, None, used=["ICV_ml"])
    expected = {
        "brain_ml",
        "amygdala_left_ml",
        "intracranial_wm_fraction",
        "evans_index",
        *FEATURES,
    }
    expected |= {"frontal_left_gm_percent_icv", "third_ventricle_csf_percent_icv"}
    assert expected <= set(actual)
    assert not {"icv_ml", "brain_se_ml", "third_ventricle_csf_fraction", "age"} & set(actual)
    assert select_classifier_features(header, None) == FEATURES


@pytest.mark.parametrize("pattern", ["pons*", "brain_se_ml", "brain_ml,"])
def test_a_pattern_that_matches_nothing_is_named(header, pattern):
    with pytest.raises(InputError, match="no measurement column matching"):
        select_features(header, pattern)
