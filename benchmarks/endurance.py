"""Long and wide studies on synthetic data: restarts, absences, memory and the server's cost."""

import argparse
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from parties import (
    Follower,
    events,
    make_federation,
    model_files,
    of_kind,
    parties_of,
    started,
    wait_until,
)


class Study:
    def __init__(self, federation, parties):
        self.federation, self.parties, self.server = federation, parties, parties["server"]
        self._news, self.seen = Follower(federation.server), []

    def logged(self, kind):
        self.seen += self._news()
        return of_kind(self.seen, kind)

    def reach(self, version):
        def is_there():
            time.sleep(0.1)
            for party in self.parties.values():
                party.has_finished()  # raises if it has failed
            return len(self.logged("committed")) >= version

        wait_until(is_there, seconds=3600)

    def finish(self):
        wait_until(lambda: all(party.has_finished() for party in self.parties.values()), 600)
        print(f"distinct final models among all parties: {len(set(model_files(self.federation)))}")


@contextmanager
def running(sites, rounds):
    with tempfile.TemporaryDirectory() as name:
        federation = make_federation(Path(name), sites, 4, rounds=rounds, patience=rounds)
        parties = parties_of(federation, Path(name))
        with started(*parties.values()):
            yield Study(federation, parties)


def restart_server(study, case):
    study.server.kill()
    before, began = len(study.logged("received")), time.monotonic()
    study.server.start()
    wait_until(lambda: len(study.logged("received")) > before)
    print(f"server restart, {case}: a reply after {time.monotonic() - began:.1f} s")


def recovery():
    with running(sites=5, rounds=90) as study:
        away, other = study.parties["site-5"], study.parties["site-4"]
        study.reach(2)
        for party in (study.server, away):
            second = subprocess.run(party.command, capture_output=True, text=True)
            print(
                f"a second {party.folder.name}: exit {second.returncode}, {second.stderr[:26]}..."
            )
        restart_server(study, "all sites up")
        away.kill()
        left_at = len(study.logged("committed"))
        study.reach(left_at + 2)
        restart_server(study, "one site down")

        other.kill()
        earlier = len(study.logged("waiting"))
        wait_until(lambda: any(len(e["present"]) == 3 for e in study.logged("waiting")[earlier:]))
        sent, versions = len(events(study.parties["site-1"].folder)), study.logged("committed")
        time.sleep(30)
        print(
            f"3 of 5 sites for 30 s: waiting for {study.logged('waiting')[-1]['missing']}; "
            f"{len(events(study.parties['site-1'].folder)) - sent} replies sent, "
            f"{len(study.logged('committed')) - len(versions)} versions made"
        )
        other.start()
        study.reach(left_at + 21)
        away.start()
        study.finish()
        taking_part = "".join(
            "x" if "site-5" in e["weights"] else "." for e in study.logged("committed")
        )
        print(f"site-5 by version: {taking_part}")


def long_study():
    with running(sites=3, rounds=205) as study:
        for version in (10, 50, 100, 150, 200):
            study.reach(version)
            sizes = {n: round(p.process.memory_info().rss / 1e6) for n, p in study.parties.items()}
            print(f"version {version}: MB {sizes}", flush=True)
        study.finish()


def wide_study():
    for sites in (5, 10, 20):
        with running(sites, rounds=8) as study:
            marks = []
            for version in (2, 7):
                study.reach(version)
                received = sum(event["size"] for event in study.logged("received"))
                marks.append((sum(study.server.process.cpu_times()[:2]), received / 1e6))
            seconds, megabytes = ((late - early) / 5 for early, late in zip(*marks, strict=True))
            print(
                f"{sites} sites, {len(study.logged('committed')[-1]['weights'])} contributing: "
                f"{seconds:.2f} CPU s and {megabytes:.2f} MB a round, {seconds / megabytes:.2f} s "
                f"per MB; the server holds {study.server.process.memory_info().rss / 1e6:.0f} MB",
                flush=True,
            )
            study.finish()


if __name__ == "__main__":
    parts = {"recovery": recovery, "long": long_study, "wide": wide_study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
