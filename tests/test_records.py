"""Audit logs, backups, and ledgers that have been put back in time."""

import json
import shutil
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.site.entries import Decided
from oncofed_client.site.participant import Participant
from oncofed_common import messages as m
from oncofed_common.audit import AuditLog, verify_log
from oncofed_common.envelope import open_reply, seal_request
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.keys import load_signing_key, new_signing_key, public_key_text
from oncofed_server import rounds
from oncofed_server.process import run_server
from parties import events, make_federation, model_files, of_kind
from studies import Rehearsal, in_thread, start_sites

KEY = new_signing_key()
PUBLIC_KEY = public_key_text(KEY.public_key())


def written_log(folder, texts=("a", "b", "c", "d")):
    log = AuditLog(folder / "audit.jsonl", KEY)
    log.start()
    for text in texts:
        log.append(Decided(text=text))
    return log, folder / "audit.jsonl"


@given(texts=st.lists(st.text() | st.just("x" * 50_000), max_size=3), torn=st.integers(0, 40))
def test_any_text_is_logged_as_it_is_also_after_a_torn_write(tmp_path_factory, texts, torn):
    log, path = written_log(tmp_path_factory.mktemp("log"), texts)
    path.write_bytes(path.read_bytes() + b'{"event":"decided","text":"cut short here"'[:torn])
    assert verify_log(path, PUBLIC_KEY).entries == len(texts)
    log.append(Decided(text='","signature":"'))
    assert verify_log(path, PUBLIC_KEY).entries == len(texts) + 1
    logged = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    assert logged == [*texts, '","signature":"']


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda lines: [line.replace(b'"b"', b'"x"') for line in lines], "line 2 was changed"),
        (lambda lines: lines[:1] + lines[2:], "before line 2"),
        (lambda lines: [lines[1], lines[0], *lines[2:]], "before line 1"),
        (lambda lines: [*lines, lines[-1]], "before line 5"),
        (lambda lines: lines[:-1], "cut short: it had 4"),
        (lambda lines: [*lines[:-1], lines[-1][:-1]], "cut short"),
        (lambda lines: [], "cut short"),
    ],
)
def test_tampering_shows_and_later_entries_do_not_hide_it(tmp_path, tamper, message):
    log, path = written_log(tmp_path)
    path.write_bytes(b"".join(tamper(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(InputError, match=message):
        verify_log(path, PUBLIC_KEY)
    log.append(Decided(text="later"))
    with pytest.raises(InputError):
        verify_log(path, PUBLIC_KEY)


def test_a_lost_head_or_another_key_shows_but_a_crash_before_the_head_does_not(tmp_path):
    log, path = written_log(tmp_path)
    head = path.with_suffix(".head")
    lagging = head.read_bytes()
    log.append(Decided(text="then a crash"))
    head.write_bytes(lagging)
    log.append(Decided(text="after it"))
    assert verify_log(path, PUBLIC_KEY).entries == 6
    with pytest.raises(InputError, match="not this party's"):
        verify_log(path, public_key_text(new_signing_key().public_key()))
    head.unlink()
    log.append(Decided(text="later"))
    with pytest.raises(InputError, match="before line 7"):
        verify_log(path, PUBLIC_KEY)


def spent(federation, site):
    ledger = Ledger(federation.server.parent / "ledgers" / site)
    with closing(ledger.connection):
        return ledger.study_epsilon(federation.study.id, 1e-5), ledger.balances(ledger.patients())


def test_an_old_ledger_is_refused_until_it_is_made_whole(tmp_path, run):
    federation = make_federation(tmp_path, sites=2, per_site=4)
    site, ledger, backup = federation.sites["site-1"], tmp_path / "ledgers/site-1", tmp_path / "b"
    assert "would be lost" in run("site", "backup", site, site / "copy").error
    assert run("site", "backup", site, backup).code == 0
    assert run("site", "backup", federation.sites["site-2"], tmp_path / "other").code == 0
    assert {file.stat().st_mode & 0o777 for file in backup.iterdir()} == {0o600}
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        trained = rehearsal.train("site-1")
    before = spent(federation, "site-1")
    assert "may be newer" in run("site", "restore", site, backup).error

    shutil.rmtree(ledger)
    shutil.copytree(backup, ledger)
    for command in (["run", site], ["close", site, "--yes"]):
        assert "older than this site's last signed message" in run("site", *command).error
    shutil.rmtree(ledger)
    assert "is missing or damaged" in run("site", "restore", site, tmp_path / "none").error
    assert "in the ledger again: 5" in run("site", "restore", site, backup).output
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        assert rehearsal.train("site-1") == trained
    assert spent(federation, "site-1") == before

    shutil.rmtree(ledger)
    assert "another hospital's" in run("site", "restore", site, tmp_path / "other").error
    assert not ledger.exists()


def test_a_backup_from_before_the_approval_learns_the_whole_study(tmp_path, run):
    federation = make_federation(tmp_path, sites=2, per_site=4)
    site, ledger = federation.sites["site-1"], tmp_path / "ledgers/site-1"
    key, policy = (ledger / "hash.key").read_bytes(), Policy.load(ledger / "policy.toml")
    Ledger.create(tmp_path / "empty", policy, key).connection.close()
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        rehearsal.upload()
    run("site", "exclude", site, federation.cases["site-1"][0].case.patient)
    before = spent(federation, "site-1")
    shutil.rmtree(ledger)
    assert run("site", "restore", site, tmp_path / "empty").code == 0
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
    assert spent(federation, "site-1") == before

    assert "--free-unspent or" in run("site", "close", site, "--yes").error
    assert run("site", "close", site, "--yes", "--keep-reserved").code == 0
    run("site", "backup", site, tmp_path / "between studies")
    shutil.rmtree(ledger)
    assert run("site", "restore", site, tmp_path / "between studies").code == 0
    assert spent(federation, "site-1") == before


def test_an_old_site_folder_neither_endorses_nor_contributes_again(tmp_path, run):
    federation = make_federation(tmp_path, sites=3, per_site=4)
    site = federation.sites["site-1"]
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        rehearsal.train("site-1")
        shutil.copytree(site, tmp_path / "copy")
        terms, uploads = rehearsal.upload()
        rehearsal.endorse("site-1", terms, uploads)
    shutil.copytree(tmp_path / "copy", site, dirs_exist_ok=True)
    assert "folder is an old copy" in run("site", "run", site).error
    assert "unsent update is dropped" in run("site", "restore", site).output
    with Rehearsal(federation) as rehearsal:
        del uploads["site-3"]
        with pytest.raises(ProtocolError, match="round 1 after round 2"):
            rehearsal.endorse("site-1", terms, uploads)
        trained = rehearsal.train("site-1")
        assert (trained.has_update, trained.largest_score) == (False, 0)
        with pytest.raises(ProtocolError, match="no new update"):
            rehearsal.sites["site-1"].handle(rehearsal.upload_request(round=2))


def test_a_whole_machine_put_back_in_time_is_caught_by_its_own_receipt(tmp_path, run):
    federation = make_federation(tmp_path / "now", sites=2, per_site=4)
    site, study = federation.sites["site-1"], federation.study
    shutil.copytree(tmp_path / "now", tmp_path / "snapshot")
    key = load_signing_key(federation.server / "signing.key")
    initial = (federation.server / "initial.safetensors").read_bytes()

    def welcome(receipt):
        wire, nonce = seal_request(study, key, m.Welcome(initial_model=initial, receipt=receipt))
        with closing(Participant(site)) as participant:
            return open_reply(study, "site-1", participant.answer(wire), nonce)

    receipt = welcome(None).receipt
    assert isinstance(welcome(receipt), m.Joined)
    assert welcome(receipt.model_copy(update={"releases": 99})) == m.Refused(reason="not allowed")
    shutil.copytree(tmp_path / "snapshot", tmp_path / "now", dirs_exist_ok=True)
    for shown in (receipt, None):
        with pytest.raises(InputError, match="both are old copies"):
            welcome(shown)
    assert run("site", "exclude", site, federation.cases["site-1"][0].case.patient).code == 0
    assert run("site", "close", site, "--yes", "--free-unspent").code == 0
    epsilon, balances = spent(federation, "site-1")
    assert epsilon == 0
    assert all(balance.committed > 7.9 for balance in balances)  # what it forgot stays reserved


def test_a_lost_server_resumes_from_its_backup_and_the_logs_agree(tmp_path, run, monkeypatch):
    federation = make_federation(tmp_path, sites=2, per_site=4, rounds=4)
    server, backup = federation.server, tmp_path / "backup"
    sites, finish_round = start_sites(federation), rounds.finish_round

    def back_up_then_crash(session, held):
        finish_round(session, held)
        if session.model.version == 1:
            assert run("study", "backup", server, backup).code == 0
        if session.model.version == 3:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "finish_round", back_up_then_crash)
        with pytest.raises(SystemExit):
            run_server(server)
    lost = events(server)
    shutil.rmtree(server)
    assert "version 1" in run("study", "restore", backup, server).output
    assert run("study", "renew", server).code == 0  # the authority came back too
    for future in [in_thread(run_server, server), *sites]:
        future.result(timeout=120)
    weights = [sum(e["weights"].values()) for e in of_kind(events(server), "committed")]
    assert weights == pytest.approx([1, 0, 0, 1])  # what was lost is not counted again
    assert len(set(model_files(federation))) == 1

    site = federation.sites["site-1"]
    received = of_kind(lost + events(server), "received")
    sent = {entry["sha256"] for entry in of_kind(events(site), "sent")}
    assert sent >= {entry["sha256"] for entry in received if entry["site"] == "site-1"} != set()
    assert run("site", "close", site, "--yes").code == 0
    assert f"{len(events(site))} entries" in run("site", "verify", site).output
    assert run("study", "verify", server).code == 0

    (backup / "checkpoint.sqlite").write_bytes(b"damaged" * 999)
    assert "damaged" in run("study", "restore", backup, tmp_path / "again").error
    assert not (tmp_path / "again").exists()
