"""The server and the sites as child processes, none of which outlives the simulation."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from oncofed.simulation.provisioning import LOOPBACK, Federation
from oncofed_client.preparation.workers import usable_cores
from oncofed_common.standing import AWAY_AFTER_SECONDS
from oncofed_server.folder import ServerFolder
from oncofed_server.outcome import Outcome

_REPORT_SECONDS = 3600


@dataclass(frozen=True)
class Child:
    arguments: tuple[str, ...]
    log: Path
    process: subprocess.Popen[bytes]

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        code = self.process.returncode
        return f"killed by signal {-code}" if code < 0 or not lines else lines[-1]


def threads_per_site(sites: int) -> int:
    return max(1, usable_cores() // sites)


@contextmanager
def running(federation: Federation, logs: Path) -> Iterator[tuple[Child, dict[str, Child]]]:
    logs.mkdir(exist_ok=True)
    threads = str(threads_per_site(len(federation.sites)))
    environment = os.environ | {
        "OMP_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "no_proxy": LOOPBACK,
    }
    children: list[Child] = []

    def start(log: Path, *arguments: str) -> Child:
        with log.open("ab") as file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "oncofed", *arguments, "--exit-with-stdin"],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches only the simulation, which ends them
            )
        children.append(Child(arguments, log, process))
        return children[-1]

    try:
        folder, linger = str(federation.server.absolute()), f"--linger={AWAY_AFTER_SECONDS}"
        server = start(logs / "server.log", "server", folder, linger)
        sites = {
            site: start(logs / f"{site}.site.log", "site", "run", str(folder.absolute()))
            for site, folder in federation.sites.items()
        }
        yield server, sites
        for site in Outcome.load(
            ServerFolder.at(federation.server).outcome
        ).sites_without_final_model:
            sites[site].process.kill()
        for child in sites.values():  # each is writing its own report
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_REPORT_SECONDS)
    finally:
        # All that they have promised is already on disk, so there is nothing to wait for.
        for child in children:
            child.process.kill()
        for child in children:
            with suppress(BrokenPipeError):
                child.process.communicate()
