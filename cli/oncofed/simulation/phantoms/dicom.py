"""A phantom's scan as a DICOM series, one file for each slice."""

from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, MRImageStorage, generate_uid

from oncofed_client.radiology.scan import Scan

_CT_INTERCEPT = -1024


def write_series(folder: Path, scan: Scan, modality: str, patient: str, description: str) -> None:
    folder.mkdir(parents=True)
    grid, intercept = scan.grid, _CT_INTERCEPT if modality == "CT" else 0
    stored = np.rint(scan.voxels - intercept).astype(np.int16)
    dataset = Dataset()
    dataset.set_pixel_data(stored[0], "MONOCHROME2", bits_stored=16)
    dataset.SOPClassUID = CTImageStorage if modality == "CT" else MRImageStorage
    dataset.Modality = modality
    dataset.PatientName = "SYNTHETIC^PHANTOM"
    dataset.PatientID = patient
    dataset.StudyInstanceUID = generate_uid(entropy_srcs=[patient])
    dataset.SeriesInstanceUID = generate_uid(entropy_srcs=[patient, description])
    dataset.SeriesDescription = f"synthetic {description}"
    dataset.ImageOrientationPatient = grid.directions.T[:2].ravel().round(6).tolist()
    dataset.PixelSpacing = grid.spacing_mm[1::-1].round(6).tolist()
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, intercept
    for number, pixels in enumerate(stored):
        dataset.SOPInstanceUID = generate_uid(entropy_srcs=[patient, description, str(number)])
        dataset.InstanceNumber = number + 1
        dataset.ImagePositionPatient = grid.position_mm((0, 0, number)).round(4).tolist()
        dataset.PixelData = pixels.tobytes()
        dataset.save_as(folder / f"{number + 1:03}.dcm", enforce_file_format=True)
