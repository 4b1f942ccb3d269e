"""The coordinator's commands."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from oncofed.options import TASKS, Changes, Listen, Preset, ServerArgument
from oncofed.service import run_as_service

app = Typer(help=__doc__, no_args_is_help=True)
AuthorityKey = Annotated[
    Path | None, Option(metavar="FILE", help="The authority's key, if it is kept off the server.")
]


@app.command()
def init(
    folder: ServerArgument,
    task: Annotated[str, Option(help=TASKS)],
    positive_label: Annotated[str, Option(help="What label 1 means, in words.")],
    host: Annotated[str, Option(help="The name or address at which sites reach the server.")],
    port: int = 8443,
    preset: Preset = None,
    changes: Changes = None,
    authority_key: AuthorityKey = None,
    synthetic: Annotated[bool, Option("--synthetic", help="The sites will use phantoms.")] = False,
) -> None:
    """Make the study file, the initial model and the certificate authority."""
    from oncofed.changes import parse_changes
    from oncofed.coordinator import init_study
    from oncofed_common.tasks import resolve_settings

    init_study(
        folder,
        task=task,
        settings=resolve_settings(task, preset, parse_changes(changes or [])),
        positive_label=positive_label,
        address=(host, port),
        authority_key=authority_key,
        synthetic=synthetic,
    )


@app.command()
def packet(file: Annotated[Path, Argument(help="A study.toml.")]) -> None:
    """Print what a privacy officer needs: data flows, every released field, ε and risks."""
    from oncofed.packet import packet
    from oncofed.terminal import printable
    from oncofed_common.study import Study

    print(printable(packet(Study.load(file))))


@app.command()
def enrol(
    folder: ServerArgument,
    requests: Annotated[list[Path], Argument(help="Each new site's request.toml.")],
    authority_key: AuthorityKey = None,
) -> None:
    """Add sites, also mid-study, and write an invitation for each site."""
    from oncofed.coordinator import enrol

    enrol(folder, requests, authority_key)


@app.command()
def revoke(folder: ServerArgument, site: str) -> None:
    """Cut a site off at once and for good, and issue a roster without it."""
    from oncofed.coordinator import revoke

    revoke(folder, site)


@app.command()
def renew(
    folder: ServerArgument,
    days: Annotated[int, Option(min=1, max=730, help="From today.")] = 365,
    authority_key: AuthorityKey = None,
) -> None:
    """Renew every certificate. The server and connected sites take theirs by themselves."""
    from oncofed_server.enrolment import renew_certificates

    renew_certificates(folder, timedelta(days=days), authority_key)
    print("Renewed. A site whose certificate has already expired needs its invitation again.")


@app.command()
def rehearse(folder: ServerArgument, listen: Listen = None) -> None:
    """Serve two rounds on phantoms, in place of the study. It costs no budget."""
    run_as_service()
    from oncofed.rehearsal.server import rehearse_server

    print(f"The rehearsal has finished. See {rehearse_server(folder, listen)}")


@app.command()
def status(folder: ServerArgument) -> None:
    """Show the rounds, the sites and what the server waits for."""
    from oncofed.status import show_status

    show_status(folder)


@app.command()
def dashboard(
    folder: ServerArgument,
    listen: Annotated[str, Option(metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65_535)] = 8080,
    tls: Annotated[
        Path | None, Option(metavar="PEM", help="A certificate and its key, to serve HTTPS.")
    ] = None,
    forwarded: Annotated[
        bool, Option("--forwarded", help="Only a TLS proxy or the container's host reaches it.")
    ] = False,
) -> None:
    """Serve the status as a web page, with model downloads and Prometheus metrics."""
    from oncofed_server.dashboard.app import serve_dashboard

    serve_dashboard(folder, (listen, port), tls, is_forwarded=forwarded)


@app.command()
def verify(folder: ServerArgument) -> None:
    """Check that nothing in the audit log was changed, moved or cut off."""
    from oncofed.verification import verify_server_log

    verify_server_log(folder)


@app.command()
def backup(
    folder: ServerArgument,
    out: Annotated[Path, Argument(help="A new folder.")],
    authority_key: AuthorityKey = None,
) -> None:
    """Copy the keys, rosters, model versions and audit log, also while the server runs."""
    from oncofed_server.backup import back_up

    lacks = "" if back_up(folder, out, authority_key) else ", but not the authority's"
    print(f"Wrote {out}. Keep it secret: it holds keys{lacks}.")


@app.command()
def restore(
    backup: Annotated[Path, Argument(help="What study backup wrote.")],
    folder: Annotated[Path, Argument(help="A new folder for the study.")],
) -> None:
    """Check a backup, and make a study's folder of it."""
    from oncofed_server.backup import restore

    version = restore(backup, folder)
    print(f"Restored at version {version}. First repeat any later enrol or revoke, in order.")


@app.command()
def model(
    folder: ServerArgument,
    version: Annotated[int, Option(help="0 is the initial model; each round adds one.")],
    out: Annotated[Path, Option(help="A new folder.")],
) -> None:
    """Write any stored version of the global model as a model folder."""
    from oncofed_server.versions import write_version

    write_version(folder, version, out)
