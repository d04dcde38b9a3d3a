"""Write a volume as the DICOM files that a scanner would."""

from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from segment.image.volume import Volume

PATIENT = {"PatientName": "Zzyzx^Quux", "PatientID": "ID987654", "PatientBirthDate": "19310228"}


def write_series(
    directory: Path, volume: Volume, number=5, compression=None, private=(), **tags
) -> list[Path]:
    """Write one classic file per slice, under names that are not in the slices' order.

    `private` lists elements as (tag, VR, value). A callable in `tags` takes the slice index.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1.0, -1, 1, 1]) @ volume.affine
    series, paths = uid.generate_uid(entropy_srcs=[str(number), repr((private, tags))]), []
    for k in range(volume.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(
            volume.data[:, :, k].T.astype(np.uint16, order="C"), "MONOCHROME2", 16
        )
        dataset.update(
            {
                **PATIENT,
                "SOPClassUID": uid.MRImageStorage,
                "Modality": "MR",
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "SeriesInstanceUID": series,
                "SeriesNumber": number,
                "InstanceNumber": k + 1,
                "ImagePositionPatient": _format_decimals((lps @ [0, 0, k, 1])[:3]),
                "ImageOrientationPatient": _format_decimals(
                    (lps[:3, :2] / volume.spacing_mm[:2]).T
                ),
                "PixelSpacing": _format_decimals(volume.spacing_mm[1::-1]),
                "SliceThickness": 1,
                **{key: value(k) if callable(value) else value for key, value in tags.items()},
            }
        )
        for tag, value_representation, value in private:
            dataset.add_new(tag, value_representation, value)
        if compression:
            dataset.compress(compression)
        paths.append(directory / f"Zzyzx.{series[-6:]}.{k * 7919 % 1009}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def _format_decimals(values) -> list[str]:
    return [f"{value:.8f}" for value in np.ravel(values)]
