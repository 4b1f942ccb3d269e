"""Joining, revoking and renewing while a study runs, and what a site makes of a new roster."""

import shutil
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.site import contact
from oncofed_client.site.process import run_site
from oncofed_common import messages as m
from oncofed_common.certificates import expiry_of
from oncofed_common.enrolment import fingerprint
from oncofed_common.errors import ProtocolError
from oncofed_common.study import Study
from oncofed_server import fleet
from oncofed_server.authority import Authority
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.process import run_server
from oncofed_server.status import Status
from parties import MASKED, events, make_federation, of_kind, wait_until
from studies import Rehearsal, contributors, in_thread, notices, start_sites


@pytest.fixture(autouse=True)
def prompt_reports(monkeypatch):
    monkeypatch.setattr(contact, "STANDING_SECONDS", 0)
    monkeypatch.setattr(fleet, "REPORT_SECONDS", 1)


@pytest.fixture
def approve(run):
    def call(server, site, *options):
        told = fingerprint(Study.load(server / "study.toml").digest)
        invitation = server / "invitations" / site.name
        decision = ["--approver", "Ada", "--ethics", "REC-7", "--fingerprint", told]
        return run("site", "approve", site, invitation, *decision, *options)

    return call


def enrol_newcomer(run, folder, server):
    site = folder / "sites/new"
    run("site", "init", site, "--name", "new", "--ledger", folder / "ledgers/new", "--new-ledger")
    assert run("study", "enrol", server, site / "request.toml").code == 0
    return site


def hold_at(intercept, kind, version):
    """Sites wait before answering this about this version, until the event is set."""
    reached, resume = threading.Event(), threading.Event()

    def hold(site, request, handle):
        if isinstance(request, kind) and request.model.version == version:
            reached.set()
            resume.wait(120)
        return handle()

    intercept(hold)
    return reached, resume


def test_a_site_joins_once_every_admin_has_approved_and_certificates_renew(
    tmp_path, run, approve, intercept
):
    federation = make_federation(tmp_path, sites=2, per_site=4, **MASKED, rounds=3)
    server, (first, second) = federation.server, federation.sites.values()
    authority = Authority.load(server / "authority.key", federation.study.authority)
    brief = authority.certify_site("site-1", federation.study.roster[0].signing_key, timedelta(9))
    for file in (first / "certificate.pem", server / "invitations/site-1/certificate.pem"):
        file.write_bytes(brief)
    held = {version: threading.Event() for version in (0, 1)}

    def hold(site, request, handle):
        if isinstance(request, m.Train) and request.model.version in held:
            held[request.model.version].wait(120)
        return handle()

    intercept(hold)
    running = [in_thread(run_server, server), *start_sites(federation)]
    wait_until(lambda: "The certificate of site-1 expires" in notices(events(server)))
    assert "The certificate of site-1 expires" in run("study", "status", server).output
    assert run("study", "renew", server, "--days", 500).code == 0

    new = enrol_newcomer(run, tmp_path, server)
    manifest = write_phantoms(tmp_path / "more", "lung-nodule", 1, 4, seed=1)
    assert approve(server, new, "--manifest", manifest).code == 0
    running.append(in_thread(run_site, new))
    assert "JOINS  new" in approve(server, first).output
    wait_until(lambda: Status.of(server).warnings[-1].endswith("It waits for site-2."))
    held[0].set()
    wait_until(lambda: of_kind(events(server), "committed"))
    assert approve(server, second).code == 0
    wait_until(lambda: Status.of(server).warnings[-1].endswith("the next round."))
    held[1].set()
    for future in running:
        future.result(timeout=120)

    old = ["site-1", "site-2"]
    assert contributors(events(server)) == [old, old, ["new", *old]]
    assert len({file.read_bytes() for file in tmp_path.rglob("model.safetensors")}) == 1
    assert (new / "report.html").exists()
    for party in (server, first, second):
        left = expiry_of((party / "certificate.pem").read_bytes()) - datetime.now(UTC)
        assert left.days == 499


def test_a_revoked_site_is_cut_off_and_the_rest_wait_for_their_own_approval(
    tmp_path, run, approve, intercept
):
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=2, threshold=3)
    server, (*staying, revoked) = federation.server, federation.sites.values()
    reached, resume = hold_at(intercept, m.Train, version=1)
    running = [in_thread(run_server, server), *start_sites(federation)]
    assert reached.wait(120)
    assert "cut off" in run("study", "revoke", server, "site-3").output
    resume.set()
    wait_until(lambda: "gateway refused site-3" in notices(events(server)))
    wait_until(lambda: any("roster" in e["step"] for e in of_kind(events(server), "waiting")))
    assert len(contributors(events(server))) == 1
    assert "revoked" in run("study", "status", server).output
    assert "are taken" in run("study", "enrol", server, revoked / "request.toml").error
    for site in staying:
        assert "LEAVES site-3" in approve(server, site).output
    for future in running[:3]:
        future.result(timeout=120)

    last = of_kind(events(server), "committed")[-1]
    assert sorted(last["weights"]) == ["site-1", "site-2"]
    assert sum(last["weights"].values()) == pytest.approx(1)  # the wait lost no training
    assert not (revoked / "model").exists()
    assert "no site 'site-3'" in run("study", "revoke", server, "site-3").error
    assert "Too few sites" in run("study", "revoke", server, "site-2").output
    (revoked / "certificate.pem").unlink()  # ends its thread
    assert running[3].exception(timeout=30)


def test_a_revocation_during_the_evaluation_keeps_the_other_sites_results(tmp_path, run, intercept):
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=1, threshold=3)
    server, (reached, resume) = federation.server, hold_at(intercept, m.Evaluate, version=1)
    running = [in_thread(run_server, server), *start_sites(federation)]
    assert reached.wait(120)
    run("study", "revoke", server, "site-3")
    wait_until(lambda: [e["step"] for e in of_kind(events(server), "asking")].count("evaluate") > 1)
    resume.set()
    for future in running[:3]:
        future.result(timeout=120)
    with closing(Checkpoint(server / "checkpoint.sqlite")) as checkpoint:
        assert checkpoint.progress.evaluations["validation"].keys() == {"site-1", "site-2"}
    assert (
        "has ended" in run("study", "enrol", server, tmp_path / "sites/site-3/request.toml").error
    )
    (tmp_path / "sites/site-3/certificate.pem").unlink()  # ends its thread


def test_a_restored_server_waits_until_a_lost_revocation_is_repeated(tmp_path, run, approve):
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=1)
    server, (*staying, _) = federation.server, federation.sites.values()
    run("study", "backup", server, tmp_path / "backup")
    run("study", "revoke", server, "site-3")
    for site in staying:
        approve(server, site)
    shutil.rmtree(server)
    run("study", "restore", tmp_path / "backup", server)
    running = [in_thread(run_server, server), *(in_thread(run_site, site) for site in staying)]
    wait_until(lambda: sum("server lacks" in site.state for site in Status.of(server).sites) == 2)
    assert not of_kind(events(server), "asking")
    run("study", "revoke", server, "site-3")
    for future in running:
        future.result(timeout=120)
    assert of_kind(events(server), "committed")[0]["round"] > 100_000


def test_a_site_refuses_a_roster_that_is_unapproved_replaced_or_more_than_a_roster(
    tmp_path, run, approve
):
    federation = make_federation(tmp_path, sites=2, per_site=4)
    server, site = federation.server, federation.sites["site-1"]
    shutil.copytree(server / "invitations/site-1", tmp_path / "old")
    enrol_newcomer(run, tmp_path, server)
    later = Study.load(server / "study.toml")
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        participant, nobody = rehearsal.sites["site-1"], {"site-1": 0}
        under_later = rehearsal.upload_request(study=later.digest, weights=nobody)
        with pytest.raises(ProtocolError, match="has not approved"):
            participant.handle(under_later)

        invitation = server / "invitations/site-1/study.toml"
        later.changed(settings=later.settings.model_copy(update={"epsilon": 50})).save(invitation)
        decision = ["--approver", "Ada", "--ethics", "REC-7"]
        assert (
            "more than its roster"
            in run("site", "approve", site, invitation.parent, *decision).error
        )
        later.save(invitation)
        assert "cohort is frozen" in approve(server, site, "--manifest", "other.csv").error
        assert approve(server, site).code == 0
        assert (
            "approved roster 2" in run("site", "approve", site, tmp_path / "old", *decision).error
        )

        assert participant.handle(under_later).boxes.keys() == {"site-1", "site-2", "new"}
        rehearsal.restart("site-1")
        with pytest.raises(ProtocolError, match="roster 1 after roster 2"):
            rehearsal.sites["site-1"].handle(rehearsal.upload_request(round=2, weights=nobody))


def test_an_expired_certificate_is_replaced_by_hand(tmp_path, run):
    federation = make_federation(tmp_path, sites=2, per_site=4)
    server, site = federation.server, federation.sites["site-1"]
    renew = ["site", "renew", site, server / "invitations/site-1"]
    assert "no longer" in run(*renew).error
    run("study", "renew", server, "--days", 400)
    assert "another site's" in run(*renew[:3], server / "invitations/site-2").error
    assert run(*renew).code == 0
    assert (site / "certificate.pem").read_text() == (renew[3] / "certificate.pem").read_text()
