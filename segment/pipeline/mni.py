"""Spatial normalization to MNI space (`--mni`), and atlases defined there (`--atlas`)."""

import numpy as np

from segment.errors import InputError
from segment.image.morphology import dilate_mask
from segment.image.volume import (
    Array,
    Volume,
    apply_affine,
    apply_separable,
    build_translation,
    find_bounding_box,
    upsample,
)
from segment.registration.nonlinear import (
    FINE_LEVELS,
    Warp,
    build_gaussian_kernel,
    compute_jacobian_determinant,
    load_template_map,
    register_to_mni,
    remove_folds,
)
from segment.results import Images, MniImages
from segment.segmentation.anatomy import CoarseAnatomy

# 1.5 mm is usual in voxel-based morphometry. The box holds the CSF around an atrophic brain.
MNI_SPACING_MM = 1.5
MNI_GRID = Volume(
    np.empty((129, 153, 127), bool),
    build_translation(np.array([-96.0, -132.0, -84.0])) @ np.diag([*[MNI_SPACING_MM] * 3, 1]),
)
FIELD_SPACING_MM = 2.0  # of the field over the scan: that of the finest level of registration
FIELD_STEPS_PER_MM = 64  # displacements are rounded, which halves the size of their files
CONSERVATION_SIGMA_MM = 6.0  # smooths away the pattern of the thickest slices
ATLAS_MARGIN_VOXELS = 2  # of 2 mm around the template's brain: MNI templates differ by less
MAX_OUTSIDE_FRACTION = 0.03  # of an atlas; AAL, drawn on another MNI template, has under 0.01
WHOLE_BRAIN_ML = 700.0  # an atlas with more than this reaches the surface of the cerebrum
MAX_SURFACE_GAP_MM = 4.0  # median over five directions; real brains are smaller than the template
MAX_MNI_OFFSET_MM = 10.0  # a scan whose affine moves the brain further is not in MNI space


def refine_warp(anatomy: CoarseAnatomy, warp: Warp, scan: Volume) -> Warp:
    """Continue the quick registration `warp` of `anatomy` to 2 mm, within the view of `scan`."""
    gm, wm, ventricles = (
        anatomy.labels.with_data(anatomy.fractions[name]) for name in ("gm", "wm", "ventricles")
    )
    return register_to_mni(gm, wm, ventricles, warp.atlas_to_scan, scan, FINE_LEVELS, warp)


def normalize_images(images: Images, bias_corrected: Volume, warp: Warp) -> MniImages:
    """Resample the tissue fractions and the scan to MNI_GRID, and tabulate both transforms.

    Parameters
    ----------
    images
        The fractions and the intracranial mask, on the scan's grid.
    bias_corrected
        The corrected scan, on any grid in the scan's world. Only intracranial voxels are kept.
    warp
        Registration of the scan to MNI space.

    Returns
    -------
    MniImages
        The sum of a modulated map, times its voxel volume, is the tissue's native volume.
    """
    box = find_bounding_box(images.cavity.data, 2)
    icv = images.cavity.crop(box)
    mni_mm = _compute_coordinates(MNI_GRID)
    scan_mm, jacobian = _invert_warp(warp, mni_mm, icv)
    icv_fraction = icv.sample(scan_mm, outside=0)
    inside = icv_fraction > 0
    points_mm = scan_mm[:, inside]

    def build_volume(values: Array) -> Volume:
        data = np.zeros(MNI_GRID.shape, np.float32)
        data[inside] = values
        return MNI_GRID.with_data(data)

    fractions = {
        tissue: build_volume(volume.crop(box).sample(points_mm) / 255)
        for tissue, volume in images.fractions.items()
    }
    native_ml = _bin_native_volumes(images, warp)
    modulated = {
        tissue: volume.with_data(_conserve_volume(volume.data * jacobian, native_ml[tissue]))
        for tissue, volume in fractions.items()
    }
    scan_grid = _build_enclosing_grid(images.scan)
    grid_mm = _compute_coordinates(scan_grid)
    return MniImages(
        fractions=fractions,
        modulated=modulated,
        scan=build_volume(bias_corrected.sample(points_mm, 0) * (icv_fraction[inside] >= 0.5)),
        scan_to_mni=_build_field(MNI_GRID, scan_mm - mni_mm),
        mni_to_scan=_build_field(scan_grid, warp.map_to_mni(grid_mm) - grid_mm),
    )


def warp_atlas(atlas: Volume, warp: Warp, grid: Volume) -> Volume:
    """Resample a label image in MNI space to `grid`, in the scan's world, by nearest neighbour."""
    # The warp is smooth, so it is evaluated about every 2 mm and interpolated.
    strides = grid.get_block_factors(FIELD_SPACING_MM)
    nodes = Volume(
        np.empty(np.array(grid.shape) // strides + 2, bool), grid.affine @ np.diag([*strides, 1])
    )
    labels = Volume(np.pad(atlas.data, 1), atlas.affine @ build_translation(np.full(3, -1)))
    index = apply_affine(np.linalg.inv(labels.affine), warp.map_to_mni(_compute_coordinates(nodes)))
    flat_index = np.zeros(grid.shape, np.intp)
    for positions, length in zip(index, labels.shape, strict=True):
        flat_index *= length
        flat_index += (
            np.rint(upsample(nodes.with_data(positions), grid)).clip(0, length - 1).astype(np.int32)
        )
    return grid.with_data(labels.data.ravel().take(flat_index))


def validate_atlas(
    atlas: Volume, label: str, scan: Volume | None = None, atlas_to_scan: Array | None = None
) -> None:
    """Raise InputError unless the labels of `atlas` lie where the template's brain is.

    Parameters
    ----------
    atlas
        A label image, in which 0 is the background.
    label
        Its name in messages.
    scan, atlas_to_scan
        If given, an atlas on the grid of a scan that is not itself in MNI space is rejected too.
    """
    reason = _find_misplacement(atlas)
    if scan is not None and atlas_to_scan is not None and not reason:
        corners = np.array([[60.0, -60, 0, 0, 0], [0, 0, 60, -90, 0], [0, 0, 0, 0, 70]])
        offset_mm = np.linalg.norm(apply_affine(atlas_to_scan, corners) - corners, axis=0).max()
        if offset_mm > MAX_MNI_OFFSET_MM and atlas.to_canonical().has_same_grid(
            scan.to_canonical()
        ):
            reason = f"it is on the grid of the scan, which lies {offset_mm:.0f} mm from that space"
    if reason:
        raise InputError(
            f"{label} is not in MNI space: {reason}. Check its header, or pass labels that "
            "were drawn on the scan itself as regions (--regions)."
        )


def _find_misplacement(atlas: Volume) -> str:
    """Give the evidence that `atlas` is not in MNI space, or "" if there is none."""
    points_mm = apply_affine(atlas.affine, np.array(np.nonzero(atlas.data), np.float32))
    if not points_mm.size:
        return "it has no labelled voxel"
    gm, wm, ventricles = map(load_template_map, ("gm", "wm", "ventricles"))
    brain = allowed = gm.data + wm.data + ventricles.data > 0.5
    for _ in range(ATLAS_MARGIN_VOXELS):
        allowed = dilate_mask(allowed)
    outside = 1 - float(gm.with_data(allowed).sample(points_mm, outside=0).mean())
    if outside > MAX_OUTSIDE_FRACTION:
        return (
            f"{outside:.0%} of its labelled voxels lie outside the template's brain "
            f"(maximum {MAX_OUTSIDE_FRACTION:.0%})"
        )
    brain_mm = apply_affine(gm.affine, np.array(np.nonzero(brain), np.float32))
    # The lower face is left out, as many atlases have no cerebellum.
    faces = [np.r_[mm[:2].min(axis=1), mm.max(axis=1)] for mm in (points_mm, brain_mm)]
    gap_mm = np.median(np.abs(faces[0] - faces[1]))
    if points_mm.shape[1] * atlas.voxel_ml > WHOLE_BRAIN_ML and gap_mm > MAX_SURFACE_GAP_MM:
        return (
            f"its outline lies {gap_mm:.0f} mm from that of the template's brain "
            f"(maximum {MAX_SURFACE_GAP_MM:.0f} mm)"
        )
    return ""


def _invert_warp(warp: Warp, mni_mm: Array, icv: Volume) -> tuple[Array, Array]:
    """Find each voxel of MNI_GRID in the scan, and the native volume per unit of MNI volume."""
    nodes = MNI_GRID.crop((slice(None, None, 2),) * 3)
    nodes_mm = warp.map_to_scan(_compute_coordinates(nodes))
    scan_mm = np.array([upsample(nodes.with_data(axis), MNI_GRID) for axis in nodes_mm])
    # Interpolation suffices outside the head; inside, it is the first estimate.
    near_icv = nodes.with_data(dilate_mask(icv.sample(nodes_mm, outside=0) > 0))
    selection = upsample(near_icv, MNI_GRID) > 0.5
    scan_mm[:, selection] = warp.map_to_scan(mni_mm[:, selection], scan_mm[:, selection])
    atlas_mm = apply_affine(np.linalg.inv(warp.atlas_to_scan), scan_mm)
    displacement = remove_folds((atlas_mm - mni_mm) / MNI_SPACING_MM)
    scale = abs(float(np.linalg.det(warp.atlas_to_scan)))
    return (
        apply_affine(warp.atlas_to_scan, mni_mm + displacement * MNI_SPACING_MM),
        compute_jacobian_determinant(displacement) * scale,
    )


def _bin_native_volumes(images: Images, warp: Warp) -> dict[str, Array]:
    """Add each intracranial voxel's tissue volumes, in ml, to the MNI voxel that it maps to."""
    index = np.nonzero(images.cavity.data)
    mni_mm = warp.map_to_mni(apply_affine(images.cavity.affine, np.array(index, np.float32)))
    nearest = np.rint(apply_affine(np.linalg.inv(MNI_GRID.affine), mni_mm)).astype(np.intp)
    bins = np.ravel_multi_index(tuple(nearest), MNI_GRID.shape, mode="clip")
    return {
        tissue: np.bincount(
            bins, volume.data[index] * (volume.voxel_ml / 255), MNI_GRID.data.size
        ).reshape(MNI_GRID.shape)
        for tissue, volume in images.fractions.items()
    }


def _conserve_volume(modulated: Array, native_ml: Array) -> Array:
    """Scale a modulated map smoothly, so that each neighbourhood holds its native volume.

    A finite-difference Jacobian leaks volume across the wall of a large ventricle. Binning has no
    such bias, but it aliases, so it sets only the low spatial frequencies.
    """
    sigma = CONSERVATION_SIGMA_MM / MNI_SPACING_MM
    kernels = [build_gaussian_kernel(length, sigma)[::4] for length in MNI_GRID.shape]
    kernels = [kernel / kernel.sum(axis=0) for kernel in kernels]  # a partition of unity
    expected, actual = (apply_separable(array, kernels) for array in (native_ml, modulated))
    ratio = expected / (actual * MNI_GRID.voxel_ml + 1e-6)
    return modulated * apply_separable(ratio, [kernel.T for kernel in kernels])


def _build_enclosing_grid(scan: Volume) -> Volume:
    """Build a grid along the world's axes that covers the scan: ITK ignores a field beyond it."""
    corners = np.indices((2, 2, 2)).reshape(3, -1) * np.array(scan.shape)[:, None] - 0.5
    corners_mm = apply_affine(scan.affine, corners)
    shape = np.ceil(np.ptp(corners_mm, axis=1) / FIELD_SPACING_MM).astype(int) + 1
    affine = build_translation(corners_mm.min(axis=1)) @ np.diag([*[FIELD_SPACING_MM] * 3, 1])
    return Volume(np.empty(shape, bool), affine)


def _build_field(grid: Volume, displacement_mm: Array) -> Volume:
    rounded = np.rint(displacement_mm * FIELD_STEPS_PER_MM) / FIELD_STEPS_PER_MM
    return grid.with_data(np.moveaxis(rounded, 0, -1))


def _compute_coordinates(grid: Volume) -> Array:
    return apply_affine(grid.affine, np.indices(grid.shape, np.float32))
