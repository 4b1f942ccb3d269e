"""What must hold of a study whatever befell it, from its databases and audit logs."""

import sqlite3
from collections import defaultdict
from contextlib import closing, suppress

from parties import of_kind


class AppendOnly:
    """Watches a table. A row that it has seen must never change or go."""

    def __init__(self, database, query):
        self.database, self.query = database, query
        self.rows, self.looks, self.is_broken = [], 0, False

    def look(self):
        # Read-only, so that recovering from a crash is left to the party. It may hold a lock.
        with (
            suppress(sqlite3.OperationalError),
            closing(sqlite3.connect(f"{self.database.as_uri()}?mode=ro", 0.1, uri=True)) as opened,
        ):
            rows = opened.execute(self.query).fetchall()
            self.is_broken |= rows[: len(self.rows)] != self.rows
            self.rows, self.looks = rows, self.looks + 1


def site_violations(site, entries, commits):
    sent = of_kind(entries, "sent")
    uploads, sets, rounds = defaultdict(set), defaultdict(set), defaultdict(set)
    for entry in sent:
        asked = entry["asked"]
        if entry["kind"] == "Uploaded":
            uploads[asked["round"], asked["sum"]].add(entry["content"]["ciphertext"]["hash"])
            if asked["weight"]:
                rounds[asked["model"]].add(asked["round"])
        if entry["kind"] == "Endorsed":
            sets[asked["round"], asked["sum"]].add(tuple(asked["uploads"].values()))
    for found, what in (
        (uploads, "made two uploads to one sum"),
        (sets, "endorsed a second set"),
        (rounds, "gave one update to two rounds"),
    ):
        if any(len(values) > 1 for values in found.values()):
            yield f"{site} {what}"
    counted = [commit["round"] for commit in commits if commit["weights"].get(site)]
    if len(set(counted)) < len(counted) or set(counted) - set().union(*rounds.values()):
        yield f"{site} was counted twice, or for an update that it never gave"
    spent = [entry["content"]["epsilon"] for entry in sent if "epsilon" in entry["content"]]
    if spent != sorted(spent):
        yield f"{site} reported a falling ε"
