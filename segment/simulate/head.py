"""A simulated scan with its truth, from the atlas or from a label map."""

from dataclasses import dataclass
from importlib import import_module

from threadpoolctl import threadpool_limits

from segment.image.volume import Volume
from segment.registration.search import register_head
from segment.simulate.body import DigitalPhantom, Person, build_body
from segment.simulate.draw import draw_labels
from segment.simulate.materials import draw_intensities, map_labels_to_materials
from segment.simulate.scanner import Pose, Protocol, acquire_image, position_in_scanner
from segment.simulate.shapes import AnatomySurfaces, extract_surfaces, resample_to_millimetre_grid
from segment.threads import run_concurrently


@dataclass(frozen=True, eq=False)
class SimulatedHead:
    """A simulated scan, and the truth about it."""

    image: Volume
    truth: Pose  # `volume_ml`, `fractions`, `cavity` and `compartments`


def anatomy_from(labels: Volume | None = None, seed: int = 0) -> AnatomySurfaces:
    """Extract the surfaces from which `build_body` builds a phantom.

    Parameters
    ----------
    labels
        A whole-head label map: FreeSurfer's numbers inside the skull, 515 for bone and 507 for
        soft tissue. Without it, one is drawn from the atlas.
    seed
        Of that draw.
    """
    if labels is None:
        drawn, _ = run_concurrently(
            lambda: draw_labels(seed), lambda: import_module("scipy.ndimage")
        )
        return extract_surfaces(*drawn)
    resampled = resample_to_millimetre_grid(labels)
    synthetic_t1 = resampled.with_data(draw_intensities(0)[map_labels_to_materials(resampled.data)])
    return extract_surfaces(
        resampled, register_head(synthetic_t1.downsample(2), contrast="t1").atlas_to_scan
    )


def scan_body(body: DigitalPhantom, protocol: Protocol, seed: int) -> SimulatedHead:
    """Simulate one scan of a phantom.

    Parameters
    ----------
    body
        From `build_body`.
    protocol
        The contrast, voxel size, noise and artefacts.
    seed
        Draws the pose, noise and bias field, so another seed gives a test-retest scan.
    """
    with threadpool_limits(1, "blas"):  # planes are shared between threads already
        pose = position_in_scanner(body, protocol, seed)
        return SimulatedHead(acquire_image(pose, seed), pose)


def simulate_head(
    seed: int = 0,
    voxel_mm: float | tuple[float, float, float] = 1.0,
    contrast: str = "t1",
    labels: Volume | None = None,
) -> SimulatedHead:
    """Simulate a scan of a healthy adult, with the defaults of `Person` and `Protocol`.

    Parameters
    ----------
    seed
        Draws the anatomy and the scan.
    voxel_mm
        One size, or one for each of the right, anterior and superior axes.
    contrast
        One of "t1", "t2", "pd" and "flair".
    labels
        As in `anatomy_from`.
    """
    spacing_mm = voxel_mm if isinstance(voxel_mm, tuple) else (voxel_mm, voxel_mm, voxel_mm)
    body = build_body(anatomy_from(labels, seed), Person(seed))
    return scan_body(body, Protocol(contrast, spacing_mm), seed)
