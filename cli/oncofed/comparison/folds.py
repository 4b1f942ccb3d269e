"""The splits of a comparison: sites and folds by patient, drawn afresh for each repeat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from rich.console import Console

from oncofed.comparison.plan import DEFAULT_FOLDS, Design
from oncofed.simulation.cases import deal_cases, prepare_cohort
from oncofed.simulation.options import Options
from oncofed.simulation.partition import by_label, shuffled
from oncofed_client.cohort import Images, Patient, form_cohort, in_group
from oncofed_client.manifest import Case
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_common.errors import InputError
from oncofed_common.hashing import digest
from oncofed_common.settings import Group


@dataclass(frozen=True)
class Fold:
    repeat: int
    number: int
    cohorts: dict[str, Sequence[Patient]]

    def patients(self, group: Group) -> list[Patient]:
        return [patient for own in self.cohorts.values() for patient in in_group(own, group)]

    @cached_property
    def tested(self) -> Images:
        return Images.of(self.patients("test"))

    @property
    def tested_sites(self) -> list[str]:
        """Of each test image."""
        own = ((site, in_group(cohort, "test")) for site, cohort in self.cohorts.items())
        return [site for site, patients in own for patient in patients for _ in patient.images]

    @cached_property
    def digest(self) -> bytes:
        parts = (f"{site}{p.model_dump_json()}" for site, own in self.cohorts.items() for p in own)
        return digest(*parts)


def make_folds(
    console: Console, options: Options, design: Design, cases: list[Case], cache: VolumeCache
) -> tuple[list[Fold], list[PreparedCase]]:
    count = design.folds or (1 if any(case.split == "test" for case in cases) else DEFAULT_FOLDS)
    dealt = {
        (repeat, number): deal_cases(replace(options, seed=options.seed + repeat), split)
        for repeat in range(design.repeats)
        for number, split in enumerate(_splits(cases, count, options.seed + repeat))
    }
    distinct = {_identity(c): c for sites in dealt.values() for own in sites.values() for c in own}
    prepared = prepare_cohort(console, options, list(distinct.values()), cache)
    by_identity, folds = {_identity(own.case): own for own in prepared}, []
    shared: dict[Patient, Patient] = {}  # among the folds, to save memory
    for (repeat, number), sites in dealt.items():
        cohorts: dict[str, Sequence[Patient]] = {}
        for site, own in sites.items():
            placed = (replace(by_identity[_identity(case)], case=case) for case in own)
            patients = form_cohort(placed, options.settings, b"").patients
            cohorts[site] = [shared.setdefault(patient, patient) for patient in patients]
        cohorts[site] = _flipped(cohorts[site], design.flipped_share, options.seed + repeat)
        folds.append(Fold(repeat, number, cohorts))
    if not any(fold.tested.keys for fold in folds):
        raise InputError("No patient is left to test on. Raise test_fraction, or use --folds 5.")
    return folds, prepared


def _splits(cases: list[Case], count: int, seed: int) -> Iterator[list[Case]]:
    """Each label is spread evenly over the folds. One fold is the split that `simulate` makes."""
    if count == 1:
        yield cases
        return
    key = digest("folds", seed)
    patients = [patient for alike in by_label(cases) for patient in shuffled(alike, key)]
    if len(patients) < count:
        raise InputError(f"{len(patients)} patients cannot fill {count} folds. Lower --folds.")
    for number in range(count):
        tested = set(patients[number::count])
        yield [replace(c, split="test" if c.patient in tested else "train") for c in cases]


def _identity(case: Case) -> tuple[int, int | None]:
    return case.row.number, case.source.jpeg_quality


def _flipped(patients: Sequence[Patient], share: float, seed: int) -> list[Patient]:
    """Test patients keep their true labels."""
    draws = np.random.default_rng(seed).permutation(len(patients))
    return [
        patient.flipped() if draw < share * len(patients) and patient.split != "test" else patient
        for patient, draw in zip(patients, draws, strict=True)
    ]
