"""The one path from a case's files to the network's input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from oncofed_client.dicom.folder import Listings
from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.pathology.cases import FoundTissue
from oncofed_client.pathology.tiling import Tiling
from oncofed_client.preparation.cache import ProcessedScan
from oncofed_client.radiology.burned_in_text import burned_in_text
from oncofed_client.radiology.chest import process_chest
from oncofed_client.radiology.containers import AMBIGUOUS_GEOMETRY
from oncofed_client.radiology.geometry_checks import check_scan_geometry, is_same_grid
from oncofed_client.radiology.mask_files.checks import check_mask_geometry, require_labels
from oncofed_client.radiology.mri import process_brain, process_breasts
from oncofed_client.radiology.nodule import process_nodule
from oncofed_client.radiology.reading import StoredScan, find_scan
from oncofed_client.radiology.scan import Scan, Size
from oncofed_client.radiology.segmentation.nnunet import model_digest
from oncofed_client.radiology.volume import Inputs, Processed
from oncofed_client.source import Source
from oncofed_common.errors import InputError
from oncofed_common.hashing import digest
from oncofed_common.models.folder import ModelDescription
from oncofed_common.settings import Architecture
from oncofed_common.tasks import Task, find_task

_RECIPES: Mapping[str, Callable[[Inputs], Processed]] = {
    "nodule-crop": process_nodule,
    "chest": process_chest,
    "breasts": process_breasts,
    "brain": process_brain,
}
_TILES = "tiles"
_MASK = "mask"
# It cannot go stale: only workers get here, and each serves one cohort.
_list_folder = Listings()


@dataclass(frozen=True)
class Recipe:
    task: Task
    architecture: Architecture
    nnunet: Path | None
    digest: bytes

    @classmethod
    def of(cls, task: Task, architecture: Architecture, nnunet: Path | None = None) -> Self:
        if nnunet and _RECIPES.get(task.recipe) in (process_nodule, None):
            raise InputError("--nnunet finds an organ, and this task needs none. Drop it.")
        segmenter = model_digest(nnunet, task) if nnunet else b""
        hashed = digest(task.get_recipe_name(architecture), *architecture.input_size, segmenter)
        return cls(task, architecture, nnunet, hashed)

    @classmethod
    def of_model(cls, model: ModelDescription, nnunet: Path | None = None) -> Self:
        task = find_task(model.task)
        if model.preprocessing != task.get_recipe_name(model.architecture):
            raise InputError(
                f"This release has no preprocessing '{model.preprocessing}'. Upgrade oncofed."
            )
        return cls.of(task, model.architecture, nnunet)

    @property
    def size(self) -> Size:
        x, y, z = self.architecture.input_size
        return x, y, z

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.task.get_recipe_name(self.architecture), self.architecture)

    def find(self, source: Source) -> FoundCase | FoundTissue:
        is_tissue = self.task.recipe == _TILES
        return FoundTissue(self.tiling, source) if is_tissue else FoundCase(self, source)


class FoundCase:
    """A case whose series are chosen. Nothing is decoded until `process`."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self._recipe, self._point_mm, self._patient_id = recipe, source.point_mm, source.patient_id
        task = recipe.task
        if not source.images.keys() & set(task.anchors):
            raise UnusableImageError(f"it has no {' or '.join(task.anchors)}")
        self._reference_name = next(name for name in task.anchors if name in source.images)
        self._stored: dict[str, StoredScan] = {}
        for name, location in (
            source.images | ({_MASK: source.mask} if source.mask else {})
        ).items():
            try:
                is_mask = name == _MASK
                modality = None if is_mask else task.modality
                self._stored[name] = find_scan(location, modality, _list_folder, is_mask=is_mask)
            except UnusableImageError as error:
                raise UnusableImageError(self._about(name, str(error))) from None

    def key(self) -> str:
        contents = (part for name, scan in self._stored.items() for part in (name, scan.digest()))
        return digest(self._recipe.digest, str(self._point_mm), *contents).hex()

    def findings(self) -> list[Finding]:
        """Those that need no pixels, and so are not cached."""
        found = [finding for scan in self._stored.values() for finding in scan.findings]
        if missing := [name for name in self._recipe.task.sequences if name not in self._stored]:
            found.append(
                Finding("missing sequence", f"{', '.join(missing)} set to zero", holds=False)
            )
        owners = {scan.patient_id for scan in self._stored.values()} - {""}
        if len(owners) > 1:
            found.append(Finding("mixed patients", "its series have different patient ids"))
        elif any(
            owner != self._patient_id and owner.lstrip("0") == self._patient_id for owner in owners
        ):
            text = "it lacks the headers' leading zeros, as after Excel; the ledger needs one id"
            found.append(Finding("patient_id", text, holds=False))
        return list(dict.fromkeys(found))

    def process(self) -> tuple[ProcessedScan, list[str]]:
        """Also gives each scan's fingerprint."""
        recipe = self._recipe
        scans, mask, findings = self._read_scans()
        fingerprints = [_fingerprint(scan) for scan in scans.values()]
        if len(set(fingerprints)) < len(fingerprints):
            findings.append(Finding("same scan", "one scan is given as two sequences"))
        inputs = Inputs(
            task=recipe.task,
            version=recipe.architecture.preprocessing_version,
            size=recipe.size,
            scans=scans,
            mask=mask,
            point_mm=self._point_mm,
            nnunet=recipe.nnunet,
        )
        try:
            processed = _RECIPES[recipe.task.recipe](inputs)
        except UnusableImageError as error:  # a fault of the files is the likely cause
            causes = [finding for finding in findings if finding.holds]
            raise UnusableImageError("; ".join(map(str, [error, *causes]))) from None
        if not np.isfinite(processed.volume.voxels).all():
            raise UnusableImageError("it holds values that are not finite")
        processed = replace(processed, findings=[*findings, *processed.findings])
        reference_grid = scans[self._reference_name].grid
        return ProcessedScan(**vars(processed), reference_grid=reference_grid), fingerprints

    def _read_scans(self) -> tuple[dict[str, Scan], Scan | None, list[Finding]]:
        """Return the sequences, the given mask, and the findings about their files."""
        is_whole_organ = _RECIPES[self._recipe.task.recipe] is not process_nodule
        scans: dict[str, Scan] = {}
        findings = []
        for name, stored in self._stored.items():  # the mask is last
            reference = scans.get(self._reference_name)
            try:
                scans[name], own = stored.read(reference.grid if reference else None)
                if name != _MASK:
                    own += check_scan_geometry(scans[name].grid, is_whole_organ=is_whole_organ)
                    own += burned_in_text(scans[name])
            except UnusableImageError as error:
                raise UnusableImageError(self._about(name, str(error))) from None
            findings += [replace(found, text=self._about(name, found.text)) for found in own]
        mask = scans.pop(_MASK, None)
        grids = [scan.grid for scan in scans.values()]
        reference_grid = scans[self._reference_name].grid
        if mask:
            require_labels(mask.voxels)
            findings += self._stored[_MASK].check_drawn_on(self._stored[self._reference_name])
            findings += check_mask_geometry(mask, reference_grid, grids)
        # A mask on another grid, or a point, is located by coordinates: of the sform or the qform?
        uses_coordinates = not is_same_grid(mask.grid, reference_grid) if mask else self._point_mm
        if uses_coordinates:
            findings = [
                replace(found, holds=True) if found.kind == AMBIGUOUS_GEOMETRY else found
                for found in findings
            ]
        return scans, mask, findings

    def _about(self, name: str, text: str) -> str:
        return text if self._recipe.task.sequences == (name,) else f"{name}: {text}"


def _fingerprint(scan: Scan) -> str:
    """The same for the same values, whatever the format, the axes' order or the headers."""
    sample = scan.turned().voxels[:, ::3, ::3].astype(np.float32, order="C")
    return digest(sample.data).hex()[:32]
