# /// script
# requires-python = "==3.13.*"
# dependencies = ["antspyx>=0.6.3", "nibabel>=5.5", "SimpleITK>=2.6"]
# ///
"""The peers, as whole processes. They need the `bench` extra.

    python benchmarks/peers.py otsu IMAGE MASK OUT
    uv run benchmarks/peers.py atropos IMAGE MASK OUT

antspyx has no build for a Python after 3.13, so uv gives Atropos the environment named above.
The peers write their maps as bytes, as segment does: floats take longer to compress.
"""

import sys
from pathlib import Path

import numpy as np


def correct_bias(image: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """SimpleITK's N4 at its default settings, fitted at about 4 mm."""
    import SimpleITK as sitk

    # ITK's axes are numpy's reversed, so the transpose of an image from nibabel needs no shuffling.
    whole = sitk.GetImageFromArray(image.T.astype(np.float32))
    inside = sitk.GetImageFromArray(mask.T.astype(np.uint8))
    for volume in (whole, inside):
        volume.SetSpacing(spacing.tolist())
    shrink = np.maximum(np.rint(4 / spacing), 1).astype(int).tolist()
    corrector = sitk.N4BiasFieldCorrectionImageFilter()
    corrector.Execute(sitk.Shrink(whole, shrink), sitk.Shrink(inside, shrink))
    return image / np.exp(sitk.GetArrayFromImage(corrector.GetLogBiasFieldAsImage(whole))).T


def run_atropos(image: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Probabilities of CSF, GM and WM in a T1."""
    import ants

    scan, inside = (
        ants.from_numpy(data.astype(np.float32), spacing=spacing.tolist())
        for data in (correct_bias(image, mask, spacing), mask)
    )
    segmentation = ants.atropos(a=scan, x=inside, i="Kmeans[3]", m="[0.2,1x1x1]", c="[5,0]")
    return _stack_maps([image.numpy() for image in segmentation["probabilityimages"]], np.float32)


def run_otsu(image: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    from skimage.filters import threshold_multiotsu

    corrected = correct_bias(image, mask, spacing)
    low, high = threshold_multiotsu(corrected.T[mask.T], 3)
    dark, bright = corrected < low, corrected >= high
    return _stack_maps([dark & mask, ~(dark | bright) & mask, bright & mask], np.float32)


def _stack_maps(maps: list[np.ndarray], dtype: type) -> np.ndarray:
    """Each map stays in the memory order of a NIfTI file, so writing it shuffles nothing."""
    return np.array([data.T for data in maps], dtype).transpose(0, 3, 2, 1)


def main(method: str, image_path: str, mask_path: str, output_directory: str) -> None:
    import nibabel as nib

    image = nib.load(image_path)
    mask = np.asarray(nib.load(mask_path).dataobj) > 0
    spacing = np.array(image.header.get_zooms(), float)
    peer = {"atropos": run_atropos, "otsu": run_otsu}[method]
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(peer(np.asarray(image.dataobj), mask, spacing)):
        packed = data if data.dtype == np.uint8 else (255 * data + 0.5).astype(np.uint8)
        nib.Nifti1Image(packed, image.affine).to_filename(
            Path(output_directory) / f"{number}.nii.gz"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
