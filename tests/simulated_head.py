"""One simulated adult, scanned at 2 mm, and shortcuts through the stages before segmentation."""

from functools import cache

import nibabel as nib
from scipy import ndimage

from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import preprocess_scan
from segment.segmentation.icv import compute_icv_mask
from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body
from tests.alterations import build_scan, convert_to_volume


@cache
def _build_phantom():
    return build_body(anatomy_from(seed=500), Person(5, narrowing=0.25))


@cache
def get_head(**protocol):
    """Return the head with its truth. The result is cached: do not modify it."""
    return scan_body(_build_phantom(), Protocol(voxel_mm=(2, 2, 2), **protocol), 1)


def get_scan(**protocol):
    head = get_head(**protocol)
    return build_scan(head.image, head.truth.cavity)


def build_brain_mask():
    """Build a mask that follows the brain's outline, as a brain extraction tool's does."""
    head = get_head()
    is_brain = head.truth.fractions["gm"] + head.truth.fractions["wm"] > 0.5
    closed = ndimage.binary_closing(is_brain, iterations=2)
    return head.image.with_data(ndimage.binary_fill_holes(closed))


def build_inputs(image, **options):
    is_nibabel = isinstance(image, nib.Nifti1Image)
    return ScanInputs(convert_to_volume(image) if is_nibabel else image, **options)


def find_icv(image, **options):
    inputs = build_inputs(image, **options)
    return compute_icv_mask(inputs, preprocess_scan(inputs.scan, inputs.label))


@cache
def get_unaltered_icv():
    return find_icv(get_head().image)


def list_codes(result):
    return [flag.code for flag in result.flags]
