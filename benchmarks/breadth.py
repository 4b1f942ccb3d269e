"""Every command and the Python API, on a usual input and on one ten times its size. Neither time
nor memory may grow faster than the job. All the data is synthetic.

python benchmarks/breadth.py [PART ...]
"""

import argparse
import os
import shutil
import socket
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import httpx
import numpy as np

from oncofed.simulation.phantoms.tissue import tissue
from oncofed.simulation.provisioning import LOOPBACK, free_port
from oncofed_common.enrolment import fingerprint
from oncofed_common.study import Study
from parties import TINY, Party, started, wait_until
from side_by_side import run_python, timed
from slides import write_mosaic
from stand_ins import write_chest_ct, write_random_model, write_tiny_cohort

CASES, SLICES, SLIDE_TILES, TISSUE_TILES = 300, 100, 82, 12  # the last two along a side
VERSIONS = 20
SECOND_SITE = 40  # its cases, at either size
SLACK = 1.25  # for the noise in a ratio of two single runs
SETTINGS = "--set input_size=16x16x8 --set pretrained=random --set rounds=3"


def python(*arguments):
    with tempfile.TemporaryFile("w+") as output:
        try:
            return run_python(*arguments, output=output)
        except subprocess.CalledProcessError as error:
            output.seek(0)
            raise SystemExit(f"{output.read()}{error}") from None


def oncofed(*lines):
    """Each is "COMMAND[, remark]: ARGUMENTS", and runs in the current folder."""
    for line in lines:
        name, _, arguments = line.partition(": ")
        yield name, python("-m", "oncofed", *name.partition(",")[0].split(), *arguments.split())


def api(name, code):
    yield f"{name}(), in Python", python("-c", f"import oncofed; {code}")


@cache
def write_cohorts(times):
    """north.csv grows, south.csv does not, and both.csv has the two."""
    count = CASES * times
    north = write_tiny_cohort(Path("north").absolute(), range(count), "north")
    south = write_tiny_cohort(Path("south").absolute(), range(count, count + SECOND_SITE), "south")
    Path("both.csv").write_text(north.read_text() + south.read_text().partition("\n")[2])
    Path("prepared/cache").mkdir(parents=True)


def cohort(times):
    """300 cases"""
    write_cohorts(times)
    write_random_model(Path("nodule-model"), "lung-nodule", input_size=TINY["input_size"])
    prepare = f"--task lung-nodule --manifest north.csv --out prepared {SETTINGS}"
    yield from oncofed(
        f"phantoms, a tenth as many: phantoms --patients {CASES * times // 10}",
        "index: north --task lung-nodule --labels north.csv --out indexed.csv",
        f"prepare: {prepare}",
        f"prepare, again: {prepare}",
        "predict: --model nodule-model --manifest north.csv --out scores.csv",
        "evaluate: --model nodule-model --manifest north.csv --prepared prepared --out evaluated",
    )
    yield from api("predict", "oncofed.predict(oncofed.load_model('nodule-model'), 'north.csv')")


def study(times):
    """300 cases at a site"""
    write_cohorts(times)
    port, sites = free_port(), ("north", "south")
    yield from oncofed(
        f"study init: study --task lung-nodule --positive-label large --host {LOOPBACK} "
        f"--port {port} --synthetic {SETTINGS}",
        *(f"site init: {s}-site --name {s} --ledger {s}-ledger --new-ledger" for s in sites[::-1]),
        "study enrol: study north-site/request.toml south-site/request.toml",
        "study packet: study/study.toml",
    )
    yield from roster_change()
    yield from rehearsal()
    decision = "--approver A --ethics none --prepared prepared --fingerprint "
    decision += fingerprint(Study.load(Path("study/study.toml")).digest)
    invited = {s: f"{s}-site study/invitations/{s} --manifest {s}.csv" for s in sites}
    server = Party(Path("study"), ["server", "--linger=30"], Path("server.log"))
    south = Party(Path("south-site"), ["site", "run"], Path("south.log"))
    with started(server):
        wait_until(lambda: server.has_finished() or is_listening(port))
        yield from oncofed(
            f"site check: {invited['north']}",
            *(f"site approve: {invited[site]} {decision}" for site in sites[::-1]),
            "site exclude: north-site synthetic-0",
        )
        with started(south):
            yield from oncofed("site run, with the server: north-site")
            wait_until(lambda: server.has_finished() and south.has_finished())
    yield from oncofed(
        "report, a site's: north-site",
        "report, the coordinator's: study",
        *(f"study {command}: study" for command in ("status", "verify", "renew")),
        "study model: study --version 1 --out version-1",
        "study backup: study study-backup",
        "study restore: study-backup restored",
        "site budget: north-site",
        "site verify: north-site",
        "site backup: north-site ledger-backup",
        "site restore: north-site",
        "site close: north-site --yes",
    )


def roster_change():
    shutil.copytree("study", "changed")
    yield from oncofed(
        "site init: west-site --name west --ledger west-ledger --new-ledger",
        "study enrol, another site: changed west-site/request.toml",
        "study revoke: changed west",
    )


def rehearsal():
    server = Party(Path("study"), ["study", "rehearse"], Path("server.log"))
    south = Party(Path("study/invitations/south"), ["site", "rehearse", "south-site"], server.log)
    with started(server, south):
        yield from oncofed("site rehearse, with the server: north-site study/invitations/north")
        wait_until(lambda: server.has_finished() and south.has_finished())


def history(times):
    """A study of 20 versions"""
    settings = TINY | {"rounds": (rounds := VERSIONS * times), "patience": rounds}
    call = f"oncofed.simulate('long', sites=2, phantoms=20, settings={settings})"
    yield from api("simulate", call)
    yield from oncofed(
        *(f"study {command}: long/server" for command in ("status", "verify")),
        "report: long/server",
        "study backup: long/server long-backup",
        f"study model: long/server --version {rounds - 1} --out late-version",
        *(f"site {command}: long/sites/site-1" for command in ("budget", "verify")),
    )
    port = free_port()
    dashboard = Party(Path("long/server"), ["study", "dashboard", f"--port={port}"], Path("log"))
    with started(dashboard):
        wait_until(lambda: dashboard.has_finished() or is_listening(port))
        address = f"http://{LOOPBACK}:{port}/{Path('long/server/dashboard.key').read_text()}/"
        for name, path in {"page": "", "metrics": "metrics"}.items():
            seconds, answer = timed(httpx.get, address + path)
            answer.raise_for_status()
            yield f"the dashboard's {name}", (seconds, dashboard.process.memory_info().rss)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def simulation(times):
    """300 cases at a site"""
    write_cohorts(times)
    data = f"--manifest both.csv --split-by site --prepared prepared {SETTINGS}"
    yield from oncofed(
        f"simulate: {data} --out run",
        "report, a simulation's: run",
        f"compare: {data} --folds 1 --repeats 1 --rates 1 --only pooled --out comparison",
        "audit: run --references 2 --victims 1 --canaries 1000",
        "export: --model run/model --out exported",
    )


def scan(times):
    """A chest CT of 100 slices"""
    write_chest_ct(Path("ct"), SLICES * times, seed=0)
    yield from oncofed("index: ct --out indexed-ct.csv", "convert: ct ct.nii")
    yield from one_case("lung-ct", "ct")


def slide(times):
    """A slide of 31,488 pixels a side, with 144 tiles of tissue"""
    random = np.random.default_rng(0)
    side, inner = (round(tiles * times**0.5) for tiles in (SLIDE_TILES, TISSUE_TILES))
    layout, patches = np.full((side, side), -1), [tissue(random, 0, np.ones(3)) for _ in range(12)]
    layout[8 : 8 + inner, 8 : 8 + inner] = random.integers(len(patches), size=(inner, inner))
    write_mosaic("slide.tif", patches, layout, mpp=0.97 / 4, zoom=4)
    yield from one_case("lymph-node", "slide.tif")


def one_case(task, image):
    write_random_model(Path(f"{task}-model"), task)
    Path(f"{task}.csv").write_text(f"image,patient_id,label\n{image},p,0")
    yield from oncofed(
        f"prepare: --task {task} --manifest {task}.csv --out {task}-prepared",
        f"predict: --model {task}-model --manifest {task}.csv --out {task}-scores.csv",
    )


def compare(part, times, root):
    """Prints the part's rows, and returns the names of those that grow too fast."""
    costs = []
    for size in (1, times):
        (folder := root / str(size)).mkdir(exist_ok=True)
        os.chdir(folder)
        costs.append(dict(part(size)))  # of a command that runs for both sites, the last
    print(f"\n{part.__doc__}, and {times} times that")
    too_fast = []
    for name, (seconds, peak) in costs[0].items():
        more_seconds, more_peak = costs[1][name]
        slower, larger = more_seconds / seconds, more_peak / peak
        print(
            f"  {name:<30}{seconds:6.1f} s{more_seconds:7.1f} s{slower:6.1f}x"
            f"{peak / 1e9:9.2f} GB{more_peak / 1e9:6.2f} GB{larger:6.1f}x",
            flush=True,
        )
        if max(slower, larger) > SLACK * times:
            too_fast.append(name)
    return too_fast


def main():
    parts = {part.__name__: part for part in (cohort, study, history, simulation, scan, slide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--times", type=int, default=10, help="the larger input's size")
    options = parser.parse_args()
    if options.times < 2 or not set(options.parts) <= set(parts):
        parser.error(f"Choose parts from {', '.join(parts)}, and --times from 2.")
    os.environ["no_proxy"] = "*"
    with tempfile.TemporaryDirectory() as name:
        chosen = (parts[part] for part in options.parts or parts)
        too_fast = [row for part in chosen for row in compare(part, options.times, Path(name))]
    if too_fast:
        raise SystemExit(f"These grow faster than the job: {', '.join(too_fast)}")


if __name__ == "__main__":
    main()
