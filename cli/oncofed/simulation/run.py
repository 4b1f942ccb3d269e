"""`oncofed simulate`: start the processes, watch them, summarise."""

from pathlib import Path

import torch
from rich.console import Console

from oncofed.simulation.display import Display, describe
from oncofed.simulation.exact import ExactValidation
from oncofed.simulation.finishing import summarise
from oncofed.simulation.options import Options
from oncofed.simulation.processes import running, threads_per_site
from oncofed.simulation.provisioning import Federation
from oncofed.simulation.report import run_report
from oncofed.simulation.summary import Summary, privacy_unit
from oncofed.simulation.watching import watch
from oncofed_common.evidence.report_files import write_report
from oncofed_common.settings import GROUPS


def run_simulation(
    console: Console, federation: Federation, options: Options, started: float
) -> Summary:
    _introduce(console, federation, privacy_unit(federation.all_cases, options))
    all_threads = torch.get_num_threads()
    torch.set_num_threads(threads_per_site(len(federation.sites)))
    display = Display(console, federation.study)
    with running(federation, options.out / "logs") as (server, sites), display.status:
        watch(federation, server, sites, display, exact := ExactValidation(federation))
        display.status.update("The sites are writing their own reports")
    torch.set_num_threads(all_threads)
    summary = summarise(console, federation, options, started, exact.curve)
    write_report(run_report(options.out), options.out)
    _report(console, summary, options.out)
    return summary


def _introduce(console: Console, federation: Federation, unit: str) -> None:
    study, settings = federation.study, federation.study.settings
    used = {group: [own.case.patient for _, own in federation.used(group)] for group in GROUPS}
    counts = ", ".join(f"{len(set(patients))} {group}" for group, patients in used.items())
    data = "SYNTHETIC phantoms" if study.synthetic else "cases"
    privacy = f"ε={settings.epsilon:g}, δ={settings.delta:g} per {unit}"
    console.print(f"{study.task}: {sum(map(len, used.values()))} {data}; by {unit}: {counts}")
    console.print(
        f"{len(study.roster)} sites, any {study.threshold} finish a round; "
        f"{privacy if settings.privacy else 'PRIVACY OFF'}; trainable: {settings.trainable}"
    )


def _report(console: Console, summary: Summary, out: Path) -> None:
    auc = (
        "not estimable (it lacks a class)"
        if summary.test_auc is None
        else f"{summary.test_auc:.3f}"
    )
    cases = f"{summary.test_cases} {'synthetic ' if summary.synthetic else ''}cases"
    spent = (
        "privacy off"
        if summary.epsilon is None
        else f"ε spent {summary.epsilon:.2f} per {summary.privacy_unit}"
    )
    console.print(f"Finished in {summary.seconds:.0f} s ({summary.ending}); {spent}")
    console.print(f"Test AUC, exact, on {cases}: {auc}", style="bold")
    console.print(f"Test AUC, noised, as the server sees it: {describe(summary.noised_test_auc)}")
    if summary.sites_without_final_model:
        console.print(f"Without the final model: {', '.join(summary.sites_without_final_model)}")
    console.print(f"Wrote {out / 'model'}, {out / 'summary.json'} and {out / 'report.html'}")
    if not summary.may_leave_hospital:
        shared = "Nothing in it" if summary.epsilon is None else "Only model/"
        console.print(f"The folder holds patient data. {shared} may leave the hospital.")
