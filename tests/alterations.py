"""Preprocessed and damaged copies of a whole-head scan, for tests and benchmarks.

Each alteration takes a `Scan` and returns a nibabel image, as a user's file would load.
"""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
from nibabel.processing import conform
from scipy import fft, ndimage
lazy import SimpleITK as sitk

from segment.image.volume import Volume


@dataclass(frozen=True, eq=False)
class Scan:
    """An image and its intracranial mask, both in RAS voxel order."""

    data: np.ndarray
    affine: np.ndarray
    icv_mask: np.ndarray

    @property
    def spacing_mm(self):
        return nib.affines.voxel_sizes(self.affine)

    @property
    def wm_intensity(self):
        return float(np.percentile(self.data[self.icv_mask], 80))

    def build_image(self, data, voxel_transform=None):
        affine = self.affine if voxel_transform is None else self.affine @ voxel_transform
        return nib.Nifti1Image(np.asarray(data, np.float32), affine)

    def compute_coordinates_mm(self):
        """Return broadcastable x, y and z, measured from the centroid of the intracranial mask."""
        centroid = ndimage.center_of_mass(self.icv_mask)
        axes = zip(self.data.shape, centroid, self.spacing_mm, strict=True)
        return np.ix_(*[(np.arange(size) - origin) * step for size, origin, step in axes])


def build_scan(image: Volume, icv_mask: Volume) -> Scan:
    image = image.to_canonical()
    return Scan(image.data.astype(np.float32), image.affine, icv_mask.to_canonical().data > 0)


def load_scan(image_path, icv_mask_path) -> Scan:
    return build_scan(
        convert_to_volume(nib.load(image_path)), convert_to_volume(nib.load(icv_mask_path))
    )


def convert_to_volume(image) -> Volume:
    """Return the voxels of a nibabel image in their stored type, with its best affine."""
    return Volume(np.asanyarray(image.dataobj), image.affine)


def apply_n4(scan):
    """Remove the bias field with ITK's N4, fitted at 5 mm."""
    image = sitk.GetImageFromArray(scan.data.T.copy())
    image.SetSpacing(scan.spacing_mm.tolist())
    coarse = sitk.Shrink(image, [round(5 / step) for step in scan.spacing_mm])
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([30] * 4)
    n4.Execute(coarse, coarse > 0.3 * scan.wm_intensity)
    log_field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image)).T
    return scan.build_image(scan.data / np.exp(log_field))


def denoise_image(scan, strength=0.05):
    """Apply non-local means over the 26 neighbours; `strength` is relative to white matter."""
    weighted_sum, weight_sum = scan.data.copy(), np.ones_like(scan.data)
    axes = (0, 1, 2)
    for offset in np.array(list(np.ndindex(3, 3, 3))[:13]) - 1:
        shifted = np.roll(scan.data, offset, axes)
        distance = ndimage.uniform_filter((scan.data - shifted) ** 2, 3)
        weight = np.exp(-distance / (2 * (strength * scan.wm_intensity) ** 2))
        weighted_sum += weight * shifted + np.roll(weight * scan.data, -offset, axes)
        weight_sum += weight + np.roll(weight, -offset, axes)
    return scan.build_image(weighted_sum / weight_sum)


def conform_to_uint8(scan):
    """Resample as FreeSurfer does for orig.mgz: 256³ voxels of 1 mm, LIA, trilinear, 8 bits."""
    image = conform(scan.build_image(scan.data), order=1, orientation="LIA")
    data = image.get_fdata(dtype=np.float32)
    data = np.rint(np.clip(data * 255 / np.quantile(data[data > 0], 0.999), 0, 255))
    return nib.Nifti1Image(data.astype(np.uint8), image.affine)


def add_noise(scan, relative_sd=0.03, seed=0):
    """Add Rician noise; `relative_sd` is relative to white matter."""
    noise = np.random.default_rng(seed).standard_normal((2, *scan.data.shape), dtype=np.float32)
    real, imaginary = relative_sd * scan.wm_intensity * noise
    return scan.build_image(np.hypot(scan.data + real, imaginary))


def add_7t_bias_field(scan, peak_gain=1.0):
    """Brighten the centre of the head by `1 + peak_gain`, as the transmit field does at 7 T."""
    x, y, z = scan.compute_coordinates_mm()
    return scan.build_image(scan.data * (1 + peak_gain * np.exp(-(x**2 + y**2 + z**2) / 5000)))


def shift_subvoxel(scan, shift_voxels=0.3):
    """Translate by sinc interpolation, which leaves the resolution unchanged."""
    return scan.build_image(_shift_by_fourier(scan.data, shift_voxels))


def add_mp2rage_background(scan):
    """Fill air and bone with the mid-grey noise of a ratio image."""
    a, b, c, d = np.random.default_rng(0).standard_normal((4, *scan.data.shape), dtype=np.float32)
    noise = 4095 * (0.5 + (a * c + b * d) / (a**2 + b**2 + c**2 + d**2))
    relative = scan.data / scan.wm_intensity
    weight = np.clip((0.2 - relative) / 0.1, 0, 1) * ~ndimage.binary_dilation(scan.icv_mask)
    return scan.build_image((1 - weight) * np.clip(3000 * relative, 0, 4095) + weight * noise)


def thicken_slices(scan, thickness_mm=5.0, spacing_mm=6.0, header_spacing_mm=None):
    """Average into axial slices with a gap between them."""
    step_mm = scan.spacing_mm[2]
    positions = np.arange(scan.data.shape[2]) * step_mm
    centres = np.arange(thickness_mm / 2, positions[-1], spacing_mm)
    weights = np.clip((thickness_mm + step_mm) / 2 - abs(positions[:, None] - centres), 0, step_mm)
    transform = nib.affines.from_matvec(
        np.diag([1, 1, (header_spacing_mm or spacing_mm) / step_mm]), [0, 0, centres[0] / step_mm]
    )
    return scan.build_image(scan.data @ (weights / weights.sum(0)).astype(np.float32), transform)


def omit_slice_gap(scan):
    """Store the slice thickness, 5 mm, as the slice spacing, which is 6 mm."""
    return thicken_slices(scan, header_spacing_mm=5.0)


def scale_voxel_size(scan, factors):
    """Multiply the header's voxel size by `factors`, one for all axes or one for each."""
    return scan.build_image(scan.data, np.diag([*np.broadcast_to(factors, 3), 1]))


def deface_into_brain(scan, erased_fraction=0.04, normal=(0, 0.75, -0.66)):
    """Zero the half-space towards `normal` that holds `erased_fraction` of the ICV."""
    depth = sum(c * axis for c, axis in zip(normal, scan.compute_coordinates_mm(), strict=True))
    limit = np.quantile(depth[scan.icv_mask], 1 - erased_fraction)
    return scan.build_image(scan.data * (depth <= limit))


def strip_and_resample(scan):
    """Strip the skull, then shift by sinc interpolation: the background is faint but not zero."""
    iterations = max(1, round(2 / scan.spacing_mm[0]))
    brain_mask = ndimage.binary_erosion(scan.icv_mask, iterations=iterations)
    return scan.build_image(_shift_by_fourier(scan.data * brain_mask, 0.3))


def overflow_int16(scan, wrap_level=1.4):
    """Store unsigned voxels as signed; those above `wrap_level` x white matter turn negative."""
    data = np.clip(scan.data * 32767 / (wrap_level * scan.wm_intensity), 0, 65535)
    return nib.Nifti1Image(data.astype(np.uint16).view(np.int16), scan.affine)


def scale_sform_to_template(scan):
    """Keep the scanner's grid in the qform, and map the sform (code 4) to a template 8% larger."""
    image = scan.build_image(scan.data)
    image.set_qform(scan.affine, 1)
    image.set_sform(np.diag([1.08, 1.08, 1.08, 1]) @ scan.affine, 4)
    return image


def insert_sphere(scan, volume_ml=56.0, offset_mm=(32, 5, 18), relative_intensity=0.2):
    """Insert a uniform cyst or mass, with 2% noise, at `offset_mm` from the ICV's centroid."""
    radius_mm = (750 * volume_ml / np.pi) ** (1 / 3)
    axes = zip(scan.compute_coordinates_mm(), offset_mm, strict=True)
    distance_mm = np.sqrt(sum((axis - offset) ** 2 for axis, offset in axes))
    weight = np.clip((radius_mm - distance_mm) / scan.spacing_mm.min() + 0.5, 0, 1) * scan.icv_mask
    noise = np.random.default_rng(0).normal(0, 0.02, scan.data.shape)
    content = abs(relative_intensity + noise) * scan.wm_intensity
    return scan.build_image((1 - weight) * scan.data + weight * content)


def enhance_dura(scan, thickness_mm=2.0, relative_intensity=1.5):
    """Brighten the outermost layer of the ICV, as gadolinium does the dura and its sinuses."""
    depth_mm = ndimage.distance_transform_edt(scan.icv_mask, sampling=scan.spacing_mm)
    step_mm = scan.spacing_mm.min()
    weight = np.clip((thickness_mm - depth_mm) / step_mm + 1, 0, 1) * scan.icv_mask
    enhanced = relative_intensity * scan.wm_intensity
    return scan.build_image((1 - weight) * scan.data + weight * enhanced)


def _shift_by_fourier(data, shift_voxels):
    return abs(fft.ifftn(ndimage.fourier_shift(fft.fftn(data), shift_voxels)).real)
