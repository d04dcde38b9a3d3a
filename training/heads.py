"""Random people and protocols, and a store of the whole heads simulated from them.

The literals are the limits of the draws, which span ordinary adults and common disease.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segment.image.volume import Volume
from segment.results import CONTRASTS
from segment.simulate.body import Person, build_body
from segment.simulate.scanner import Protocol, acquire_image, position_in_scanner
from segment.simulate.shapes import AnatomySurfaces

VOXEL_PROBABILITIES = {
    (1, 1, 1): 0.24,
    (0.85, 0.85, 0.85): 0.03,
    (1, 1, 1.2): 0.06,
    (1.5, 1.5, 1.5): 0.07,
    (2, 2, 2): 0.31,
    (1, 1, 2): 0.03,
    (1, 1, 3): 0.09,
    (1, 1, 5): 0.1,
    (0.9, 0.9, 6): 0.03,
    (3, 3, 3): 0.04,
}
POSES_PER_PERSON = 3


@dataclass(frozen=True, eq=False)
class Example:
    """One simulated head in every contrast."""

    images: dict[str, Volume]
    icv_fraction: Volume  # uint8, where 255 is a whole voxel


def draw_person(rng: np.random.Generator) -> Person:
    def draw_sometimes(probability: float, low: float, high: float) -> float:
        return float(rng.uniform(low, high) * (rng.random() < probability))

    narrowing = draw_sometimes(0.65, 0.15, 0.62)
    return Person(
        seed=int(rng.integers(1 << 30)),
        narrowing=narrowing,
        sulcal_ml=draw_sometimes(0.55, 10, 70),
        dura_mm=draw_sometimes(0.68, 0.45, 1.05),
        atrophy_ml=draw_sometimes(0.3, 10, 130),
        atrophy_boxes=[(), ("front",), ("back",), ("middle",)][rng.integers(4)],
        ventricle_growth_ml=draw_sometimes(0.3, 1.5, 15) ** 2,
        lesion_ml=draw_sometimes(0.35, 3, 35),
        stroke_mm=draw_sometimes(0.1, 12, 26),
        warp_mm=rng.uniform(1, 3),
        size=rng.uniform(0.94, 1.05),
    )


def draw_protocol(rng: np.random.Generator) -> Protocol:
    sizes, probabilities = zip(*VOXEL_PROBABILITIES.items(), strict=True)
    voxel_mm = sizes[rng.choice(len(sizes), p=probabilities)]
    is_box = rng.random() < (0.55 if min(voxel_mm) > 1.4 else 0.25)
    return Protocol(
        voxel_mm=tuple(np.roll(voxel_mm, rng.choice([0, 0, 0, 1, 2])).tolist()),
        noise=rng.uniform(0.07, 0.3) ** 2,
        bias=rng.uniform(0, 0.5),
        tilt_degrees=12,
        apodisation=None if is_box else max(rng.uniform(-0.3, 0.9), 0),
        gap=0.5 * (rng.random() < 0.4),
        seed=int(rng.integers(1 << 30)),
    )


def write_examples(surfaces: AnatomySurfaces, seed: int, directory: Path) -> None:
    """Store one random person, scanned in several ways."""
    rng = np.random.default_rng([seed, 5])
    phantom = build_body(surfaces, draw_person(rng))
    for scan in range(seed * POSES_PER_PERSON, (seed + 1) * POSES_PER_PERSON):
        pose = position_in_scanner(phantom, draw_protocol(rng), scan)
        example = Example(
            {contrast: acquire_image(pose, scan, contrast) for contrast in CONTRASTS},
            pose.grid.with_data(np.rint(255 * sum(pose.fractions.values())).astype(np.uint8)),
        )
        (directory / f"{scan:04}.pickle").write_bytes(pickle.dumps(example))


def read_examples(directory: Path) -> Iterator[Example]:
    for path in sorted(directory.glob("*.pickle")):
        yield pickle.loads(path.read_bytes())
