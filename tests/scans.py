"""DICOM written straight from the standard, with none of the product's geometry code."""

import copy
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, generate_uid

from oncofed_client.preparation import recipes
from oncofed_client.radiology.reading import find_scan
from oncofed_client.radiology.volume_files import write_nifti
from oncofed_client.source import Location, Source
from oncofed_common.tasks import TASKS, resolve_settings

AXIAL = ((1, 0, 0), (0, 1, 0))
ROWS, COLUMNS, ROW_GAP, COLUMN_GAP = 12, 10, 1.5, 0.8


def ramp(points):
    """Different along every axis, and exact under linear interpolation."""
    return np.asarray(points) @ (7, -11, 17) + 100


def pixel_positions(dataset):
    along, down = np.reshape(np.array(dataset.ImageOrientationPatient, float), (2, 3))
    rows, columns = np.indices((dataset.Rows, dataset.Columns))[..., None]
    row_gap, column_gap = map(float, dataset.PixelSpacing)
    start = np.array(dataset.ImagePositionPatient, float)
    return start + rows * row_gap * down + columns * column_gap * along


def slices(positions=None, orientation=AXIAL, **tags):
    """Of the ramp."""
    positions = [(3, -5, 2.0 * k) for k in range(6)] if positions is None else positions
    common = {
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "PatientID": "p1",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": generate_uid(),
        "Rows": ROWS,
        "Columns": COLUMNS,
        "PixelSpacing": [ROW_GAP, COLUMN_GAP],
        "ImageOrientationPatient": np.round(np.ravel(orientation), 7).tolist(),
    }
    made = []
    for position in positions:
        dataset = Dataset()
        dataset.update(common | tags | {"ImagePositionPatient": np.round(position, 4).tolist()})
        set_pixels(dataset, ramp(pixel_positions(dataset)).round().astype(np.int16))
        made.append(dataset)
    return made


def set_pixels(dataset, pixels, bits=16):
    dataset.set_pixel_data(pixels, "MONOCHROME2", bits)


def save(folder, datasets):
    """With no extensions, and names that say nothing of the order."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / generate_uid()[::-1][:12].replace(".", "0") for _ in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def enhanced(datasets):
    def group(**macros):
        item = Dataset()
        for macro, values in macros.items():
            inner = Dataset()
            inner.update(values)
            setattr(item, macro, [inner])
        return item

    first, whole = datasets[0], copy.deepcopy(datasets[0])
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing
    whole.SOPClassUID = EnhancedCTImageStorage
    whole.SharedFunctionalGroupsSequence = [
        group(
            PlaneOrientationSequence={"ImageOrientationPatient": first.ImageOrientationPatient},
            PixelMeasuresSequence={"PixelSpacing": first.PixelSpacing},
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": one.ImagePositionPatient},
            PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -9 * number},
        )
        for number, one in enumerate(datasets)
    ]
    set_pixels(whole, np.stack([one.pixel_array + 9 * n for n, one in enumerate(datasets)]))
    return whole


def dose_report(**tags):
    report = Dataset()
    report.update({"Modality": "SR", "PatientID": "p1", "StudyInstanceUID": "1.2.3"} | tags)
    report.SOPClassUID, report.SOPInstanceUID = pydicom.uid.XRayRadiationDoseSRStorage, "1.2.9"
    report.file_meta = pydicom.dataset.FileMetaDataset()
    report.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    return report


def read(path, modality=None):
    stored = find_scan(Location.of(str(path), Path()), modality)
    scan, findings = stored.read()
    return scan, {finding.kind: finding for finding in (*findings, *stored.findings)}


def process(task, folder, size=None, point=None, nnunet=None, **scans):
    """One case through its task's recipe, in this process. Each scan is a path or a Scan."""
    locations = {}
    for name, scan in scans.items():
        path = scan if isinstance(scan, Path) else folder / f"{name}.nii"
        if path is not scan:
            write_nifti(scan, path)
        locations[name] = Location(path)
    mask = locations.pop("mask", None)
    recipes._list_folder.clear()
    recipe = recipes.Recipe.of(
        TASKS[task], resolve_settings(task, None, {"input_size": size} if size else {}), nnunet
    )
    found = recipes.FoundCase(recipe, Source(locations, mask, point))
    processed, _ = found.process()
    return processed.volume, {f.kind: f for f in (*processed.findings, *found.findings())}
