"""Preprocessed cases on disk, one file each, keyed by their content and the recipe.

A slide's file holds all its patches. The key of one is the file's key, a colon and its number.
"""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from oncofed_client.findings import STAYS_IN_HOSPITAL, Finding
from oncofed_client.pathology.patches import Cut, Patches
from oncofed_client.preparation.case_mask import MASK_TENSOR, CaseMask
from oncofed_client.radiology.scan import Grid
from oncofed_client.radiology.volume import Processed, Volume
from oncofed_common.storage import write_atomically

FORMAT = "2"

Sample = Volume | Patches


@dataclass(frozen=True)
class ProcessedScan(Processed):
    """A recipe's result, with the grid on which its mask is exported."""

    reference_grid: Grid = field(kw_only=True)


@dataclass(frozen=True)
class Notes:
    findings: list[Finding]  # without their evidence, which would fill the memory of a large cohort
    fingerprints: list[str]
    patch_labels: list[int]  # of a slide
    tumor_area_mm2: float | None  # of a slide


def file_key(key: str) -> str:
    return key.partition(":")[0]


def sample_of(processed: Processed | Cut) -> Sample:
    return processed.patches if isinstance(processed, Cut) else processed.volume


@dataclass(frozen=True)
class VolumeCache:
    folder: Path

    def put(self, key: str, processed: ProcessedScan | Cut, fingerprints: list[str]) -> Notes:
        findings = [replace(finding, evidence=b"") for finding in processed.findings]
        arrays = vars(sample_of(processed)).items()
        tensors = {name: np.ascontiguousarray(array) for name, array in arrays if array is not None}
        tensors["picture"] = np.frombuffer(processed.picture, np.uint8)
        for index, finding in enumerate(processed.findings):
            if finding.evidence:
                tensors[f"evidence.{index}"] = np.frombuffer(finding.evidence, np.uint8)
        if isinstance(processed, Cut):
            notes = Notes(findings, fingerprints, processed.labels, processed.tumor_area_mm2)
        else:
            notes = Notes(findings, fingerprints, [], None)
            if processed.mask is not None:
                tensors |= CaseMask(processed.mask, processed.reference_grid).to_tensors()
        header = {
            "format": FORMAT,
            "sharing": STAYS_IN_HOSPITAL,
            "notes": _serialize_notes(notes),
        }
        self._write(key, safetensors.numpy.save(tensors, header))
        return notes

    def copy_from(self, other: VolumeCache, key: str) -> None:
        self._write(key, other._file(key).read_bytes())

    def remove(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def notes(self, key: str) -> Notes | None:
        """None if the entry is absent or damaged, and so must be made again."""
        try:
            with safe_open(self._file(key), "numpy") as file:
                header = file.metadata()
            return _parse_notes(header["notes"]) if header["format"] == FORMAT else None
        except OSError, SafetensorError, KeyError, TypeError, ValueError:
            return None

    def load(self, key: str) -> Sample | None:
        try:
            with safe_open(self._file(key), "numpy") as file:
                if "pixels" in file.keys():  # noqa: SIM118  (it is no mapping)
                    number = int(key.partition(":")[2] or 0)
                    return Patches(file.get_slice("pixels")[number : number + 1])
                names = {own.name for own in fields(Volume)}.intersection(file.keys())
                return Volume(**{name: file.get_tensor(name) for name in names})
        except OSError, SafetensorError, TypeError:
            return None

    def picture(self, key: str) -> bytes:
        with safe_open(self._file(key), "numpy") as file:
            return bytes(file.get_tensor("picture"))

    def load_evidence(self, key: str) -> dict[Finding, bytes]:
        """Return the JPEG of each finding that has one."""
        with safe_open(self._file(key), "numpy") as file:
            findings = _parse_notes(file.metadata()["notes"]).findings
            names = set(file.keys())
            return {
                finding: bytes(file.get_tensor(name))
                for index, finding in enumerate(findings)
                if (name := f"evidence.{index}") in names
            }

    def load_mask(self, key: str) -> CaseMask | None:
        """Return None for a case that has no mask, such as a slide."""
        with safe_open(self._file(key), "numpy") as file:
            has_mask = MASK_TENSOR in set(file.keys())
            return CaseMask.from_tensors(file.get_tensor) if has_mask else None

    def _write(self, key: str, content: bytes) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._file(key), content, secret=True)

    def _file(self, key: str) -> Path:
        return self.folder / f"{file_key(key)}.safetensors"


def _serialize_notes(notes: Notes) -> str:
    findings = [{"kind": f.kind, "text": f.text, "holds": bool(f.holds)} for f in notes.findings]
    return json.dumps(vars(notes) | {"findings": findings})


def _parse_notes(text: str) -> Notes:
    values = json.loads(text)
    return Notes(**values | {"findings": [Finding(**finding) for finding in values["findings"]]})
