"""`oncofed site check`: a line for each check, and the fix under each that fails."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rich.text import Text

from oncofed.terminal import plain_console, printable
from oncofed_client.cohort import Cohort, form_cohort
from oncofed_client.manifest import Case, read_manifest
from oncofed_client.pathology.streaming import slide_files
from oncofed_client.preflight.check import Check
from oncofed_client.preflight.data import check_budget, check_cases
from oncofed_client.preflight.machine import check_machine
from oncofed_client.preflight.network import check_network
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.site.approval import has_approval, open_approval
from oncofed_client.site.folder import SiteFolder, open_ledger
from oncofed_client.site.invitation import Invitation
from oncofed_common.enrolment import CERTIFICATE_FILE
from oncofed_common.errors import InputError
from oncofed_common.study import Study
from oncofed_common.tasks import find_task


def check_site(
    root: Path, invitation: Path | None, manifest: Path | None, nnunet: Path | None
) -> None:
    ledger = open_ledger(root)
    with closing(ledger.connection):
        is_approved = has_approval(root, ledger)
    if not is_approved and not (invitation and manifest):
        raise InputError("Until the study is approved, give its invitation and --manifest.")
    source = invitation or root  # an approved site's folder holds the same two files
    study = Invitation.load(source, root).study
    console, failed = plain_console(), []

    def checks() -> Iterator[Check]:
        yield from check_network(study, SiteFolder.at(root), source / CERTIFICATE_FILE)
        yield from _check_home(root, study, manifest, nnunet, is_approved=is_approved)

    for check in checks():
        verdict = Text("FAIL", "bold red") if check.fix else Text("ok  ", "green")
        console.print(verdict, printable(f" {check.name:12}{check.found}"))
        if check.fix:
            console.print(printable(f"{'Fix: ':>18}{check.fix}"))
            failed.append(check.name)
    if failed:
        raise InputError(f"Not ready: {', '.join(failed)}. Each fix is above.")
    console.print("Ready. Nothing was spent.")


def _check_home(
    root: Path, study: Study, manifest: Path | None, nnunet: Path | None, *, is_approved: bool
) -> Iterator[Check]:
    task, prepared = find_task(study.task), []
    if manifest:
        try:
            cases = read_manifest(manifest, task)
        except InputError as error:
            yield Check("Manifest", "it cannot be read", str(error))
        else:
            recipe = Recipe.of(task, study.settings.architecture, nnunet)
            yield from check_cases(study, manifest, cases, recipe)
            prepared = _as_if_prepared(cases, study)
    if is_approved:
        cohort, budget = _approved_cohort(root)
        yield budget
    elif prepared:
        yield check_budget(root, study, prepared)
        with closing((ledger := open_ledger(root)).connection):
            cohort = form_cohort(prepared, study.settings, ledger.key)
    else:
        return
    yield from check_machine(study, cohort, root, is_cached=is_approved)


def _as_if_prepared(cases: list[Case], study: Study) -> list[PreparedCase]:
    patches = study.settings.patches_per_slide or 0
    slides = slide_files(case.source for case in cases) if patches else [None] * len(cases)
    return [
        PreparedCase(case, "", patch_labels=bytes(patches if slide else 0))
        for case, slide in zip(cases, slides, strict=True)
    ]


def _approved_cohort(root: Path) -> tuple[Cohort, Check]:
    ledger = open_ledger(root)
    with closing(ledger.connection):
        study, _, approval = open_approval(root, ledger)
        spent = ledger.study_epsilon(study.id, study.settings.delta)
    found = f"this study has spent ε = {spent:.2f} of {study.settings.epsilon:g}"
    return approval.cohort, Check("Budget", found)
