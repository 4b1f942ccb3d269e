"""The hospital's ledger: what every patient has been charged, across rounds and studies.

A release is charged to a whole group of a study, sampled or not. While a study is open, all that
it may yet release is reserved, so two studies cannot both count on the same budget.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from oncofed_client.privacy.accounting import Mechanism, epsilon
from oncofed_client.privacy.budget import Plan
from oncofed_client.privacy.policy import Policy
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.settings import GROUPS, Group
from oncofed_common.storage import (
    copy_database,
    copy_secret,
    create_database,
    open_database,
    require_intact,
    require_unused,
    write_atomically,
)

FORMAT = 1
_DATABASE, _KEY, _POLICY = "ledger.sqlite", "hash.key", "policy.toml"
_SCHEMA = """
CREATE TABLE hash_key (fingerprint BLOB NOT NULL);
CREATE TABLE policies (seen_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, policy TEXT NOT NULL);
CREATE TABLE studies (
    study TEXT PRIMARY KEY,
    reserved TEXT,  -- NULL once the study is closed
    position BLOB);  -- in its rounds, which the site's own state must match
CREATE TABLE members (
    study TEXT NOT NULL, patient TEXT NOT NULL, split TEXT NOT NULL,
    last_charge INTEGER,  -- set when the patient leaves the study
    PRIMARY KEY (study, patient));
CREATE INDEX members_by_patient ON members (patient);
CREATE TABLE charges (
    id INTEGER PRIMARY KEY, study TEXT NOT NULL, split TEXT NOT NULL, release TEXT NOT NULL,
    noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL,
    UNIQUE (study, split, release))
"""

Membership = tuple[str, Group, int | None]  # study, split, last charge


class Balance(NamedTuple):
    """A patient's lifetime ε."""

    spent: float
    committed: float  # with what open studies have reserved


def copy_ledger(source: Path, target: Path) -> None:
    require_intact(source / _DATABASE, FORMAT)
    _require_files(source)
    copy_database(source / _DATABASE, target / _DATABASE, FORMAT)
    for name in (_KEY, _POLICY):
        copy_secret(source / name, target / name)
    Ledger(target).connection.close()


def _require_files(folder: Path) -> None:
    for name in (_DATABASE, _KEY, _POLICY):
        if not (folder / name).is_file():
            raise InputError(
                f"The privacy ledger in {folder} has no {name}. A new ledger would forget what "
                "patients have spent, so bring back its backup with: oncofed site restore"
            )


class Ledger:
    """Methods that write expect the caller's transaction on `connection`."""

    def __init__(self, folder: Path) -> None:
        _require_files(folder)
        self.key = (folder / _KEY).read_bytes()
        self.policy = Policy.load(folder / _POLICY)
        self.connection = open_database(folder / _DATABASE, FORMAT)
        if self._value("SELECT fingerprint FROM hash_key") != digest(self.key):
            raise InputError(f"{folder / _KEY} is not this ledger's key. Restore it.")
        policy = self.policy.model_dump_json()
        if self._value("SELECT policy FROM policies ORDER BY rowid DESC") != policy:
            self.connection.execute("INSERT INTO policies (policy) VALUES (?)", (policy,))

    @classmethod
    def create(cls, folder: Path, policy: Policy, key: bytes | None = None) -> Self:
        require_unused(folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = key or os.urandom(32)
        write_atomically(folder / _KEY, key, secret=True)
        policy.save(folder / _POLICY)
        fingerprint = f"INSERT INTO hash_key VALUES (X'{digest(key).hex()}')"
        create_database(folder / _DATABASE, f"{_SCHEMA}; {fingerprint}", FORMAT)
        return cls(folder)

    def knows(self, study: str) -> bool:
        return self._value("SELECT 1 FROM studies WHERE study = ?", study) is not None

    def enrol(self, study: str, patients: Mapping[str, Group], plan: Plan) -> set[str]:
        """Freeze a study's cohort. Returns the patients set aside for too little budget."""
        self.register(study, patients)
        return self.reserve(study, plan)

    def register(self, study: str, patients: Mapping[str, Group]) -> None:
        if self.knows(study):
            raise InputError(f"Study {study} is already approved here. Its cohort is frozen.")
        self.connection.execute("INSERT INTO studies VALUES (?, '{}', NULL)", (study,))
        self.connection.executemany(
            "INSERT INTO members VALUES (?, ?, ?, NULL)",
            [(study, patient, split) for patient, split in patients.items()],
        )

    def position(self, study: str) -> bytes | None:
        position = self._value("SELECT position FROM studies WHERE study = ?", study)
        return position if isinstance(position, bytes) else None

    def set_position(self, study: str, position: bytes) -> None:
        self.connection.execute(
            "UPDATE studies SET position = ? WHERE study = ?", (position, study)
        )

    def reserve(self, study: str, plan: Plan) -> set[str]:
        """Replace the study's reservation, and set aside the patients who cannot afford it."""
        self.connection.execute(
            "UPDATE studies SET reserved = ? WHERE study = ?", (json.dumps(plan), study)
        )
        alike = defaultdict(list)
        for patient in self.members(study):
            alike[self._memberships(patient)].append(patient)
        unprotected = any(mechanism.noise_multiplier == 0 for mechanism in plan["train"])
        cap = math.inf if unprotected else self.policy.max_epsilon_per_patient
        set_aside = {
            patient
            for memberships, patients in alike.items()
            if self._epsilon(memberships, with_reserved=True) > cap
            for patient in patients
        }
        self.remove(study, set_aside)
        return set_aside

    def remove(self, study: str, patients: Collection[str]) -> None:
        """They keep the charges so far, and get no later ones."""
        self.connection.executemany(
            "UPDATE members SET last_charge = (SELECT coalesce(max(id), 0) FROM charges) "
            "WHERE study = ? AND patient = ? AND last_charge IS NULL",
            [(study, patient) for patient in patients],
        )

    def members(self, study: str) -> set[str]:
        query = "SELECT patient FROM members WHERE study = ? AND last_charge IS NULL"
        return {patient for (patient,) in self.connection.execute(query, (study,))}

    def charge(self, study: str, split: Group, release: str, mechanism: Mechanism) -> None:
        if self._reserved(study) is None:
            raise ProtocolError("the study is closed in the ledger")
        if release in self.releases(study, split):
            raise ProtocolError(f"the ledger shows that {split}/{release} was already released")
        self.connection.execute(
            "INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (study, split, release, *mechanism),
        )

    def releases(self, study: str, split: Group) -> list[str]:
        query = "SELECT release FROM charges WHERE study = ? AND split = ?"
        return [release for (release,) in self.connection.execute(query, (study, split))]

    def mechanism(self, study: str, split: Group, release: str) -> Mechanism:
        query = (
            "SELECT noise_multiplier, sample_rate, steps FROM charges "
            "WHERE study = ? AND split = ? AND release = ?"
        )
        return Mechanism(*self.connection.execute(query, (study, split, release)).fetchone())

    def close_study(self, study: str) -> None:
        """Free what was reserved and never released."""
        self.connection.execute("UPDATE studies SET reserved = NULL WHERE study = ?", (study,))

    def study_epsilon(self, study: str, delta: float) -> float:
        return max(epsilon(self._charges((study, split, None)), delta) for split in GROUPS)

    def patients(self) -> set[str]:
        return {patient for (patient,) in self.connection.execute("SELECT patient FROM members")}

    def balances(self, patients: Collection[str]) -> Counter[Balance]:
        """How many of the patients have each balance."""
        counts: Counter[Balance] = Counter()
        for memberships, count in Counter(map(self._memberships, patients)).items():
            epsilons = (self._epsilon(memberships, with_reserved=r) for r in (False, True))
            counts[Balance(*epsilons)] += count
        return counts

    def _memberships(self, patient: str) -> tuple[Membership, ...]:
        query = "SELECT study, split, last_charge FROM members WHERE patient = ? ORDER BY study"
        return tuple(self.connection.execute(query, (patient,)))

    def _epsilon(self, memberships: Collection[Membership], *, with_reserved: bool) -> float:
        history = []
        for membership in memberships:
            study, split, last_charge = membership
            plan = self._reserved(study) if with_reserved and last_charge is None else None
            history += plan[split] if plan else self._charges(membership)
        return epsilon(history, self.policy.max_delta)

    def _charges(self, membership: Membership) -> list[Mechanism]:
        query = (
            "SELECT noise_multiplier, sample_rate, steps FROM charges "
            "WHERE study = ? AND split = ? AND id <= coalesce(?, id)"
        )
        return [Mechanism(*row) for row in self.connection.execute(query, membership)]

    def _reserved(self, study: str) -> Plan | None:
        text = self._value("SELECT reserved FROM studies WHERE study = ?", study)
        if text is None:
            return None
        return {
            split: [Mechanism(*m) for m in plan] for split, plan in json.loads(str(text)).items()
        }

    def _value(self, query: str, *parameters: str) -> object:
        row = self.connection.execute(query, parameters).fetchone()
        return row and row[0]
