"""Where the organ is: by the site's own mask, else by its nnU-Net model, else by our method."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.measurements.brain import measure_brain
from oncofed_client.radiology.measurements.breasts import measure_breasts
from oncofed_client.radiology.measurements.lungs import measure_lungs
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation import brain, brain_threshold, breasts, chest_wall, lungs
from oncofed_client.radiology.segmentation.lung_envelope import segment_lung_envelope
from oncofed_client.radiology.segmentation.morphology import Mask, around, dilated
from oncofed_client.radiology.segmentation.nnunet import channel_names, segment_with_nnunet
from oncofed_client.radiology.volume import Inputs, Volume
from oncofed_common.arrays import Floats

_GIVEN_MASK_TOLERANCE_MM = 10  # a tumor may bulge from the organ
_MAX_OUTSIDE_FRACTION = 0.5

# Every sequence of a case, aligned on one coarse RAS grid. The reference sequence is first.
Segmenter = Callable[[dict[str, Scan]], Mask]
# Unscaled, bias-corrected sequences and the organ's mask on one grid, to the values of
# `Volume.measurements` and `Volume.anomaly`.
Measurer = Callable[[dict[str, Floats], Mask, Grid], tuple[Floats, Mask]]


@dataclass(frozen=True)
class Organ:
    name: str
    spacing_mm: float  # of the grid that `segment` works on
    margin_mm: float
    segment: Segmenter
    check: Callable[[Scan, Scan], list[Finding]]  # takes the mask and the reference sequence
    measure: Measurer | None = None


def _use_reference(segment: Callable[[Scan], Mask]) -> Segmenter:
    """Adapt a method that reads the reference sequence alone."""
    return lambda scans: segment(next(iter(scans.values())))


# Each is indexed by `Inputs.version`.
LUNGS = {
    1: Organ("lung", lungs.SPACING_MM, 20, _use_reference(lungs.segment_lungs), lungs.check_lungs),
    2: Organ(
        "lung",
        lungs.SPACING_MM,
        20,
        _use_reference(segment_lung_envelope),
        lungs.check_lungs,
        measure_lungs,
    ),
}

BRAIN = {
    1: Organ(
        "brain",
        brain_threshold.SPACING_MM,
        4,
        _use_reference(brain_threshold.segment_brain_by_threshold),
        partial(brain.check_brain, volume_range_ml=brain_threshold.VOLUME_RANGE_ML),
    ),
    2: Organ("brain", brain.SPACING_MM, 4, brain.segment_brain, brain.check_brain, measure_brain),
}

BREASTS = {
    1: Organ(
        "breast",
        breasts.SPACING_MM,
        20,
        _use_reference(breasts.segment_breasts),
        breasts.check_breasts,
    ),
    2: Organ(
        "breast",
        breasts.SPACING_MM,
        20,
        chest_wall.segment_to_chest_wall,
        chest_wall.check_chest_wall_mask,
        measure_breasts,
    ),
}


@dataclass(frozen=True)
class Region:
    mask: Scan
    grid: Grid  # the network's: the mask's bounds and the margin
    inside: Mask  # the mask on that grid
    organ_mask: Mask  # the whole organ on the coarse grid, even where `mask` marks a tumor alone
    findings: list[Finding]
    organ: Organ

    def build_volume(self, voxels: Floats, coarse_scans: dict[str, Scan]) -> Volume:
        """Join the network's `voxels` to the measurements of the unscaled `coarse_scans`.

        Those are of the whole organ, so neither `input_size` nor a tumor's mask changes them.
        """
        extent_mm = self.grid.extent_mm.astype(np.float32)
        if self.organ.measure is None:
            return Volume(voxels, self.inside, extent_mm)
        organ_mask = self.organ_mask if self.organ_mask.any() else ~self.organ_mask
        box = around(organ_mask, self.organ.margin_mm / self.organ.spacing_mm)
        coarse_grid = next(iter(coarse_scans.values())).grid
        grid = coarse_grid.part([side.start for side in box[::-1]], organ_mask[box].shape[::-1])
        channels = {name: scan.voxels[box] for name, scan in coarse_scans.items()}
        measurements, anomaly = self.organ.measure(channels, organ_mask[box], grid)
        anomaly = resample_mask(Scan(anomaly, grid), self.grid).voxels
        return Volume(voxels, self.inside, extent_mm, measurements, anomaly)


def find_region(
    organ: Organ,
    inputs: Inputs,
    coarse_scans: dict[str, Scan],
    channels: Callable[[list[str]], list[Scan]],
) -> Region:
    """`channels` gives the named sequences, aligned and at full resolution."""
    coarse = next(iter(coarse_scans.values()))
    mask = Scan(organ.segment(coarse_scans), coarse.grid)
    findings = organ.check(mask, coarse) if mask.voxels.any() else []
    own_mask = mask.voxels
    is_sound = own_mask.any() and all(finding.kind == "coverage" for finding in findings)
    given = inputs.mask
    if given is None and inputs.nnunet:
        given = segment_with_nnunet(inputs.nnunet, channels(channel_names(inputs.nnunet)))
    if given is not None:
        # It may mark a tumor alone, so coverage is still judged by our mask, if that is sound.
        findings = (
            [*findings, *_check_given_mask(given, mask, coarse, organ.name)] if is_sound else []
        )
        mask = given
    if not mask.voxels.any():
        findings.append(
            Finding("segmentation", f"no {organ.name} was found; the whole scan is used")
        )
        mask = Scan(np.ones(coarse.voxels.shape, bool), coarse.grid)
    (low, high), (scan_low, scan_high) = mask.occupied().bounds(), coarse.grid.bounds()
    if (low >= scan_high).any() or (high <= scan_low).any():
        raise UnusableImageError("the mask lies outside the scan")
    box = np.maximum(low - organ.margin_mm, scan_low), np.minimum(high + organ.margin_mm, scan_high)
    grid = Grid.ras(box, inputs.size)
    inside = resample_mask(mask, grid).voxels
    organ_mask = own_mask if is_sound else resample_mask(mask, coarse.grid).voxels
    return Region(mask, grid, inside, organ_mask, findings, organ)


def _check_given_mask(given: Scan, own: Scan, reference: Scan, organ_name: str) -> list[Finding]:
    """Report a mask that lies mostly outside the organ, whether it marks the organ or a tumor."""
    if not given.voxels.any():
        return []
    # Fractions of each coarse voxel, so that a mask smaller than one voxel still counts.
    occupancy = resample(Scan(given.voxels != 0, given.grid), own.grid).voxels
    near_organ = dilated(own.voxels, _GIVEN_MASK_TOLERANCE_MM / own.grid.spacing_mm.mean())
    inside_ml = occupancy[near_organ].sum() * own.grid.voxel_ml
    outside_fraction = 1 - inside_ml / (np.count_nonzero(given.voxels) * given.grid.voxel_ml)
    if outside_fraction <= _MAX_OUTSIDE_FRACTION:
        return []
    evidence = render_slice(reference, int((occupancy * ~near_organ).sum(axis=(1, 2)).argmax()))
    text = f"{outside_fraction:.0%} of the given mask lies outside the {organ_name}"
    return [Finding("segmentation", text, evidence=evidence)]
