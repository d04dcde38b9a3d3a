"""The built-in reference ranges, and the code that fits them."""

import subprocess
import sys
from copy import replace

import numpy as np
import pytest

from segment.analysis.norms import apply_norms, calibrate_norms, load_builtin_norms
from segment.io.results import write_result
from tests.analysis.tables import build_cohort, get_codes
from tests.builders import build_result
from training.reference import FEATURES, cross_validate

RESULT = build_result(images=False)


@pytest.fixture(scope="module")
def norms():
    return load_builtin_norms()


def test_the_reference_covers_every_measure_and_states_its_population_and_licence(norms):
    assert set(norms.features) == set(FEATURES)
    assert "IXI" in norms.population and "CC BY-SA 3.0" in norms.credit


def test_with_age_the_ventricles_grow_and_grey_matter_shrinks(norms):
    ventricles, grey_matter = (
        norms.compute_age_curves(name, [50])[1][0]
        for name in ("ventricles_csf_ml", "intracranial_gm_ml")
    )
    assert ventricles[-1] > 1.5 * ventricles[0] and grey_matter[-1] < grey_matter[0]


@pytest.mark.parametrize(
    ("age", "codes"), [(74, []), (9, ["outside_norms"]), (95, ["outside_norms"])]
)
def test_only_an_age_within_the_reference_gets_centiles(norms, age, codes):
    actual = apply_norms(RESULT, norms, {"age": age, "sex": "Female"})
    assert get_codes(actual) == codes
    assert actual.to_frame().centile.isna().eq(bool(codes)).all()


def test_another_contrast_is_flagged_and_flair_lesions_are_not_scored(norms):
    for contrast, codes in (("t1+flair", []), ("flair", ["other_protocol"])):
        result = replace(RESULT, protocol=RESULT.protocol | {"contrast": contrast})
        actual = apply_norms(result, norms, {"age": 60, "sex": "M"})
        assert get_codes(actual) == codes
        assert [score.feature for score in actual.scores if np.isnan(score.z)] == ["wmh_ml"]


def test_a_calibrated_reference_keeps_its_licence_and_is_centred_on_the_site(norms):
    local = calibrate_norms(norms, build_cohort(12).assign(age=60, sex="F"))
    assert local.credit == norms.credit and "12 local controls" in local.population
    assert apply_norms(RESULT, local, {"age": 60, "sex": "F"}).to_frame().z.abs().max() < 1


def test_scoring_imports_no_slow_library(tmp_path):
    write_result(RESULT, tmp_path)
    code = (
        "import sys; from segment.analysis import norms;"
        "from segment.io.results import read_result;"
        "scores = norms.apply_norms(read_result(sys.argv[1]), norms.load_builtin_norms(),"
        " {'age': 60, 'sex': 'F'}); scores.columns(); scores.compute_age_curves('brain_ml');"
        "print(*sorted({'pandas', 'scipy', 'sklearn', 'statsmodels'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "\n"


def test_cross_validation_gives_the_nominal_rate_for_normal_measures():
    z = cross_validate(build_cohort(60).assign(status="ok", flags="", protocol="t1 2x2x2mm"))
    assert 0.03 < (z.abs() > 1.96).mean(axis=None) < 0.08
