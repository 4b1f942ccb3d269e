import math
import shutil
import sqlite3

import pytest

from oncofed_client.privacy.accounting import Mechanism, calibrate, epsilon
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.privacy.splits import hashed_split
from oncofed_client.site.participant import Participant
from oncofed_client.site.process import run_site
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.settings import GROUPS
from oncofed_common.storage import exclusive_use
from parties import make_federation, tiny_settings
from studies import Rehearsal


@pytest.fixture
def ledger(tmp_path):
    opened = Ledger.create(tmp_path / "ledger", Policy())
    yield opened
    opened.connection.close()


def spent(ledger, patient):
    (balance,) = ledger.balances([patient])
    return balance.spent


def costing(target):
    return Mechanism(calibrate(target, 1e-5))


def enrol(ledger, study, patients, target):
    plan = {group: [costing(target)] for group in GROUPS}
    return ledger.enrol(study, dict.fromkeys(patients, "train"), plan)


def test_studies_compose_through_the_accountant_not_by_adding(ledger):
    for study in ("first", "second"):
        assert enrol(ledger, study, ["ann"], 5) == set()
        ledger.charge(study, "train", "all", costing(5))
        ledger.close_study(study)
    assert 7 < spent(ledger, "ann") < 8
    assert enrol(ledger, "third", ["ann", "bob"], 5) == {"ann"}
    ledger.charge("third", "train", "all", costing(5))
    assert ledger.members("third") == {"bob"}
    assert spent(ledger, "ann") == epsilon([costing(5)] * 2, 1e-5)
    assert spent(ledger, "bob") == pytest.approx(5, abs=0.02)


def test_an_open_study_reserves_its_plan_and_a_closed_one_only_what_it_spent(ledger):
    enrol(ledger, "first", ["ann"], 8)
    ledger.charge("first", "train", "counts", costing(1))
    ledger.charge("first", "test", "counts", costing(4))  # not ann's group
    assert enrol(ledger, "second", ["ann"], 2) == {"ann"}
    ledger.close_study("first")
    assert enrol(ledger, "third", ["ann"], 7) == set()
    with pytest.raises(ProtocolError, match="closed"):
        ledger.charge("first", "train", "more", costing(1))


def test_a_study_without_privacy_uses_up_its_patients(ledger):
    ledger.enrol("open", {"ann": "train"}, {group: [Mechanism(0)] for group in GROUPS})
    ledger.charge("open", "train", "counts", Mechanism(0))
    assert spent(ledger, "ann") == math.inf
    assert enrol(ledger, "next", ["ann"], 1) == {"ann"}


def test_a_changed_policy_is_logged(ledger, tmp_path):
    Policy(max_epsilon_per_patient=16).save(tmp_path / "ledger/policy.toml")
    for _ in range(2):
        Ledger(tmp_path / "ledger").connection.close()
    logged = [
        Policy.model_validate_json(p)
        for (p,) in ledger.connection.execute("SELECT policy FROM policies")
    ]
    assert [policy.max_epsilon_per_patient for policy in logged] == [8, 16]


@pytest.mark.parametrize("weaker", [{"epsilon": 8.1}, {"delta": 1e-4}, {"privacy": False}])
def test_the_default_policy_refuses_a_weaker_study(weaker):
    Policy().require_allows(tiny_settings())
    with pytest.raises(InputError, match=next(iter(weaker))):
        Policy().require_allows(tiny_settings(**weaker))


def test_splits_follow_the_fractions_and_the_key():
    first, second = (
        [hashed_split(key, str(patient), tiny_settings()) for patient in range(3000)]
        for key in (b"a", b"b")
    )
    assert [first.count(group) / 3000 for group in GROUPS] == pytest.approx(
        [0.7, 0.1, 0.2], abs=0.03
    )
    assert first != second


def test_a_repeated_request_costs_nothing_also_after_a_restart(rehearsal):
    joined, trained = rehearsal.join()["site-1"], rehearsal.train("site-1")
    assert 0 < joined.epsilon < trained.epsilon
    rehearsal.restart("site-1")
    assert rehearsal.train("site-1") == trained
    assert rehearsal.join()["site-1"].counts == joined.counts


def test_restoring_an_old_site_folder_cannot_release_twice(tmp_path, run):
    federation = make_federation(tmp_path, sites=2)
    state = federation.sites["site-1"] / "state"
    shutil.copytree(state, tmp_path / "backup")
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
    shutil.rmtree(state)
    shutil.copytree(tmp_path / "backup", state)
    assert run("site", "restore", state.parent).code == 0
    with Rehearsal(federation) as rehearsal, pytest.raises(ProtocolError, match="already released"):
        rehearsal.join()


def test_a_failed_commit_leaves_neither_charge_nor_update(rehearsal, monkeypatch):
    charge = Ledger.charge

    def charge_then_fail(*arguments):
        charge(*arguments)
        raise sqlite3.OperationalError("database or disk is full")

    before = rehearsal.join()["site-1"].epsilon
    monkeypatch.setattr(Ledger, "charge", charge_then_fail)
    with pytest.raises(sqlite3.OperationalError):
        rehearsal.train("site-1")
    assert rehearsal.join()["site-1"].epsilon == before
    assert not list((rehearsal.federation.sites["site-1"] / "state").glob("residual*"))


def test_a_site_does_not_start_without_its_ledger_on_an_edited_study_or_twice(tmp_path):
    sites = make_federation(tmp_path).sites
    (tmp_path / "ledgers/site-1/ledger.sqlite").unlink()
    study_file = sites["site-2"] / "study.toml"
    study_file.write_text(study_file.read_text().replace("clip_norm = 1", "clip_norm = 2"))
    (tmp_path / "ledgers/site-3/hash.key").write_bytes(bytes(32))
    Policy(max_epsilon_per_study=1).save(tmp_path / "ledgers/site-4/policy.toml")
    reasons = ["has no ledger.sqlite", "not the approved study", "not this ledger's key", "policy"]
    for folder, reason in zip(sites.values(), reasons, strict=False):
        with pytest.raises(InputError, match=reason):
            Participant(folder)
    with exclusive_use(sites["site-5"]), pytest.raises(InputError, match="Another process"):
        run_site(sites["site-5"])


def test_a_later_format_is_refused_by_name(ledger, tmp_path):
    ledger.connection.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format version 2"):
        Ledger(tmp_path / "ledger")


def test_keys_and_state_are_private_to_their_owner(rehearsal, tmp_path):
    secrets = [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.sqlite")]
    assert len(secrets) == 5 * 5 + 3
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
