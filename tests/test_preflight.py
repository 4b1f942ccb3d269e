"""What can be tried before any budget is spent: site check, the rehearsal and the pilot."""

import json
import shutil
import socket
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from middleboxes import proxy, self_signed
from oncofed.rehearsal.server import rehearse_server
from oncofed.rehearsal.site import rehearse_site
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.preflight import machine
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.site.folder import create_site
from oncofed_common.settings import GROUPS
from oncofed_common.study import Study
from oncofed_common.tasks import resolve_settings
from oncofed_server import gateway
from oncofed_server.enrolment import enrol_sites
from oncofed_server.folder import ServerFolder
from oncofed_server.process import serve
from parties import events, make_federation, of_kind
from studies import in_thread

PASSWORD = "p@ss"


@pytest.fixture(scope="module")
def invited(tmp_path_factory):
    """A site that has its invitation and has approved nothing, and the running server."""
    folder = tmp_path_factory.mktemp("check")
    server = make_federation(folder, sites=2, per_site=4).server
    Ledger.create(folder / "ledger", Policy()).connection.close()
    study = enrol_sites(server, [create_site(folder / "new", "new", folder / "ledger")])
    manifest = write_phantoms(folder / "data", "lung-nodule", 1, 5, seed=0)
    manifest.write_text(manifest.read_text().replace(",1,", ",Malignant,"))
    with serve(study, ServerFolder.at(server)):
        yield SimpleNamespace(
            folder=folder, invitation=server / "invitations/new", manifest=manifest, study=study
        )


@pytest.fixture
def check(run, invited, monkeypatch):
    """Gives what `site check` printed for each check, with its fix."""
    for name in ("https_proxy", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)

    def call(*failing, manifest=None, invitation=invited.invitation):
        manifest = manifest or invited.manifest
        result = run("site", "check", invited.folder / "new", invitation, "--manifest", manifest)
        lines = result.output.replace("\n" + " " * 13 + "Fix:", " Fix:").splitlines()
        assert [line[6:18].strip() for line in lines if line.startswith("FAIL")] == list(failing)
        assert result.code == (2 if failing else 0)
        assert PASSWORD[-2:] + "@" not in result.output + result.error
        return {line[6:18].strip(): line[18:] for line in lines}

    return call


def test_a_ready_site_passes_and_nothing_is_reserved(check, invited, run):
    found = check()
    assert found.keys() >= {"DNS", "Proxy", "TLS", "Clock", "Disk", "Memory", "GPU", "A round"}
    assert found["Labels"].startswith("'Malignant' (2) is taken to mean")
    assert found["Budget"].startswith("5 patients can afford it")
    assert len(run("site", "budget", invited.folder / "new").output.splitlines()) == 2


def test_each_way_that_a_proxy_can_stand_in_the_way(check, invited, monkeypatch, tmp_path):
    server, inspector = ("127.0.0.1", invited.study.port), self_signed(tmp_path / "i.pem", "Snoop")
    for password, allowed, inspecting, failing, words in [
        ("p%40ss", server, None, None, "opens a tunnel"),
        ("wrongss", server, None, "Proxy", "407 Proxy Authentication Required Fix: Set HTTPS"),
        ("p%40ss", ("127.0.0.1", 1), None, "Proxy", "firewall team to allow 127.0.0.1"),
        ("p%40ss", server, inspector, "TLS", "TLS inspection: the certificate is from 'CN=Snoop'"),
    ]:
        with proxy(f"ada:{PASSWORD}", allowed, inspecting) as between:
            monkeypatch.setenv("HTTPS_PROXY", f"http://ada:{password}@{between.address}")
            assert words in check(*filter(None, [failing]))[failing or "Proxy"]
            assert between.overheard == b""
    assert "does not answer" in check("Proxy")["Proxy"]
    monkeypatch.setenv("HTTPS_PROXY", "ftp://ada:p%40ss@127.0.0.1")
    assert "not usable" in check("Proxy")["Proxy"]


def test_an_unknown_name_a_closed_port_and_a_wrong_clock(check, invited, monkeypatch, tmp_path):
    def unknown(*arguments, **options):
        raise socket.gaierror

    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", unknown)
        assert "is not known" in check("DNS")["DNS"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        moved = shutil.copytree(invited.invitation, tmp_path / "moved")
        invited.study.changed(port=closed.getsockname()[1]).save(moved / "study.toml")
        assert "whether the server runs" in check("Connection", invitation=moved)["Connection"]
    monkeypatch.setattr(gateway, "time", SimpleNamespace(time=lambda: time.time() - 60))
    assert "60 s ahead" in check("Clock")["Clock"]


def test_a_server_of_another_release(check, monkeypatch):
    monkeypatch.setattr(gateway, "PROTOCOL_VERSION", gateway.PROTOCOL_VERSION + 1)
    assert "another release" in check("Release")["Release"]


def test_wrong_data_and_a_small_machine(check, invited, monkeypatch, tmp_path):
    edited = invited.manifest.with_name("edited.csv")
    for old, new, failing, words in [
        ("Malignant", "0", "Labels", "no row is taken to mean"),
        ("Malignant", "maybe", "Manifest", "unknown label 'maybe'"),
        ("1-00001/", "gone/", "Manifest", "row 3: the image"),
    ]:
        edited.write_text(invited.manifest.read_text().replace(old, new))
        assert words in check(failing, manifest=edited)[failing]
    mri = write_phantoms(tmp_path / "mri", "breast-mri", 1, 2, seed=0)
    mri.write_text(mri.read_text().replace("pre,", "image,", 1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(machine, "_MEMORY_LIMIT", tmp_path / "limit")
    Policy(max_epsilon_per_patient=4).save(policy := invited.folder / "ledger/policy.toml")
    check("Images", "Budget", "Disk", "Memory", manifest=mri)
    Policy().save(policy)


def test_a_rehearsal_through_a_proxy_spends_nothing(tmp_path, monkeypatch):
    federation = make_federation(tmp_path, sites=2, per_site=4)
    kept = {p: p.read_bytes() for kind in ("*.sqlite", "*.key") for p in tmp_path.rglob(kind)}
    with proxy(f"ada:{PASSWORD}", ("127.0.0.1", federation.study.port)) as between:
        monkeypatch.setenv("HTTPS_PROXY", f"http://ada:p%40ss@{between.address}")
        monkeypatch.setenv("no_proxy", "")
        sites = [in_thread(rehearse_site, site, None) for site in federation.sites.values()]
        report = in_thread(rehearse_server, federation.server, None).result(timeout=120)
        for page in (report, *(site.result(timeout=60) for site in sites)):
            assert "SYNTHETIC" in page.read_text()
        received = of_kind(events(report.parent), "received")
        assert between.relayed > sum(entry["size"] for entry in received) > 1e6
    assert json.loads((report.parent / "outcome.json").read_text())["rounds"] == 2
    assert Study.load(report.parent / "study.toml").charter != federation.study.charter
    assert {path: path.read_bytes() for path in kept} == kept


def test_a_pilot_leaves_room_for_a_study_at_7_8(tmp_path):
    with closing((ledger := Ledger.create(tmp_path / "ledger", Policy())).connection):
        patients = {group: group for group in GROUPS}
        for study, preset, changes in (("pilot", "pilot", {}), ("main", None, {"epsilon": 7.8})):
            plan = Budget(resolve_settings("lung-nodule", preset, changes)).plan(300)
            assert ledger.enrol(study, patients, plan) == set()
        assert max(balance.committed for balance in ledger.balances(patients)) > 7.85
