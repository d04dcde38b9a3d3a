"""The floor: a process that reads a command's inputs and writes its very files, and no more.

    python benchmarks/floor.py PLAN.json

It has the readers, the compressor and the threads that segment has, so no method could be quicker.
`timing.time_side_by_side` writes the plan.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from isal import igzip


def read_input(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".tsv":
        import pandas as pd

        pd.read_csv(path, sep="\t")
    elif path.is_dir() or path.suffix in (".nrrd", ".mha"):
        import SimpleITK as sitk

        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
        sitk.ReadImage(files)
    else:
        import nibabel as nib
        import numpy as np

        if path.suffix in (".gz", ".mgz"):
            kind = nib.MGHImage if path.suffix == ".mgz" else nib.Nifti1Image
            image = kind.from_bytes(igzip.decompress(path.read_bytes()))
        else:
            image = nib.load(path, mmap=False)
        np.asarray(image.dataobj)


def write_output(name: str, source: str) -> None:
    content, path = Path(source).read_bytes(), Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(igzip.compress(content, 1) if path.suffix == ".gz" else content)


def main(plan_path: str) -> None:
    plan = json.loads(Path(plan_path).read_bytes())
    inputs = list(map(Path, plan["inputs"]))
    for path in inputs[:1]:  # alone, because it does the imports
        read_input(path)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(read_input, inputs[1:]))
        list(pool.map(write_output, plan["outputs"], plan["outputs"].values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
