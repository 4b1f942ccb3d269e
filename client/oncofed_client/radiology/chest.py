"""The lung-ct recipe: clip, segment the lungs, crop around them in RAS, resize, scale."""

from oncofed_client.radiology.ct_artifacts import metal, require_hounsfield_units, slice_jumps
from oncofed_client.radiology.organs import LUNGS, find_region
from oncofed_client.radiology.padding import replace_dense_padding
from oncofed_client.radiology.picture import picture
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import HU_RANGE
from oncofed_client.radiology.segmentation.lungs import coarse_ct
from oncofed_client.radiology.volume import Inputs, Processed

# About the mean and the standard deviation of a cropped chest.
_CENTER_HU = -350
_SCALE_HU = 500


def process_chest(inputs: Inputs) -> Processed:
    (scan,) = (scan.turned() for scan in inputs.scans.values())
    require_hounsfield_units(scan)
    findings = [*metal(scan), *slice_jumps(scan)]
    if inputs.version > 1:
        scan = replace_dense_padding(scan)
    coarse = coarse_ct(scan)
    region = find_region(LUNGS[inputs.version], inputs, {"image": coarse}, lambda names: [scan])
    hu = resample(scan, region.grid, clip=HU_RANGE).voxels
    if inputs.version == 1:
        scaled = (hu - hu.mean()) / max(float(hu.std()), 1.0)
    else:
        scaled = (hu - _CENTER_HU) / _SCALE_HU
    return Processed(
        region.build_volume(scaled[None], {"image": coarse}),
        [*region.findings, *findings],
        picture([coarse], region.mask, HU_RANGE),
        region.mask,
    )
