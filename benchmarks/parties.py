"""A small synthetic study whose server and sites are the real command, each in its own process."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil

from oncofed.simulation.partition import partition_cases
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed.simulation.provisioning import provision
from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import prepare_cases
from oncofed_client.preparation.recipes import Recipe
from oncofed_common.models.pretrained import initial_model
from oncofed_common.tasks import TASKS, resolve_settings

TINY = {"input_size": (16, 16, 8), "stages": 1, "pretrained": "random", "views": 1, "rounds": 3}
# More trained values than one ciphertext holds, so that the sites must agree on a mask.
MASKED = {"trainable": "all", "stages": 1, "head_widths": (8,), "local_epochs": 1}


def tiny_settings(**changes):
    return resolve_settings("lung-nodule", None, TINY | changes)


def make_federation(
    folder, sites=5, per_site=8, edit=lambda cases: cases, address=None, evaluators=(), **changes
):
    settings = tiny_settings(**changes)
    task, cache = TASKS["lung-nodule"], VolumeCache(folder / "cache")
    manifest = write_phantoms(folder / "phantoms", "lung-nodule", sites, per_site, seed=0)
    cases = edit(read_manifest(manifest, task, ["site", "synthetic"]))
    dealt = [c for own in partition_cases(cases, settings, 0, "site").values() for c in own]
    by_site = {}
    for own in prepare_cases(dealt, Recipe.of(task, settings.architecture), cache):
        by_site.setdefault(own.case.row.cells["site"], []).append(own)
    initial = initial_model(settings, 0)
    return provision(folder, "lung-nodule", settings, initial, by_site, cache, address, evaluators)


def events(party):
    path = party / "audit.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def of_kind(all_events, kind):
    return [event for event in all_events if event["event"] == kind]


def model_files(federation):
    folders = (federation.server, *federation.sites.values())
    return [(folder / "model/model.safetensors").read_bytes() for folder in folders]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.05)


class Follower:
    """Gives the entries that an audit log has gained since the last call."""

    def __init__(self, party):
        self.path, self.position = party / "audit.jsonl", 0

    def __call__(self):
        with self.path.open("rb") as file:
            file.seek(self.position)
            lines = [line for line in file if line.endswith(b"\n")]
        self.position += sum(map(len, lines))
        return list(map(json.loads, lines))


class Party:
    def __init__(self, folder, arguments, log, prefix=()):
        self.folder, self.log = folder, log
        self.command = [*prefix, sys.executable, "-m", "oncofed", *arguments, str(folder)]
        self._is_tethered = arguments[0] == "server" or arguments[:2] == ["site", "run"]
        self.process = None

    def start(self):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": "*"}
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                self.command + ["--exit-with-stdin"] * self._is_tethered,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
            )

    def kill(self):
        if self.process:
            if self.process.poll() is None:
                self.process.kill()
            self.process.communicate()
        self.process = None

    def has_finished(self):
        code = self.process and self.process.poll()
        if code:
            raise RuntimeError(f"{self.folder.name} failed:\n{self.log.read_text()[-3000:]}")
        return code == 0


@contextmanager
def started(*parties):
    with ExitStack() as stack:
        for party in parties:
            stack.callback(party.kill)
            party.start()
        yield


def parties_of(federation, logs, prefix=lambda site: ()):
    server = Party(federation.server, ["server", "--linger=30"], logs / "server.log")
    return {"server": server} | {
        site: Party(folder, ["site", "run"], logs / f"{site}.log", prefix(site))
        for site, folder in federation.sites.items()
    }
