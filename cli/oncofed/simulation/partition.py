"""Dealing a manifest's patients to simulated sites and to splits."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from oncofed_client.manifest import Case
from oncofed_client.privacy.splits import hashed_split, pseudonym
from oncofed_common.errors import InputError
from oncofed_common.hashing import digest
from oncofed_common.settings import Settings
from oncofed_common.study import MAX_SITES

POOR_JPEG = range(6, 10)
# Cases and prevalence, from table 1 of Rajendran 2023. Data with another overall prevalence keeps
# the ratios of these odds.
PAPER_SITES = ((3412, 0.412), (2867, 0.528), (2234, 0.384), (2598, 0.446), (1736, 0.369))
SKEW = (0.1, 0.9)  # the first and last site's prevalence, likewise

Partition = dict[str, list[Case]]  # by site; every case has its split


def partition_cases(
    cases: Sequence[Case], settings: Settings, seed: int, sites: int | str, deal: str = "even"
) -> Partition:
    """Among a number of sites, or by the column that `sites` names."""
    key = digest("simulation", seed)
    site_of = (
        _by_column(cases, sites) if isinstance(sites, str) else _dealt(cases, sites, deal, key)
    )
    # A manifest that marks only train and test still needs validation patients.
    carve = not any(case.split == "validation" for case in cases)
    partition: Partition = {site: [] for site in sorted(set(site_of.values()))}
    for case in cases:
        hashed = hashed_split(key, case.patient, settings)
        carved = carve and (case.split, hashed) == ("train", "validation")
        split = hashed if carved else case.split or hashed
        partition[site_of[case.patient]].append(replace(case, split=split))
    return partition


def under_resourced(cases: list[Case], share: float, degrade: bool, seed: int) -> list[Case]:
    """The pathology paper's third hospital. It keeps its other patients, to be judged on them."""
    key = digest("under-resourced", seed)
    training = shuffled({c.patient for c in cases if c.split == "train"}, key)
    dropped = set(training[math.ceil(share * len(training)) :])
    kept = [case for case in cases if case.patient not in dropped]
    if not degrade:
        return kept
    qualities = (POOR_JPEG[digest(key, case.name)[0] % len(POOR_JPEG)] for case in kept)
    return [
        replace(case, source=replace(case.source, jpeg_quality=quality))
        for case, quality in zip(kept, qualities, strict=True)
    ]


def require_learnable(cases: Iterable[Case], manifest: str) -> None:
    cases = list(cases)
    training = {case.label for case in cases if case.split == "train"}
    if len({case.label for case in cases}) < 2:
        raise InputError(
            f"{manifest} has only one class: every label is {cases[0].label}. Add the other class."
        )
    if len(training) < 2:
        raise InputError(
            f"{manifest} leaves {'only one class' if training else 'no case'} in the train split. "
            "Add patients, or put both classes in it with the 'split' column."
        )


def by_label(cases: Iterable[Case]) -> tuple[set[str], set[str]]:
    """The patients with no positive case, and the others."""
    cases = list(cases)
    positive = {case.patient for case in cases if case.label}
    return {case.patient for case in cases} - positive, positive


def shuffled(patients: Iterable[str], key: bytes) -> list[str]:
    return sorted(patients, key=partial(pseudonym, key))


def _dealt(cases: Sequence[Case], sites: int, deal: str, key: bytes) -> dict[str, str]:
    patients = shuffled({case.patient for case in cases}, key)
    places = {patient: place % sites for place, patient in enumerate(patients)}
    if deal != "even":
        sizes, prevalences = np.array(PAPER_SITES).T
        if deal == "skew":
            sizes, prevalences = np.ones(sites), np.linspace(*SKEW, sites)
        for alike, shares in zip(by_label(cases), (1 - prevalences, prevalences), strict=True):
            ends = np.cumsum(sizes * shares) / (sizes @ shares) * len(alike)
            dealt = np.searchsorted(ends, np.arange(len(alike)) + 0.5).tolist()
            places |= dict(zip(shuffled(alike, key), dealt, strict=True))
    if len(set(places.values())) < sites:
        raise InputError(f"{len(patients)} patients cannot fill {sites} sites. Lower --sites.")
    return {patient: f"site-{place + 1}" for patient, place in places.items()}


def _by_column(cases: Sequence[Case], column: str) -> dict[str, str]:
    first: dict[str, Case] = {}
    value_of: dict[str, str] = {}
    for case in cases:
        value = " ".join(case.row.cells[column].casefold().split())
        if not value:
            raise InputError(f"Row {case.row.number} has no '{column}'. Fill it in.")
        first.setdefault(case.patient, case)
        if value_of.setdefault(case.patient, value) != value:
            raise InputError(
                f"Patient '{case.row.cells['patient_id']}' has two values of '{column}' (rows "
                f"{first[case.patient].row.number} and {case.row.number}) and would spend a budget "
                "at each site. Give all of a patient's rows one value."
            )
    values = sorted(set(value_of.values()))
    if not 2 <= len(values) <= MAX_SITES:
        raise InputError(
            f"'{column}' has {len(values)} different values, and a study has 2 to {MAX_SITES} "
            "sites. Split by another column."
        )
    names = [_slug(value) for value in values]
    if "" in names or len(set(names)) < len(names):
        names = [f"{place}-{name}".strip("-") for place, name in enumerate(names, start=1)]
    name_of = dict(zip(values, names, strict=True))
    return {patient: name_of[value] for patient, value in value_of.items()}


def _slug(value: str) -> str:
    plain = unicodedata.normalize("NFKD", value).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain)[:40].strip("-")
