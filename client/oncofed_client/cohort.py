"""A study's patients at one site, frozen at approval. It holds no ids and no paths."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field

from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.privacy.splits import hashed_split, pseudonym
from oncofed_common.arrays import Doubles, Integers
from oncofed_common.documents import Record
from oncofed_common.evidence.report import Headcount
from oncofed_common.settings import GROUPS, Group, Settings

_IMAGES_IN_A_PIECE = 512


class Image(Record):
    key: str  # in the volume cache
    label: int


class Patient(Record):
    pseudonym: str
    split: Group
    images: tuple[Image, ...]
    # The whole slides that calibrate the slide score, by their keys in the tile store.
    slides: tuple[Image, ...] = Field(default=(), exclude_if=lambda slides: not slides)

    def flipped(self) -> Self:
        """With every label wrong, for experiments."""
        images = tuple(Image(key=image.key, label=1 - image.label) for image in self.images)
        return self.model_copy(update={"images": images})


class Cohort(Record):
    patients: tuple[Patient, ...]


@dataclass(frozen=True)
class Images:
    """Some patients' images, in order."""

    keys: list[str]
    labels: Integers
    owners: Integers  # each one's place among the patients

    @classmethod
    def of(cls, patients: Sequence[Patient]) -> Self:
        images = [image for patient in patients for image in patient.images]
        owners = np.repeat(np.arange(len(patients)), [len(p.images) for p in patients])
        return cls([i.key for i in images], np.array([i.label for i in images], np.int64), owners)

    @property
    def shares(self) -> Doubles:
        """Each patient's add up to 1."""
        return 1 / np.bincount(self.owners)[self.owners]


def in_group(patients: Iterable[Patient], group: Group) -> list[Patient]:
    return [patient for patient in patients if patient.split == group]


def headcounts(patients: Sequence[Patient]) -> dict[str, Headcount]:
    return {
        group: Headcount.of((i.label for i in p.images) for p in in_group(patients, group))
        for group in GROUPS
    }


def collect_slide_keys(patients: Iterable[Patient]) -> set[str]:
    return {slide.key for patient in patients for slide in patient.slides}


def in_pieces(patients: Iterable[Patient]) -> Iterator[list[Patient]]:
    """Of whole patients, so that memory does not grow with the cohort."""
    piece, images = [], 0
    for patient in patients:
        piece.append(patient)
        if (images := images + len(patient.images)) >= _IMAGES_IN_A_PIECE:
            yield piece
            piece, images = [], 0
    if piece:
        yield piece


def form_cohort(prepared: Iterable[PreparedCase], settings: Settings, hash_key: bytes) -> Cohort:
    """Of the cases that passed quality control or were accepted."""
    images: defaultdict[tuple[str, Group], list[Image]] = defaultdict(list)
    slides: defaultdict[tuple[str, Group], list[Image]] = defaultdict(list)
    for own in (own for own in prepared if own.is_used):
        case = own.case
        split = case.split or hashed_split(hash_key, case.patient, settings)
        images[case.patient, split] += [Image(key=key, label=label) for key, label in own.images]
        if own.patch_labels and split == "validation" and settings.has_slide_calibration:
            slides[case.patient, split].append(Image(key=own.key, label=case.label))
    patients = tuple(
        Patient(
            pseudonym=pseudonym(hash_key, patient),
            split=split,
            images=tuple(own),
            slides=tuple(slides[patient, split]),
        )
        for (patient, split), own in images.items()
    )
    return Cohort(patients=patients)
