"""A follow-up of any head with a known loss of brain, for tests and benchmarks."""

import numpy as np
from scipy import fft, ndimage

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation

TAPER_MM = 3.0  # depth below the intracranial surface over which a contraction starts
PADDING_MM = 8.0  # room for the new pose


def compute_contraction(icv_mask: Volume, brain_fraction):
    """Return the displacement, in voxels, of a uniform contraction that spares the skull."""
    depth_mm = ndimage.distance_transform_edt(icv_mask.data, icv_mask.spacing_mm)
    taper = ndimage.gaussian_filter(np.minimum(depth_mm / TAPER_MM, 1), 1 / icv_mask.spacing_mm)
    centroid = np.reshape(ndimage.center_of_mass(brain_fraction), (3, 1, 1, 1))
    return (np.indices(icv_mask.shape) - centroid) * taper


def compute_csf_expansion(icv_mask: Volume, brain_fraction):
    """Return a curl-free displacement by which all CSF, in sulci too, replaces brain."""
    csf_fraction = icv_mask.data - brain_fraction
    divergence = brain_fraction - csf_fraction * brain_fraction.sum() / csf_fraction.sum()
    shape, spacing_mm = icv_mask.shape, icv_mask.spacing_mm
    frequencies = np.ix_(*(2 * np.pi * fft.fftfreq(size) for size in shape))
    wave = [k / step for k, step in zip(frequencies, spacing_mm, strict=True)]
    potential = fft.fftn(divergence.astype(np.float32)) / -(sum(k**2 for k in wave) + 1e-12)
    smooth = ndimage.fourier_gaussian(potential, 0.5)
    axes = zip(wave, spacing_mm, strict=True)
    return np.array([fft.ifftn(1j * k * smooth).real / step for k, step in axes])


def simulate_follow_up(scan: Volume, displacement, brain_fraction, loss, seed, noise=0.02):
    """Warp `scan` so that its brain loses the fraction `loss`, in a new pose with new noise.

    `displacement` gives the pattern; its size follows from `loss`, to first order.
    """
    divergence = sum(np.gradient(component, axis=i) for i, component in enumerate(displacement))
    gain = loss * brain_fraction.sum() / (brain_fraction * divergence).sum()
    return simulate_rescan(scan, brain_fraction, seed, noise, gain * displacement)


def simulate_rescan(scan: Volume, brain_fraction, seed, noise=0.02, displacement=None):
    """Give `scan` a new pose, any `displacement` in voxels, and new noise, in one interpolation.

    `noise` is the standard deviation relative to the brain's mean intensity.
    """
    rng = np.random.default_rng(seed)
    padding = np.ceil(PADDING_MM / scan.spacing_mm).astype(int)
    affine, shape = scan.affine @ build_translation(-padding), scan.shape + 2 * padding
    centre = build_translation(apply_affine(scan.affine, np.array(scan.shape) / 2))
    pose = build_rotation(rng.uniform(-4, 4, 3)) @ build_translation(rng.uniform(-3, 3, 3))
    to_source = np.linalg.inv(scan.affine) @ centre @ pose @ np.linalg.inv(centre) @ affine
    index = apply_affine(to_source, np.indices(shape, np.float32))
    if displacement is not None:
        index += [ndimage.map_coordinates(d, index, np.float32, order=1) for d in displacement]
    data = ndimage.map_coordinates(scan.data.astype(np.float32), index, order=3)
    noise_sd = noise * np.average(scan.data, weights=brain_fraction)
    return Volume(np.abs(data + rng.normal(0, noise_sd, shape)).astype(np.float32), affine)
