"""What a recipe takes, and what it makes."""

from dataclasses import dataclass
from pathlib import Path

from oncofed_client.findings import Finding
from oncofed_client.radiology.scan import Scan, Size
from oncofed_client.radiology.segmentation.morphology import Mask
from oncofed_common.arrays import Floats
from oncofed_common.tasks import Task


@dataclass(frozen=True)
class Volume:
    """The network's input."""

    voxels: Floats  # [channel, z, y, x], increasing towards superior, anterior and right
    organ: Mask  # [z, y, x]
    extent_mm: Floats  # x, y, z
    # Physical features on fixed scales, which the head sees beside the backbone's. None in
    # version 1 of a recipe.
    measurements: Floats | None = None
    anomaly: Mask | None = None  # [z, y, x]: the voxels that the measurements count as a lesion


@dataclass(frozen=True)
class Inputs:
    task: Task
    version: int  # of the recipe. Stored models and studies pin it, so its output never changes
    size: Size
    scans: dict[str, Scan]  # by sequence
    mask: Scan | None
    point_mm: tuple[float, ...] | None
    nnunet: Path | None


@dataclass(frozen=True)
class Processed:
    volume: Volume
    findings: list[Finding]
    picture: bytes  # a JPEG for the quality report
    mask: Scan | None = None  # of the organ or nodule, on any grid in the scan's coordinates
