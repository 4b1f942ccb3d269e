"""NIfTI, NRRD and MetaImage files, each of which holds a scan, its phases or a mask."""

import re
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk  # noqa: N813
from numpy.typing import NDArray

from oncofed_client.findings import STAYS_IN_HOSPITAL, Finding, UnusableImageError
from oncofed_client.radiology.containers import DAMAGED, Container
from oncofed_client.radiology.itk_files import (
    METAIMAGE_SUFFIXES,
    NRRD_SUFFIXES,
    ItkContainer,
    find_data_file,
)
from oncofed_client.radiology.mask_files.checks import require_labels
from oncofed_client.radiology.mask_files.selection import Segment, select_segments
from oncofed_client.radiology.scan import AIR_HU, Scan

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_SUFFIXES = (*NIFTI_SUFFIXES, *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES)
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".hdr", ".img"), "an Analyze or NIfTI .hdr and .img pair"),
    **dict.fromkeys((".mgh", ".mgz"), "FreeSurfer's MGH format"),
    **dict.fromkeys((".par", ".rec"), "Philips's PAR/REC format"),
    ".mnc": "the MINC format",
}
_AIR_BY_MODALITY = {"CT": AIR_HU, "MR": 0}
_VOLUME_SELECTOR = re.compile(r"(?:(?:phase|layer)\s*)?([0-9]{1,9})", re.IGNORECASE)


def is_volume_file(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(_SUFFIXES)


def find_volume_file(path: Path) -> Path:
    """Return the only volume file directly in `path`, which is known to hold no DICOM."""
    files = sorted(filter(is_volume_file, path.iterdir())) if path.is_dir() else []
    if len(files) == 1:
        return files[0]
    if files:
        raise UnusableImageError(
            f"it holds no DICOM, and {len(files)} volume files, such as {files[0].name}; name one"
        )
    if name := _UNSUPPORTED_FORMATS.get(path.suffix.lower()):
        raise UnusableImageError(
            f"{name} is not read; save it as .nii.gz, or give the DICOM series"
        )
    raise UnusableImageError("it holds no DICOM, and is not a NIfTI, NRRD or MetaImage file")


@dataclass(frozen=True)
class VolumeFile:
    path: Path
    selector: str = ""  # a phase or layer, from 1, or the names of segments
    modality: str | None = None
    is_mask: bool = False

    def list_files(self) -> list[Path]:
        """Return every file that `read` depends on."""
        data_file = None if self._is_nifti else find_data_file(self.path)
        return [self.path, data_file] if data_file else [self.path]

    def read(self) -> tuple[Scan, list[Finding]]:
        try:
            container = self._open()
            is_segmentation = self.path.name.lower().endswith(".seg.nrrd") or container.segments
            if is_segmentation and self.modality:
                raise UnusableImageError("it is a segmentation; give it in the mask column")
            read_voxels = self._read_mask if self.is_mask or is_segmentation else self._read_image
            voxels, findings = read_voxels(container)
        except RuntimeError, OSError, EOFError, ValueError, LookupError, OverflowError, zlib.error:
            raise UnusableImageError(DAMAGED) from None
        return Scan(voxels, container.grid), [*container.findings, *findings]

    @property
    def _is_nifti(self) -> bool:
        return self.path.name.lower().endswith(NIFTI_SUFFIXES)

    def _open(self) -> Container:
        if not self._is_nifti:
            return ItkContainer(self.path)
        from oncofed_client.radiology.nifti_files import NiftiContainer  # slow to import

        return NiftiContainer(self.path)

    def _select_volume(self, count: int) -> int:
        """Return the index that the selector names, of `count` volumes."""
        advice = f"Add #1 to #{count} to the path to select one, as in {self.path.name}#2"
        if not self.selector and count > 1:
            raise UnusableImageError(f"it is not one 3D volume but {count} phases. {advice}")
        match = _VOLUME_SELECTOR.fullmatch(self.selector or "1")
        if not match or not 1 <= int(match[1]) <= count:
            advice = advice if count > 1 else "It has one volume, so remove the selector"
            raise UnusableImageError(f"it has no phase #{self.selector}. {advice}")
        return int(match[1]) - 1

    def _read_image(self, container: Container) -> tuple[NDArray[Any], list[Finding]]:
        (voxels,) = container.read_volumes([self._select_volume(container.volume_count)])
        if voxels.dtype.kind != "f" or np.isfinite([voxels.min(), voxels.max()]).all():
            return voxels, []
        missing = np.isnan(voxels)
        air = _AIR_BY_MODALITY.get(self.modality or "")
        if air is None or missing.all() or np.isinf(voxels).any():
            count = np.count_nonzero(~np.isfinite(voxels))
            raise UnusableImageError(f"it holds {count:,} values that are not finite")
        voxels[missing] = air  # resampling tools write NaN outside the field of view
        text = f"{missing.sum():,} values that are not finite (NaN) were read as air"
        return voxels, [Finding("missing values", text)]

    def _read_mask(self, container: Container) -> tuple[NDArray[Any], list[Finding]]:
        if container.segments:
            return self._read_segments(container)
        count = container.volume_count
        indices = [self._select_volume(count)] if self.selector else range(count)
        volumes = (np.nan_to_num(own, copy=False) for own in container.read_volumes(indices))
        if len(indices) == 1:
            (labels,) = volumes
            return labels, []
        union = np.zeros(container.grid.size[::-1], bool)
        for labels in volumes:
            require_labels(labels)
            union |= labels != 0
        if union.all():
            raise UnusableImageError(
                f"its {count} layers cover every voxel, so one is the background. "
                f"Add #1 to #{count} to the path to select a layer"
            )
        return union, []

    def _read_segments(self, container: Container) -> tuple[NDArray[Any], list[Finding]]:
        listed = [Segment(n, own.name) for n, own in enumerate(container.segments, start=1)]
        selected, findings = select_segments(listed, self.selector)
        layers = list(container.read_volumes(range(container.volume_count)))
        union = np.zeros(container.grid.size[::-1], bool)
        for segment in selected:
            _, layer, label_value = container.segments[segment.number - 1]
            union |= layers[layer] != 0 if label_value is None else layers[layer] == label_value
        return union, findings


def read_volume_file(path: Path) -> Scan:
    """Return the file's only volume, without the findings about its header."""
    return VolumeFile(path).read()[0]


def write_nifti(scan: Scan, path: Path) -> None:
    image = scan.image()
    image.SetMetaData("ITK_FileNotes", STAYS_IN_HOSPITAL)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name.lower())
        sitk.WriteImage(image, draft)
        draft.chmod(0o600)
        draft.replace(path)
