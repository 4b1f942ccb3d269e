"""The MRI recipes: register the sequences, segment, correct the bias, crop in RAS, scale."""

import numpy as np
import SimpleITK as sitk  # noqa: N813

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.aligned_sequences import AlignedSequences, check_sequence_coverage
from oncofed_client.radiology.bias_field import fit_brain_bias_fields, log_bias_field, without_bias
from oncofed_client.radiology.mri_artifacts import check_blank_slices, check_ghosting
from oncofed_client.radiology.mri_scaling import Channels, scale_brain, scale_breasts, scale_min_max
from oncofed_client.radiology.organs import BRAIN, BREASTS, Organ, Region, find_region
from oncofed_client.radiology.picture import picture
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.volume import Inputs, Processed
from oncofed_common.arrays import Floats
from oncofed_common.tasks import Task

# By sequence: a log bias field, and the transform from the reference's points to the field's.
_BiasFields = dict[str, tuple[Scan, sitk.Transform | None]]


def process_brain(inputs: Inputs) -> Processed:
    organ = BRAIN[inputs.version]
    sequences = AlignedSequences.align(inputs.scans, inputs.task.anchors)
    coarse = sequences.resample_all(sequences.reference.grid.coarse(organ.spacing_mm))
    fields: _BiasFields
    if inputs.version == 1:
        fields = {
            n: (log_bias_field(s), sequences.transforms[n]) for n, s in sequences.scans.items()
        }
        region = _find_region(organ, inputs, sequences, _correct_bias(coarse, fields))
        channels = _resample_channels(sequences, region, fields)
        scaled = scale_min_max(channels, region.inside, jointly=False)
    else:
        # The learned mask needs no bias correction, so the field is fitted to the brain alone.
        region = _find_region(organ, inputs, sequences, coarse)
        fields = {n: (f, None) for n, f in fit_brain_bias_fields(coarse, region.organ_mask).items()}
        channels = _resample_channels(sequences, region, fields)
        coarse = _correct_bias(coarse, fields)
        scaled = scale_brain(channels, coarse, region.organ_mask)
    return Processed(
        region.build_volume(_stack_channels(scaled, inputs.task) * region.inside, coarse),
        _collect_findings(organ, sequences, coarse, region),
        _render_thumbnail(channels, region, jointly=False),
        region.mask,
    )


def process_breasts(inputs: Inputs) -> Processed:
    """The phases share one bias field and one scale. Correcting each alone would remove the
    enhancement, which is the difference between them."""
    organ = BREASTS[inputs.version]
    sequences = AlignedSequences.align(inputs.scans, inputs.task.anchors)
    fields: _BiasFields = dict.fromkeys(
        sequences.scans, (log_bias_field(sequences.reference), None)
    )
    coarse = sequences.resample_all(sequences.reference.grid.coarse(organ.spacing_mm))
    coarse = _correct_bias(coarse, fields)
    region = _find_region(organ, inputs, sequences, coarse)
    channels = _resample_channels(sequences, region, fields)
    if inputs.version == 1:
        scaled = scale_min_max(channels, region.inside, jointly=True)
    else:
        scaled = scale_breasts(channels, coarse, region.organ_mask)
    return Processed(
        region.build_volume(_stack_channels(scaled, inputs.task), coarse),
        _collect_findings(organ, sequences, coarse, region),
        _render_thumbnail(channels, region, jointly=True),
        region.mask,
    )


def _find_region(
    organ: Organ, inputs: Inputs, sequences: AlignedSequences, coarse: dict[str, Scan]
) -> Region:
    region = find_region(organ, inputs, coarse, sequences.get_nnunet_channels)
    if not region.inside.any():
        raise UnusableImageError("the mask is too small to scale the values by")
    return region


def _correct_bias(scans: dict[str, Scan], fields: _BiasFields) -> dict[str, Scan]:
    return {name: without_bias(scan, *fields[name]) for name, scan in scans.items()}


def _resample_channels(
    sequences: AlignedSequences, region: Region, fields: _BiasFields
) -> Channels:
    corrected = _correct_bias(sequences.resample_all(region.grid), fields)
    return {name: scan.voxels for name, scan in corrected.items()}


def _stack_channels(channels: Channels, task: Task) -> Floats:
    """Return [channel, z, y, x] in the task's order, with zeros for a missing sequence."""
    missing = np.zeros_like(next(iter(channels.values())))
    return np.stack([channels.get(name, missing) for name in task.sequences], dtype=np.float32)


def _collect_findings(
    organ: Organ, sequences: AlignedSequences, coarse: dict[str, Scan], region: Region
) -> list[Finding]:
    findings = [*region.findings, *sequences.findings]
    findings += check_sequence_coverage(coarse, region.organ_mask, organ.name)
    for name, scan in sequences.scans.items():
        findings += check_blank_slices(scan, name)
        findings += check_ghosting(scan, name)
    return findings


def _render_thumbnail(channels: Channels, region: Region, *, jointly: bool) -> bytes:
    scaled = scale_min_max(channels, region.inside, jointly=jointly)
    return picture([Scan(channel, region.grid) for channel in scaled.values()], region.mask, (0, 1))
