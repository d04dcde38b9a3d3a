"""Make everything in segment/data. Run it again to resume.

    python -m training ../shared/data WORK_DIRECTORY [STAGE]...

It needs the `training` extra and 12 GB in WORK_DIRECTORY. Each stage uses those before it.
"""

import subprocess
import sys
from pathlib import Path

import click
import numpy as np

from segment.resources import DATA_DIRECTORY
from segment.results import CONTRASTS
from segment.simulate import anatomy_from
from training.atlas import align_label_maps, build_atlas
from training.datasets import TRAINING_MAPS
from training.heads import read_examples, write_examples
from training.mni import build_template
from training.structures import build_structure_atlas
from training.surface import fit_surface_model
from training.unet.label_maps import write_label_maps
from training.unet.train import export_weights, train_unet

PERSON_COUNT, DRAWN_COUNT = 72, 8  # for the surface model; the last few are drawn from the atlas


def list_label_maps(data_directory: Path) -> list[Path]:
    return [data_directory / "anatomy" / f"head-{n:02}_dseg.nii.gz" for n in TRAINING_MAPS]


def make_atlas(data_directory: Path, work_directory: Path) -> None:
    heads = align_label_maps(list_label_maps(data_directory), np.random.default_rng(0))
    build_atlas(heads, np.random.default_rng(1))
    for seed in range(PERSON_COUNT):
        is_drawn = seed >= PERSON_COUNT - DRAWN_COUNT
        surfaces = anatomy_from(seed=seed) if is_drawn else heads[seed % len(heads)]
        write_examples(surfaces, seed, work_directory)


def make_surface_models(_: Path, work_directory: Path) -> None:
    for contrast in CONTRASTS:
        output_path = DATA_DIRECTORY / f"cavity_{contrast}.npz"
        fit_surface_model(read_examples(work_directory), contrast, output_path)


def make_unet(data_directory: Path, work_directory: Path) -> None:
    maps_path, checkpoint_path = work_directory / "maps.npz", work_directory / "unet.pt"
    write_label_maps(list_label_maps(data_directory), maps_path)
    build_structure_atlas(maps_path)
    train_unet(maps_path, checkpoint_path)
    export_weights(checkpoint_path, DATA_DIRECTORY / "unet.npz")


def run_module(name: str, *arguments: Path) -> None:
    """Run a stage that measures scans, in a new process, which loads the new data files."""
    subprocess.run([sys.executable, "-m", f"training.{name}", *arguments], check=True)


STAGES = {
    "atlas": make_atlas,
    "surface": make_surface_models,
    "mni": lambda data_directory, _: build_template(data_directory / "cerebra"),
    "unet": make_unet,
    "uncertainty": lambda *_: run_module("uncertainty"),
    "reference": lambda data_directory, work: run_module("reference", data_directory, work / "ixi"),
}


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
def main(data_directory: Path, work_directory: Path, stages: tuple[str, ...]) -> None:
    work_directory.mkdir(parents=True, exist_ok=True)
    for name, make in STAGES.items():
        marker_path = work_directory / f"{name}.done"
        if name in stages or not (stages or marker_path.exists()):
            make(data_directory, work_directory)
            marker_path.touch()


if __name__ == "__main__":
    main()
