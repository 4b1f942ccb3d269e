"""A case's MRI sequences, registered to one of them so that each can be read on any grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk  # noqa: N813

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.mri_artifacts import is_blank, require_mri_values
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.registration import register
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.morphology import Mask

_MIN_SIMILARITY = 0.06
_MIN_COVERED_FRACTION = 0.9
_EVIDENCE_SPACING_MM = 2


@dataclass(frozen=True)
class AlignedSequences:
    scans: dict[str, Scan]  # without blank sequences, and with the reference first
    transforms: dict[str, sitk.Transform | None]  # from the reference's points to each scan's
    findings: list[Finding]

    @classmethod
    def align(cls, scans: dict[str, Scan], anchors: tuple[str, ...]) -> Self:
        """Register `scans` to the first of `anchors` that is present and not blank."""
        usable = {name: scan for name, scan in scans.items() if not is_blank(scan)}
        for scan in scans.values():
            require_mri_values(scan)
        reference_name = next((name for name in anchors if name in usable), None)
        if reference_name is None:
            raise UnusableImageError("it is blank")
        reference = usable.pop(reference_name)
        transforms: dict[str, sitk.Transform | None] = {reference_name: None}
        findings = [
            Finding("coverage", f"{name} is blank", evidence=_render_middle_slice(scan.turned()))
            for name, scan in scans.items()
            if name != reference_name and name not in usable
        ]
        for name, scan in usable.items():
            alignment = register(reference, scan)
            transforms[name] = alignment.transform
            if alignment.similarity < _MIN_SIMILARITY:
                grid = reference.grid.coarse(_EVIDENCE_SPACING_MM)
                evidence = _render_middle_slice(resample(scan, grid, transform=alignment.transform))
                text = f"{name} does not line up with {reference_name}"
                findings.append(Finding("registration", text, evidence=evidence))
        return cls({reference_name: reference, **usable}, transforms, findings)

    @property
    def reference(self) -> Scan:
        return next(iter(self.scans.values()))

    def resample_all(self, grid: Grid) -> dict[str, Scan]:
        return {
            name: resample(scan, grid, transform=self.transforms[name])
            for name, scan in self.scans.items()
        }

    def get_nnunet_channels(self, names: list[str]) -> list[Scan]:
        """Return the named sequences at the reference's resolution."""
        if len(names) == 1:
            return [self.reference]
        if missing := [name for name in names if name not in self.scans]:
            raise UnusableImageError(f"the nnU-Net model needs {' and '.join(missing)}")
        scans = self.resample_all(self.reference.turned().grid)
        return [scans[name] for name in names]


def check_sequence_coverage(scans: dict[str, Scan], mask: Mask, organ_name: str) -> list[Finding]:
    """Report each of the aligned `scans` that is zero in a part of `mask` where another is not.

    That part is outside its field of view, or was filled with zeros.
    """
    has_signal = {name: scan.voxels != 0 for name, scan in scans.items()}
    expected = mask & np.any(list(has_signal.values()), axis=0)
    findings = []
    for name, scan in scans.items():
        missing = expected & ~has_signal[name]
        fraction = 1 - missing.sum() / max(expected.sum(), 1)
        if fraction < _MIN_COVERED_FRACTION:
            evidence = render_slice(scan, int(missing.sum(axis=(0, 2)).argmax()), axis=1)
            text = f"{name} has only {fraction:.0%} of the {organ_name}"
            findings.append(Finding("coverage", text, evidence=evidence))
    return findings


def _render_middle_slice(scan: Scan) -> bytes:
    return render_slice(scan, len(scan.voxels) // 2)
