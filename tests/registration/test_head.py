import numpy as np
import pytest

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.io.images import read_image
from segment.preprocessing.intensity import preprocess_scan
from segment.registration.atlas import get_atlas_icv_points
from segment.registration.head import register_to_atlas, update_registration
from segment.results import CONTRASTS
from tests.simulated_head import get_head, get_unaltered_icv


def compute_distance_mm(first, second):
    return np.linalg.norm(apply_affine(first - second, get_atlas_icv_points()), axis=0).mean()


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_each_contrast_is_guessed_and_puts_the_atlas_in_the_true_icv(contrast):
    head = get_head(contrast=contrast)
    actual = register_to_atlas(head.image)
    points_mm = apply_affine(actual.atlas_to_scan, get_atlas_icv_points())
    assert (actual.contrast, actual.fits_atlas, actual.is_skull_stripped) == (contrast, True, False)
    assert head.truth.cavity.sample(points_mm).mean() > 0.95


@pytest.mark.parametrize("degrees", [(30, 0, 0), (-15, 20, 30)])
def test_the_fit_follows_a_rigid_transform_of_the_head(degrees):
    transform = build_translation(np.array([40.0, -25, 60])) @ build_rotation(degrees)
    image = get_head().image
    actual = register_to_atlas(Volume(image.data, transform @ image.affine))
    expected = transform @ get_unaltered_icv().registration.atlas_to_scan
    assert compute_distance_mm(actual.atlas_to_scan, expected) < 0.1


def test_a_wrong_contrast_rejects_nothing_and_an_update_undoes_it():
    image = get_head().image
    wrong = register_to_atlas(image, "pd")
    actual = update_registration(image, wrong, "t1")
    expected = get_unaltered_icv().registration.atlas_to_scan
    assert wrong.fits_atlas
    assert compute_distance_mm(actual.atlas_to_scan, expected) < 0.1


@pytest.mark.parametrize("contrast", [None, "t1"])
def test_a_clinical_flair_in_thick_slices_is_a_head_whatever_is_guessed(shared, contrast):
    image = read_image(shared / "ms_flair/sub-01_FLAIR.nii.gz").volume
    actual = register_to_atlas(preprocess_scan(image, "flair").foreground, contrast)
    assert (actual.fits_atlas, actual.is_skull_stripped) == (True, False)
    assert actual.contrast == (contrast or "flair")
