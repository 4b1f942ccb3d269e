"""What an export holds: its series, grouped into studies, and how a manifest names each."""

import datetime
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from oncofed_client.dicom.folder import Listing, files_under
from oncofed_client.dicom.frames import Frame, read_frames
from oncofed_client.dicom.series import Series
from oncofed_client.export.dates import parse_date
from oncofed_client.findings import UnusableImageError
from oncofed_client.manifest import is_empty_cell, is_placeholder_id
from oncofed_client.preparation.workers import in_workers

_FILES_PER_JOB = 200
# A person may choose these as ids in a manifest, but in a header they are a de-identifier's.
_HEADER_PLACEHOLDER = re.compile(r"00+|xx+|9{5,}|id|patient|test|dummy|default", re.IGNORECASE)
_MAX_PLACEHOLDER_YEAR = 1970


@dataclass(frozen=True, eq=False)
class ImagingStudy:
    """One visit to the scanner."""

    patient_id: str  # empty if the headers have a placeholder
    uid: str
    accession: str
    date: str
    series: list[Series]

    @property
    def calendar_date(self) -> datetime.date | None:
        """None if StudyDate is missing, malformed or a placeholder such as 19000101."""
        parsed = parse_date(self.date, ["ymd"]).get("ymd")
        return parsed if parsed and parsed.year > _MAX_PLACEHOLDER_YEAR else None

    def __str__(self) -> str:
        name = self.accession or self.uid or Path(self.series[0].frames[0].path).parent.name
        return f"patient '{self.patient_id}', study {name} of {self.date or 'no date'}"


class Export:
    def __init__(self, folder: Path, progress: Callable[[int, int], None]) -> None:
        self.listing = Listing.of(_read_all(files_under(folder.absolute()), progress))
        self.placeholder_ids = _find_placeholder_ids(self.listing.series)
        visits: defaultdict[tuple[str, object], list[Series]] = defaultdict(list)
        self._volumes_under: Counter[Path] = Counter()  # by directory, and by multi-frame file
        for series in self.listing.series:
            header, details = series.header, series.details
            is_named = header.patient_id and header.patient_id not in self.placeholder_ids
            has_accession = not _is_header_placeholder(details.accession)
            directory = None if is_named or has_accession else _home(series)
            unnamed = (details.accession, details.study_date, directory)
            visits[header.patient_id, header.study_uid or unnamed].append(series)
            if not series.problem:
                files = {frame.path for frame in series.frames}
                folders = {Path(os.path.dirname(file)) for file in files}  # noqa: PTH120
                self._volumes_under.update({p for f in folders for p in (f, *f.parents)})
                self._volumes_under.update(map(Path, files) if len(files) == 1 else ())
        studies = (_study(series, self.placeholder_ids) for series in visits.values())
        self.studies = sorted(studies, key=lambda study: (study.patient_id, study.date))

    def cell(self, series: Series, relative_to: Path) -> str:
        """The shortest text that means this series and no other, in a manifest in that folder."""
        path = _home(series)
        is_alone = self._volumes_under[path] == 1 and not series.problem
        if not is_alone and len({frame.path for frame in series.frames}) == 1:
            path = Path(series.frames[0].path)
            is_alone = self._volumes_under[path] <= 1
        text = os.path.relpath(path.resolve(), relative_to.resolve())
        while not text.isprintable():  # a name in another encoding cannot stand in a manifest
            text, is_alone = str(Path(text).parent), False
        if not (text[0].isalpha() or text[0] == ".") or is_empty_cell(text):
            text = f"./{text}"
        # Readers strip a cell's trailing spaces, and take a DICOMDIR for its parent directory.
        if text.endswith(" ") or Path(text).name.upper() == "DICOMDIR":
            is_alone = False
        return text if is_alone else f"{text}#{series.id}"


def _is_header_placeholder(text: str) -> bool:
    return is_placeholder_id(text) or bool(_HEADER_PLACEHOLDER.fullmatch(text))


def _find_placeholder_ids(all_series: list[Series]) -> set[str]:
    """Return the PatientIDs that are placeholders, or that people of two sexes or ages share."""
    birth_years: defaultdict[str, set[str]] = defaultdict(set)
    sexes: defaultdict[str, set[str]] = defaultdict(set)
    for series in all_series:
        patient_id = series.header.patient_id
        birth_years[patient_id] |= {series.details.birth_date[:4]} - {"", "0000", "1800", "1900"}
        sexes[patient_id] |= {series.details.sex} & {"F", "M"}
    return {
        patient_id
        for patient_id in sexes.keys() - {""}
        if _is_header_placeholder(patient_id)
        or len(birth_years[patient_id]) > 1
        or len(sexes[patient_id]) > 1
    }


def _study(series: list[Series], placeholder_ids: set[str]) -> ImagingStudy:
    header = series[0].header
    accessions = {found.details.accession for found in series}
    return ImagingStudy(
        patient_id="" if header.patient_id in placeholder_ids else header.patient_id,
        uid=header.study_uid,
        accession=max(
            (text for text in accessions if not _is_header_placeholder(text)), default=""
        ),
        date=max(found.details.study_date for found in series),
        series=series,
    )


def _home(series: Series) -> Path:
    paths = [frame.path for frame in series.frames]
    return Path(os.path.commonpath([Path(min(paths)).parent, Path(max(paths)).parent]))


def _read_all(
    files: list[str], progress: Callable[[int, int], None]
) -> Iterator[tuple[str, list[Frame] | None]]:
    jobs = [files[at : at + _FILES_PER_JOB] for at in range(0, len(files), _FILES_PER_JOB)]
    for job, frames in zip(jobs, in_workers(_read_many, jobs), strict=True):
        found = [None] * len(job) if isinstance(frames, UnusableImageError) else frames
        yield from zip(job, found, strict=True)
        progress(len(job), len(files))


def _read_many(files: list[str]) -> list[list[Frame] | None]:
    return list(map(read_frames, files))
