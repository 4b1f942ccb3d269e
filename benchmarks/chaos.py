"""Run a synthetic study through seeded faults, and check what must hold all the same.

It needs unshare, ip and nft, and root or user namespaces. The seed fixes the faults, not the
moments at which they land.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import testbed
from invariants import AppendOnly, site_violations
from oncofed_common.audit import verify_log
from parties import MASKED, Follower, events, make_federation, model_files, of_kind, parties_of

SUM_STEPS = [
    f"{act} {sum}" for sum in ("scores", "values") for act in ("upload", "endorse", "decrypt")
]
ROUND_STEPS = ["validate", "train", *SUM_STEPS]
ONCE_STEPS = ["join", "evaluate", "finish"]
KILLS = ["kill server", "kill site"]
OTHERS = ["cut upload", "partition", "straggler", "full disk at a site", "full disk at the server"]
AT_ONCE = 2
STALL_SECONDS = 240


def plan_faults(count, chance):
    """Every kind first, then a kill of each side in every step, then any."""

    def anywhere(kind):
        return kind, chance.choice(SUM_STEPS[::3] if kind == "cut upload" else ROUND_STEPS)

    kinds = [*KILLS, *OTHERS]
    every_step = [(kind, step) for step in (*ONCE_STEPS, *ROUND_STEPS) for kind in KILLS]
    faults = [*map(anywhere, kinds), *every_step, *map(anywhere, islice(cycle(kinds[::-1]), count))]
    return chance.sample(faults[:count], count)


class Chaos:
    def __init__(self, parties, hosts, disks, chance, longest):
        self.parties, self.hosts, self.disks = parties, hosts, disks
        self.chance, self.longest = chance, longest
        self.open = {}  # by party: when to mend it, and how
        self.landed = []

    def strike(self, kind, step):
        """False if no party is free for it."""
        wanted = ["server"] if "server" in kind else list(self.hosts)
        free = [n for n in wanted if n not in self.open and not self.parties[n].has_finished()]
        if not free:
            return False
        name, chance = self.chance.choice(free), self.chance
        party, seconds = self.parties[name], chance.uniform(2, self.longest)
        if kind == "cut upload":
            self.hosts[name].cut_after(chance.randrange(30_000, 200_000))
            mend, seconds = self.hosts[name].heal, 3
        elif kind == "partition":
            self.hosts[name].partition()
            mend = self.hosts[name].heal
        elif kind == "straggler":
            party.process.suspend()
            mend = party.process.resume
        elif kind.startswith("full disk"):
            disk = chance.choice(self.disks[name])
            disk.fill(leaving=chance.choice([0, 0, 20_000, 300_000]))
            mend, seconds = disk.free, seconds / 2
        else:
            time.sleep(chance.uniform(0, 0.25))
            party.kill()
            mend, seconds = party.start, chance.uniform(0, 2)
        self.open[name] = (time.monotonic() + seconds, mend)
        self.landed.append((kind, step))
        print(f"{len(self.landed):4} {kind}: {name}, at '{step}'", file=sys.stderr, flush=True)
        return True

    def mend_what_is_due(self):
        for name, (due, mend) in list(self.open.items()):
            if time.monotonic() > due:
                mend()
                del self.open[name]


def run(chaos, faults, tables):
    parties = chaos.parties.values()
    news, last_news = Follower(chaos.parties["server"].folder), time.monotonic()
    for party in parties:
        party.start()
    while chaos.open or sum(party.has_finished() for party in parties) < len(parties):
        if steps := [event["step"] for event in of_kind(news(), "asking")]:
            last_news, step = time.monotonic(), steps[-1]
            for fault in [fault for fault in faults if fault[1] == step]:
                if (step in ONCE_STEPS or len(chaos.open) < AT_ONCE) and chaos.strike(*fault):
                    faults.remove(fault)
            for table in tables:
                table.look()
        if time.monotonic() - last_news > STALL_SECONDS:
            raise TimeoutError("the study has stalled")
        chaos.mend_what_is_due()
        time.sleep(0.01)


def violations(federation, tables, hosts):
    study, server = federation.study, federation.server
    for table in tables:
        table.look()
        if table.is_broken:
            yield f"{table.database} lost or changed a row"
    commits = [json.loads(event) for event, _ in tables[0].rows]
    if len(commits) != study.settings.rounds:
        yield f"only {len(commits)} rounds were committed"
    announced = {(e["version"], e["round"]) for e in of_kind(events(server), "committed")}
    if announced - {(commit["version"], commit["round"]) for commit in commits}:
        yield "a committed round was lost"
    verify_log(server / "audit.jsonl", study.server_key)
    received = of_kind(events(server), "received")
    for site, folder in federation.sites.items():
        verify_log(folder / "audit.jsonl", study.members[site].signing_key)
        yield from site_violations(site, entries := events(folder), commits)
        logged = {entry["sha256"] for entry in of_kind(entries, "sent")}
        if any(e["site"] == site and e["sha256"] not in logged for e in received):
            yield f"{site} sent something that its log lacks"
        if json.loads((folder / "report.json").read_text())["epsilon"] > study.settings.epsilon:
            yield f"{site} overspent"
        if (packets := hosts[site].packets())["elsewhere"] or not packets["coordinator"]:
            yield f"{site} contacted someone else: {packets}"
    if len(set(model_files(federation))) > 1:
        yield "the final models differ"


def report(chaos, faults, federation, tables, seconds):
    commits = [json.loads(event) for event, _ in tables[0].rows]
    logs = "".join(party.log.read_text() for party in chaos.parties.values())
    kinds = Counter(kind for kind, _ in chaos.landed)
    print(f"{len(chaos.landed)} faults in {seconds:.0f} s: {dict(kinds)}; left over: {faults}")
    for kind in KILLS:
        print(f"{kind}: in {len({step for k, step in chaos.landed if k == kind})} of 11 steps")
    print(
        f"{len(commits)} versions in {commits[-1]['round']} rounds; "
        f"{sum(not any(c['weights'].values()) for c in commits)} changed nothing. "
        f"Writes that met a full disk: {logs.count('Cannot write')}. "
        f"Packets reset: {sum(host.packets()['cut'] for host in chaos.hosts.values())}. "
        f"Packets to anyone else: {sum(h.packets()['elsewhere'] for h in chaos.hosts.values())}."
    )
    found = list(violations(federation, tables, chaos.hosts))
    print("\n".join(found) or "Every check holds.")
    return 1 if found else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=110)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--longest", type=float, default=25, help="seconds that a fault lasts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="an existing folder, to keep the logs")
    options = parser.parse_args()
    testbed.enter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sites = [f"site-{number}" for number in range(1, options.sites + 1)]
        hosts = {site: testbed.Host(site, number) for number, site in enumerate(sites, start=1)}
        disks = {"server": [testbed.Disk(folder / "server")]} | {
            site: [testbed.Disk(folder / kind / site) for kind in ("sites", "ledgers")]
            for site in sites
        }
        for disk in (disk for own in disks.values() for disk in own):
            stack.callback(disk.remove)
        settings = {"rounds": options.rounds, "validate_every": 1, "patience": options.rounds}
        settings |= MASKED | {"round_deadline": 20}
        federation = make_federation(folder, options.sites, 4, address=testbed.SERVER, **settings)
        parties = parties_of(federation, options.logs or folder, lambda s: hosts[s].prefix.split())
        for party in parties.values():
            stack.callback(party.kill)
        tables = [
            AppendOnly(folder / "server/checkpoint.sqlite", "SELECT event, digest FROM versions"),
            *(
                AppendOnly(
                    folder / f"ledgers/{s}/ledger.sqlite", "SELECT * FROM charges ORDER BY id"
                )
                for s in sites
            ),
        ]
        chance, started = random.Random(options.seed), time.monotonic()
        faults = plan_faults(options.faults, chance)
        chaos = Chaos(parties, hosts, disks, chance, options.longest)
        run(chaos, faults, tables)
        return report(chaos, faults, federation, tables, time.monotonic() - started)


if __name__ == "__main__":
    sys.exit(main())
