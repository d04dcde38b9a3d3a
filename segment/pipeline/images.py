"""Per-voxel results as images on the file's own grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, Volume
from segment.pipeline.tissues import TissueFit
from segment.results import TISSUES, Images
from segment.segmentation.classes import OTHER
from segment.segmentation.structures import label_structures
from segment.threads import list_chunks, map_in_threads

DSEG_LABELS = np.array([3, 1, 2, 0], np.uint8)  # the BIDS number of each of TISSUES


@dataclass(frozen=True, eq=False)
class VoxelLabels:
    """Of each voxel of the mask."""

    tissues: Array  # the index in TISSUES of its largest fraction
    structures: Array  # FreeSurfer's number; 0 if the atlas does not fit


def label_voxels(fit: TissueFit) -> VoxelLabels:
    """Give each voxel its largest tissue, and its likeliest structure."""
    largest, maximum = np.zeros(len(fit.model.voxels), np.uint8), fit.fractions[0]
    for tissue, fractions in enumerate(fit.fractions[1:], 1):
        np.maximum(largest, (fractions > maximum) * np.uint8(tissue), out=largest)
        maximum = np.maximum(maximum, fractions)
    structures = label_structures(fit.model.priors, fit.model.voxels, fit.fractions, largest)
    return VoxelLabels(largest, structures * (fit.localisation.anatomy is not None))


def build_output_images(
    scan: Volume, fit: TissueFit, labels: VoxelLabels, custom: Volume | None
) -> Images:
    """Build the maps of a result. `scan` and `custom` are in the file's voxel order."""
    voxels, subregions = fit.model.voxels, fit.localisation.subregions
    has_anatomy, targets = fit.localisation.anatomy is not None, voxels.get_file_indices(scan)

    def build_map(values: Array, convert: Callable[[Array], Array] = np.asarray) -> Volume:
        flat = np.zeros(scan.data.size, np.uint8)
        for chunk in list_chunks(len(voxels)):
            flat[targets[chunk]] = convert(values[chunk])
        return scan.with_data(flat.reshape(scan.shape, order="F"))

    numbers = (subregions.indices + 1).astype(np.uint8)
    numbers[1:] *= has_anatomy
    boxes, compartments, lobes, csf_spaces = map_in_threads(
        lambda table: build_map(subregions.labels, table.take), numbers
    )
    lesions = fit.lesions if has_anatomy else np.zeros(len(voxels))
    *fraction_maps, wmh = map_in_threads(
        lambda fractions: build_map(fractions, lambda part: (part * 255 + 0.5).astype(np.uint8)),
        [*fit.fractions[:OTHER], lesions],
    )
    return Images(
        scan=scan,
        cavity=boxes.with_data((boxes.data > 0).view(np.uint8)),
        fractions=dict(zip(TISSUES, fraction_maps, strict=False)),
        tissues=build_map(labels.tissues, DSEG_LABELS.take),
        boxes=boxes,
        compartments=compartments,
        structures=build_map(labels.structures),
        lobes=lobes,
        csf_spaces=csf_spaces,
        wmh=wmh,
        custom=custom,
    )
