"""Build segment/data/mni.npz: the tissue maps of ICBM 2009a, and its lobes and CSF spaces.

    python -m training.mni CEREBRA_DIRECTORY

It needs the `atlas` extra, and under a minute.
"""

import csv
from pathlib import Path

import click
import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy import ndimage

from segment.image.volume import Array, Volume, apply_affine, build_translation
from segment.registration.nonlinear import TEMPLATE_GRID
from segment.resources import DATA_DIRECTORY
from segment.results import CSF_SPACES, LOBES

# CerebrA's regions by Mindboggle ID. The cortex is grouped as FreeSurfer's lobes are, with the
# anterior cingulate in the frontal lobe and the posterior cingulate in the parietal lobe.
LOBE_IDS = {
    "frontal": (2002, 2003, 2012, 2014, 2017, 2018, 2019, 2020, 2024, 2026, 2027, 2028),
    "parietal": (2008, 2010, 2022, 2023, 2025, 2029, 2031),
    "temporal": (2006, 2007, 2009, 2015, 2016, 2030, 2034, 53, 54),
    "occipital": (2005, 2011, 2013, 2021),
    "insula": (2035,),
}
VENTRICLE_IDS = (14, 15, 43, 44)
NUCLEUS_IDS = (49, 50, 51, 52, 58, 60)
BRAINSTEM_IDS = (16,)
DEEP_GM_IDS, DEEP_WM_IDS = (49, 50, 51, 58), (*BRAINSTEM_IDS, 46, 52, 60)
HINDBRAIN_IDS = (*BRAINSTEM_IDS, 15, 45, 46, 630, 631, 632)
UPPER_OPERCULUM_IDS = (2012, 2018, 2019, 2020, 2022, 2024, 2031)
LOWER_OPERCULUM_IDS = (2030, 2034)
BASAL_IDS = (*BRAINSTEM_IDS, 60, 85)  # with the ventral diencephalon and the optic chiasm

# The extents below are definitions, in mm of the template.
LOBAR_WHITE_MATTER_MM = 5.0  # from the cortex, as in FreeSurfer's wmparc
SYLVIAN_MM = 8.0  # from the insula, or from both opercula
SYLVIAN_MEDIAL_MM = 26.0  # from the midline; the fissure's stem is a basal cistern
CISTERN_MM = 12.0  # from the brainstem, the ventral diencephalon or the chiasm
CONVEXITY_FLOOR_MM = 45.0  # z: above the cingulate gyrus
CONVEXITY_HALF_WIDTH_MM = 35.0
CONVEXITY_Y_MM = (-60.0, 30.0)  # from the precuneus to the genu of the corpus callosum

FINE_GRID = Volume(
    np.empty([2 * length - 1 for length in TEMPLATE_GRID.shape], bool),
    build_translation(TEMPLATE_GRID.affine[:3, 3]),
)
POINTS_MM = apply_affine(FINE_GRID.affine, np.indices(FINE_GRID.shape, np.float32))


def load_volume(image: nib.spatialimages.SpatialImage) -> Volume:
    return Volume(image.get_fdata(dtype=np.float32), image.affine)


def load_cerebra(directory: Path) -> Volume:
    """Load CerebrA with Mindboggle IDs as its values, the same on both sides."""
    labels = load_volume(nib.load(directory / "cerebra_dseg.mgz"))
    identifiers = np.zeros(int(labels.data.max()) + 1, np.int16)
    with (directory / "labels.csv").open() as file:
        for row in csv.DictReader(file):
            identifiers[[int(row["RH Label"]), int(row["LH Labels"])]] = int(row["Mindboggle ID"])
    return labels.with_data(identifiers[labels.data.astype(int)])


def estimate_offset_mm(labels: Volume, gm: Array) -> Array:
    """Find the shift, in half voxels, that best aligns CerebrA's cortex with the template's GM.

    The file was conformed to a grid that lies half a voxel from the template's, by nearest
    neighbour, so its header alone does not give the position of its labels.
    """
    cortex = labels.with_data(labels.data > 2000)
    points, values = POINTS_MM[:, ::3, ::3, ::3], gm[::3, ::3, ::3]
    shifts = (np.indices((5, 5, 5), np.float32).reshape(3, -1).T - 2) / 2
    cortex = cortex.with_data(np.ascontiguousarray(cortex.data, np.float32))
    overlaps = [np.vdot(cortex.sample(points + s[:, None, None, None]), values) for s in shifts]
    return shifts[np.argmax(overlaps)]


def build_regions(identifiers: Array, wm: Array) -> dict[str, Array]:
    """Build the three label maps of the left hemisphere on FINE_GRID."""

    def compute_distance(region_ids: tuple[int, ...]) -> Array:
        return ndimage.distance_transform_edt(~np.isin(identifiers, region_ids)).astype(np.float32)

    x, y, z = POINTS_MM[:, : len(identifiers)]
    lobe_mm = np.array([compute_distance(region_ids) for region_ids in LOBE_IDS.values()])
    cortex_mm, hindbrain_mm = lobe_mm.min(axis=0), compute_distance(HINDBRAIN_IDS)
    deep_mm = compute_distance((*NUCLEUS_IDS, 14, 43))
    cortical = np.array([LOBES.index(f"{name}_left") for name in LOBE_IDS])[lobe_mm.argmin(axis=0)]
    is_central = (deep_mm < cortex_mm) | ((wm > 0.5) & (cortex_mm > LOBAR_WHITE_MATTER_MM))
    lobes = np.where(is_central, LOBES.index("central"), cortical)
    lobes[hindbrain_mm < np.minimum(cortex_mm, deep_mm)] = LOBES.index("posterior_fossa")

    opercula_mm = np.maximum(*map(compute_distance, (UPPER_OPERCULUM_IDS, LOWER_OPERCULUM_IDS)))
    is_sylvian = (np.minimum(lobe_mm[-1], opercula_mm) < SYLVIAN_MM) & (-x > SYLVIAN_MEDIAL_MM)
    is_convexity = (z > CONVEXITY_FLOOR_MM) & (-x < CONVEXITY_HALF_WIDTH_MM)
    is_convexity &= (y > CONVEXITY_Y_MM[0]) & (y < CONVEXITY_Y_MM[1])
    is_basal = (compute_distance(BASAL_IDS) < CISTERN_MM) & (z < 0)
    names = ("sylvian_left", "high_convexity", "basal_cisterns")
    spaces = np.select(
        [is_sylvian, is_convexity, is_basal],
        [CSF_SPACES.index(name) for name in names],
        CSF_SPACES.index("remainder"),
    )
    return {"lobes": lobes, "cortical_lobes": cortical, "csf_spaces": spaces}


def build_template(cerebra_directory: Path) -> None:
    """Write mni.npz. The template is symmetric, so only x <= 0 is stored."""
    gm, wm = (
        load_volume(load(resolution=1)).sample(POINTS_MM, outside=0)
        for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    labels = load_cerebra(cerebra_directory)
    offset_mm = estimate_offset_mm(labels, gm)
    click.echo(f"CerebrA's offset from the template: {offset_mm} mm")
    identifiers = Volume(labels.data, build_translation(-offset_mm) @ labels.affine)
    identifiers = identifiers.resample(FINE_GRID).data
    near_ventricles = ndimage.binary_dilation(np.isin(identifiers, VENTRICLE_IDS), iterations=2)
    # The template classifies deep structures by intensity; the segmentation does so by name.
    is_white, is_grey = np.isin(identifiers, DEEP_WM_IDS), np.isin(identifiers, DEEP_GM_IDS)
    brain = np.minimum(gm + wm, 1)
    wm = np.select([is_white, is_grey], [brain, 0], wm)
    fractions = {
        "gm": np.maximum(brain - wm, 0),
        "wm": wm,
        "ventricles": near_ventricles * (1 - brain),
    }
    half = len(identifiers) // 2 + 1
    arrays = build_regions(identifiers[:half], wm[:half])
    for name, fraction in fractions.items():
        arrays[name] = np.rint(255 * FINE_GRID.with_data(fraction).smooth(0.6).data[:half])
    np.savez_compressed(
        DATA_DIRECTORY / "mni.npz",
        **{name: array[::2, ::2, ::2].astype(np.uint8) for name, array in arrays.items()},
    )


@click.command(help=__doc__)
@click.argument("cerebra_directory", type=click.Path(exists=True, path_type=Path))
def main(cerebra_directory: Path) -> None:
    build_template(cerebra_directory)


if __name__ == "__main__":
    main()
