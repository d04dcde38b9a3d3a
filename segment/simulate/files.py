"""Simulated heads on disk: the images in one directory, and their truth in its `truth/`."""

from collections.abc import Callable
from pathlib import Path

from segment.errors import InputError
from segment.image.volume import Volume
from segment.io.atomic import check_writable, stage_files
from segment.io.names import CONTRAST_SUFFIXES
from segment.io.nifti import write_image
from segment.io.tables import write_tsv
from segment.simulate.body import build_body
from segment.simulate.cohort import Participant
from segment.simulate.head import SimulatedHead, anatomy_from, scan_body
from segment.simulate.scanner import Protocol
from segment.threads import map_in_threads


def write_head(head: SimulatedHead, directory: Path, name: str) -> Path:
    """Write a scan and its true maps under the stem `name`, and return the scan's path."""
    truth = head.truth
    path = directory / f"{name}_{CONTRAST_SUFFIXES[truth.protocol.contrast]}.nii.gz"
    volumes = {path: head.image, directory / "truth" / f"{name}_desc-icv_mask.nii.gz": truth.cavity}
    for tissue in ("csf", "gm", "wm"):
        target = directory / "truth" / f"{name}_label-{tissue.upper()}_probseg.nii.gz"
        volumes[target] = truth.grid.with_data(truth.fractions[tissue])

    def write_volume(target: Path) -> None:
        with stage_files(target.parent, target.name, [target.name]) as staging:
            write_image(volumes[target], staging / target.name)

    map_in_threads(write_volume, volumes)
    return path


def write_study(
    directory: Path,
    participants: list[Participant],
    protocol: Protocol,
    labels: Volume | None = None,
    overwrite: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> None:
    """Write a scan of each participant, and a `participants.tsv` that `segment cohort` takes.

    Parameters
    ----------
    directory
        The output directory.
    participants, protocol
        Who is scanned, and how.
    labels
        The label map of every head. By default each is drawn from the atlas.
    overwrite
        Whether to replace an earlier simulation.
    progress
        Called with the name of each scan once it is written.
    """
    existing = [
        *directory.glob("participants.tsv"),
        *directory.glob("sub-*.nii.gz"),
        *directory.glob("truth"),
    ]
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists. Choose another directory, or give --overwrite.")
    check_writable(directory)
    anatomy = None if labels is None else anatomy_from(labels)
    rows, truths = [], []
    for participant in participants:
        body = build_body(anatomy or anatomy_from(seed=participant.person.seed), participant.person)
        head = scan_body(body, protocol, participant.person.seed)
        image = write_head(head, directory, participant.participant_id)
        key = {"participant_id": participant.participant_id}
        rows.append(
            {
                **key,
                "image": image.name,
                "age": participant.age,
                "sex": participant.sex,
                "group": participant.group,
            }
        )
        truths.append({**key, **{f"{part}_ml": ml for part, ml in head.truth.volume_ml.items()}})
        progress(image.name)
    for table, path in ((rows, "participants.tsv"), (truths, "truth/volumes.tsv")):
        write_tsv(directory / path, {column: [row[column] for row in table] for column in table[0]})
