"""`oncofed study status`: what the dashboard shows, in a terminal."""

from pathlib import Path

from rich.table import Table

from oncofed.simulation.display import describe
from oncofed.terminal import plain_console, printable
from oncofed_server.status import Status

_VERSIONS_SHOWN = 5


def show_status(root: Path) -> None:
    status, console = Status.of(root), plain_console()
    study, settings = status.study, status.study.settings
    console.width = max(console.width, 120)  # a narrow terminal must wrap, not hide figures
    privacy = f"ε at most {settings.epsilon:g}" if settings.privacy else "PRIVACY OFF"
    console.print(
        f"{study.task}{', SYNTHETIC data' * study.synthetic}: {len(status.commits)} of "
        f"{settings.rounds} rounds, roster {study.edition}, {privacy}"
    )
    for line in (status.activity, *status.warnings):
        console.print(line, style="bold")
    if status.sites:
        console.print(_sites(status))
    if status.commits:
        console.print(_versions(status))
    for version, auc in list(status.validations.items())[-_VERSIONS_SHOWN:]:
        console.print(f"Noised validation AUC of version {version}: {describe(auc)}")
    if status.outcome:
        console.print(f"Noised test AUC: {describe(status.outcome.noised_test_auc)}")
    for notice in reversed(status.notices):
        console.print(printable(f"{notice.time:%d %b %H:%M} UTC  {notice.text}"), style="dim")


def _sites(status: Status) -> Table:
    columns = ("site", "state", "weight", "ε spent", "MB up", "MB down", "certificate until")
    table = Table(*columns, box=None, pad_edge=False)
    for site in status.sites:
        figures = (site.weight, site.epsilon, site.bytes_up / 1e6, site.bytes_down / 1e6)
        expiry = f"{site.certificate_expiry:%Y-%m-%d}" if site.certificate_expiry else "-"
        table.add_row(site.name, site.state, *map(_figure, figures), expiry)
    return table


def _versions(status: Status) -> Table:
    columns = ("version", "stored, UTC", "ε spent", "MB up", "MB down", "seconds")
    table = Table(*columns, box=None, pad_edge=False)
    for commit in status.commits[-_VERSIONS_SHOWN:]:
        figures = (commit.epsilon, commit.bytes_up / 1e6, commit.bytes_down / 1e6)
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in commit.seconds.items())
        stored = f"{commit.time:%d %b %H:%M}"
        table.add_row(str(commit.version), stored, *map(_figure, figures), phases)
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
