"""From nothing to a finished study by the coordinator's and the admins' own commands."""

import io
import re
import shutil
import tomllib
from dataclasses import replace

import pytest

from oncofed.packet import RELEASED
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed.simulation.provisioning import free_port
from oncofed_client.site.process import run_site
from oncofed_common import messages
from oncofed_common.enrolment import fingerprint
from oncofed_common.standing import StandingReport
from oncofed_common.storage import exclusive_use
from oncofed_common.study import Study
from oncofed_server.process import run_server
from parties import TINY, make_federation
from studies import Rehearsal, in_thread

SITES = ("north", "south")


@pytest.fixture
def say(run, tmp_path, monkeypatch):
    """Runs a command line in a folder of its own, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    write_phantoms(tmp_path / "data", "lung-nodule", 1, 6, seed=0)

    def call(line, code=0, answer=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = run(*line.split())
        assert result.code == code, result.error
        return " ".join((result.output + result.error).split())

    return call


def start_study(say, name, *, ledgers_are_new=True, epsilon=8):
    changes = TINY | {"input_size": "16,16,8", "rounds": 1, "epsilon": epsilon}
    say(
        f"study init {name}/server --task lung-nodule --positive-label malignant --host localhost "
        f"--port {free_port()} --authority-key {name}.key "
        + " ".join(f"--set {key}={value}" for key, value in changes.items())
    )
    for site in SITES:
        new = "--new-ledger" * ledgers_are_new
        say(f"site init {name}/{site} --name {site} --ledger ledgers/{site} {new}")
    requests = " ".join(f"{name}/{site}/request.toml" for site in SITES)
    return f"study enrol {name}/server {requests} --authority-key {name}.key"


def approval(study, site, invited=None):
    return (
        f"site approve {study}/{site} {study}/server/invitations/{invited or site} "
        "--manifest data/manifest.csv --approver Ada --ethics REC-7"
    )


def test_three_commands_each_finish_a_study_and_the_ledger_remembers(say, tmp_path):
    enrol = start_study(say, "a")
    assert "No site is enrolled yet" in say("study packet a/server/study.toml")
    assert "has no sites" in say("server a/server", 2)
    told = re.search(r"study's fingerprint: (\S+)", say(enrol))[1]
    (tmp_path / "a.key").unlink()  # the server runs without the authority's key

    shown = say(approval("a", "north"), 1, answer="n\n")
    for part in (
        told,
        "south, with the keys",
        "means: 'malignant'",
        "lifetime privacy budget of 6",
    ):
        assert part in shown
    assert say("site budget a/north").endswith("finish")  # declining reserved nothing
    assert "has no approval" in say("site run a/north", 2)
    assert shown.rindex(told) > shown.index("Risks that remain")  # again, beside the question
    say(approval("a", "north"), answer="y\n")
    say(f"{approval('a', 'south')} --fingerprint {told.upper()}")
    assert re.search(r"\d 0.00 (7.9\d|8.00)$", say("site budget a/north"))
    assert "already approved" in say(approval("a", "north"), 2)

    runs = [in_thread(run_site, tmp_path / "a" / site) for site in SITES]
    for future in (in_thread(run_server, tmp_path / "a/server", "127.0.0.1"), *runs):
        future.result(timeout=120)
    assert {key.stat().st_mode & 0o777 for key in tmp_path.rglob("*.key")} == {0o600}
    say("site close a/north --yes")
    models = [path.read_bytes() for path in tmp_path.rglob("model.safetensors")]
    assert (len(models), len(set(models))) == (3, 1)
    assert {path.suffix for path in (tmp_path / "a/north").glob("*")} <= {
        ".toml",
        ".pem",
        ".csv",
        ".lock",
        ".jsonl",
        ".head",
        ".prom",
        ".html",
        ".json",
        "",
    }
    assert {path.parent.name for path in (tmp_path / "a/north").glob("*/*")} == {"model"}
    record = tomllib.loads((tmp_path / "a/north/approval.toml").read_text())
    assert (record["approver"], record["ethics_reference"]) == ("Ada", "REC-7")
    assert fingerprint(bytes.fromhex(record["study_sha256"])) == told

    say(start_study(say, "b", ledgers_are_new=False))
    assert "No patient has budget left" in say(approval("b", "north"), 2)


def test_closing_an_abandoned_study_frees_its_reservation(say, tmp_path):
    for study in "ab":
        say(start_study(say, study, ledgers_are_new=study == "a"))
    older = tmp_path / "a/server/invitations/north/study.toml"  # as if it predated a setting
    older.write_text(older.read_text().replace("patience = 10\n", ""))
    say(approval("a", "north"), answer="y\n")
    assert Study.load(tmp_path / "a/north/study.toml").digest == Study.load(older).digest
    say("site init spare --name spare --ledger ledgers/north")
    shutil.copy(older, tmp_path / "spare")
    say("site close spare --yes")
    assert "No patient has budget left" in say(approval("b", "north"), 2)
    say("site close a/north", answer="y\ny\n")
    assert "is closed" in say("site run a/north", 2)
    assert "Set aside for too little budget: 0" in say(approval("b", "north"), answer="y\n")


def test_a_patient_who_withdraws_is_purged_and_charged_no_further(run, tmp_path):
    def all_train(cases):
        return [replace(case, split="train") for case in cases]

    federation = make_federation(tmp_path, 2, 4, all_train, privacy=False, validation_fraction=0)
    site, gone = federation.sites["site-1"], federation.cases["site-1"][0]
    command = ["site", "exclude", site, gone.case.patient.upper()]
    with exclusive_use(site):
        assert "Stop it first" in run(*command).error
    assert run(*command).code == 0
    assert "no patient" in run(*command).error
    assert {file.stem for file in (site / "cache").iterdir()} == {
        own.key for own in federation.cases["site-1"][1:]
    }
    with Rehearsal(federation) as rehearsal:
        assert sum(rehearsal.join()["site-1"].counts["train"].values) == 3  # exact: no noise
    balances = [line.split()[:2] for line in run("site", "budget", site).output.splitlines()[2:]]
    assert balances == [["3", "inf"], ["1", "0.00"]]


def test_a_mistake_or_a_swapped_file_is_refused(say, tmp_path):
    enrol = start_study(say, "a")
    assert "add --new-ledger" in say("site init x --name x --ledger ledgers/nort", 2)
    assert "already exists" in say("site init x --name x --ledger ledgers/north --new-ledger", 2)
    assert "must outlive" in say("site init x --name x --ledger x/ledger --new-ledger", 2)
    assert "must outlive" in say("site init x --name x --ledger a/north/state/l --new-ledger", 2)
    assert "--name takes" in say("site init x --name St_Mary --ledger ledgers/north", 2)
    init = "study init x --task lung-ct --positive-label y --set pretrained=random --host"
    assert "host = 'https://a'" in say(f"{init} https://a", 2)
    assert "a.key already exists" in say(f"{init} a --authority-key a.key", 2)
    assert not (tmp_path / "x").exists()

    request = (tmp_path / "a/south/request.toml").read_text()
    (tmp_path / "renamed.toml").write_text(request.replace("south", "east"))
    assert "changed after" in say(enrol.replace("a/south/request", "renamed"), 2)
    assert "share a name" in say(enrol.replace("south", "north"), 2)
    assert "at least two" in say(enrol.replace("a/south/request.toml", ""), 2)
    assert "not this study's authority" in say(enrol.replace("a.key", "a/north/signing.key"), 2)
    say(enrol)
    assert "its name and keys are taken" in say(enrol, 2)

    assert "closing empties" in say(f"{approval('a', 'north')} --prepared a/north/mine", 2)
    assert "another site's" in say(approval("a", "north", invited="south"), 2)
    told = fingerprint(Study.load(tmp_path / "a/server/study.toml").digest)
    study = tmp_path / "a/server/invitations/north/study.toml"
    study.write_text(study.read_text().replace("rounds = 1\n", "rounds = 2\n"))
    assert "not the study that you" in say(f"{approval('a', 'north')} --fingerprint {told}", 2)
    say(start_study(say, "b", ledgers_are_new=False, epsilon=9))
    assert "weaker than this hospital's policy" in say(approval("b", "north"), 2)
    shutil.copy(tmp_path / "b/server/invitations/north/certificate.pem", study.parent)
    assert "not from this study's authority" in say(approval("a", "north"), 2)


def test_the_packet_accounts_for_every_field_that_a_site_can_send():
    kinds = [kind for kind in vars(messages).values() if isinstance(kind, type)]
    sent = {name for k in kinds if issubclass(k, messages.Reply) for name in k.model_fields}
    sent |= StandingReport.model_fields.keys()
    assert sent == {name for names in RELEASED.values() for name in names}
