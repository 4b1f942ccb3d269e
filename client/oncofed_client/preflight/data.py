"""The hospital's manifest against the study, and what its patients can afford."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from oncofed_client.findings import UnusableImageError
from oncofed_client.manifest import Case, require_files
from oncofed_client.preflight.check import Check
from oncofed_client.preparation.cases import PreparedCase, preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.site.approval import preview_admission, require_approvable
from oncofed_common.errors import InputError
from oncofed_common.study import Study

_CASES_TRIED = 6


def check_cases(
    study: Study, manifest: Path, cases: Sequence[Case], recipe: Recipe
) -> Iterator[Check]:
    patients = len({case.patient for case in cases})
    try:
        require_files(manifest, cases)
        yield Check("Manifest", f"{len(cases)} cases of {patients} patients; every file is there")
    except InputError as error:
        yield Check("Manifest", f"{len(cases)} cases of {patients} patients", str(error))
    yield _check_labels(study, cases)
    tried = cases[:: -(-len(cases) // _CASES_TRIED)]
    results = zip(tried, preprocess((case.source for case in tried), recipe), strict=True)
    rejected = [(case, why) for case, why in results if isinstance(why, UnusableImageError)]
    found = f"{len(tried) - len(rejected)} of {len(tried)} tried suit {study.task}"
    if rejected:
        found += f"; row {rejected[0][0].row.number}: {rejected[0][1]}"
    fix = f"For a report on every case, run: oncofed prepare --task {study.task}"
    yield Check("Images", found, fix if 2 * len(rejected) >= len(tried) else "")


def check_budget(root: Path, study: Study, prepared: Sequence[PreparedCase]) -> Check:
    try:
        require_approvable(root, study)
        admission = preview_admission(root, study, prepared)
    except InputError as error:
        return Check("Budget", "this study cannot be approved", str(error))
    found = f"{admission.patients} patients can afford it, and {admission.set_aside} cannot"
    if admission.used_up:
        found += f"; it uses up the lifetime budget of {admission.used_up}"
    return Check("Budget", found)


def _check_labels(study: Study, cases: Sequence[Case]) -> Check:
    """Only a person can tell whether the sheet's word means what the study means."""
    spellings = [
        Counter(case.row.cells["label"] for case in cases if case.label == label)
        for label in (0, 1)
    ]
    negative, positive = (
        ", ".join(f"{word!r} ({count})" for word, count in words.most_common()) or "no row"
        for words in spellings
    )
    found = f"{positive} is taken to mean {study.positive_label!r}, and {negative} not"
    fix = "Add cases of the other label, or correct the column: a site with one teaches little."
    return Check("Labels", found, "" if all(spellings) else fix)
