"""Whole studies over real TLS, Flower and encryption, with the server and sites as threads."""

import json
import threading
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from oncofed_client.privacy.ledger import Ledger
from oncofed_client.site.participant import Participant
from oncofed_client.site.process import run_site
from oncofed_common import messages as m
from oncofed_common.envelope import pack
from oncofed_common.errors import InputError
from oncofed_common.flower.driver_link import DriverLink
from oncofed_common.secure_sum import boxes
from oncofed_common.secure_sum.protocol import SecureSum
from oncofed_server import driver, gateway, rounds, session
from oncofed_server.process import run_server
from oncofed_server.versions import write_version
from parties import MASKED, events, make_federation, model_files, of_kind
from studies import contributors, in_thread, notices, run_study, start_sites


def outcome(federation):
    return json.loads((federation.server / "outcome.json").read_text())


def test_aggregates_are_exact_sums_and_all_models_are_bit_identical(tmp_path, monkeypatch):
    uploaded, opened, links = defaultdict(list), {}, set()
    upload, open_sum, send = SecureSum.upload, SecureSum.open, DriverLink.send

    def record_upload(self, site, key, values):
        uploaded[self.context].append(values.copy())
        return upload(self, site, key, values)

    def record_open(self, *arguments):
        opened[self.context] = open_sum(self, *arguments)
        return opened[self.context]

    monkeypatch.setattr(SecureSum, "upload", record_upload)
    monkeypatch.setattr(SecureSum, "open", record_open)
    monkeypatch.setattr(DriverLink, "send", lambda self, *a: links.add(self) or send(self, *a))
    federation = make_federation(tmp_path, **MASKED | {"local_epochs": 2}, rounds=2)
    run_study(federation)

    assert len(opened) == 4  # scores and values, in each round
    for context, total in opened.items():
        assert len(uploaded[context]) == 5
        assert len(np.unique(total)) > 20
        assert np.array_equal(total, np.sum(uploaded[context], axis=0))
    values = len(list(opened.values())[1])
    assert values == pytest.approx(0.1 * outcome(federation)["trained_parameters"], rel=0.01)
    assert len(set(model_files(federation))) == 1
    assert 7.9 < outcome(federation)["epsilon"] <= 8
    assert not list(tmp_path.rglob("box.key"))
    state = links.pop()._superlink.state  # nothing piles up in Flower from round to round
    stores = (state.object_store, state.message_store)
    assert list(map(len, stores)) == [0, 0]

    for version in range(3):
        write_version(federation.server, version, tmp_path / str(version))
    versions = [(tmp_path / f"{version}/model.safetensors").read_bytes() for version in range(3)]
    assert len(set(versions)) == 3
    assert versions[2] == model_files(federation)[0]
    with pytest.raises(InputError, match="0 to 2"):
        write_version(federation.server, 3, tmp_path / "3")


def test_no_id_path_exact_count_or_exception_text_leaves_a_site(tmp_path, monkeypatch, intercept):
    wires, replies, answer = [], [], Participant.answer
    monkeypatch.setattr(Participant, "answer", lambda *a: wires.append(answer(*a)) or wires[-1])
    failed = threading.Event()

    def fail_once(site, request, handle):
        if isinstance(request, m.Train) and not failed.is_set():
            failed.set()
            raise OSError(f"cannot read {tmp_path}/planted-patient")
        replies.append(handle())
        return replies[-1]

    intercept(fail_once)

    def plant(cases):
        return [replace(c, patient=f"planted-{c.patient}", split="train") for c in cases]

    federation = make_federation(
        tmp_path, sites=3, per_site=20, edit=plant, validate_every=1, validation_fraction=0
    )
    assert "failed" in notices(run_study(federation))
    for planted in (b"planted", b"synthetic-", b".dcm", tmp_path.name.encode()):
        assert not any(planted in wire for wire in wires)
    joined = [reply for reply in replies if isinstance(reply, m.Joined)]
    statistics = [s for reply in joined for s in reply.counts.values()]
    statistics += [reply.histogram for reply in replies if isinstance(reply, m.Scored)]
    assert len(statistics) == 21
    assert not any(value.is_integer() for s in statistics for value in s.values)  # empty splits too
    assert len({len(pack(reply)) for reply in joined}) == 1


def test_a_straggler_misses_rounds_and_catches_up(tmp_path, monkeypatch, intercept):
    monkeypatch.setattr(session, "CATCH_UP_BYTES", 1)  # one update a request
    monkeypatch.setattr(gateway, "HOLD_SECONDS", 0.5)  # so that training outlasts the hold
    resume = threading.Event()

    def straggle(site, request, handle):
        if isinstance(request, m.Train):
            if request.model.version == 3:
                resume.set()
            if site == "site-3":
                resume.wait(120)
        return handle()

    intercept(straggle)
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=5, round_deadline=5)
    taking_part = contributors(run_study(federation))
    assert taking_part[:3] == [["site-1", "site-2"]] * 3
    assert taking_part[4] == ["site-1", "site-2", "site-3"]
    assert len(set(model_files(federation))) == 1


@pytest.mark.parametrize(
    ("kind", "damage", "left_out"),
    [
        (m.Released, {"share": bytes(16_384)}, False),
        (m.Uploaded, {"ciphertext": b"short"}, True),
        (m.Uploaded, {"ciphertext": bytes(11 * 2**20)}, True),
        (m.Trained, {"tensor_rms": ()}, True),
    ],
    ids=["wrong share", "truncated", "oversized", "wrong shape"],
)
def test_one_bad_reply_does_not_cost_the_round(tmp_path, intercept, kind, damage, left_out):
    def corrupt(site, request, handle):
        reply = handle()
        is_target = site == "site-1" and isinstance(reply, kind)
        return reply.model_copy(update=damage) if is_target else reply

    intercept(corrupt)
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=1)
    all_events = run_study(federation)
    assert [event["round"] for event in of_kind(all_events, "committed")] == [1]
    assert ("site-1" not in contributors(all_events)[0]) == left_out
    assert ("site-1's reply" in notices(all_events)) == left_out
    assert len(set(model_files(federation))) == 1


@pytest.mark.parametrize("opens", [False, True], ids=["unopenable boxes", "shares of another key"])
def test_a_bad_dealer_is_left_out_and_aborts_cost_no_training(
    tmp_path, monkeypatch, intercept, opens
):
    cheating, seal = threading.local(), boxes.seal

    def bad_seal(content, key, info):
        if not cheating.now:
            return seal(content, key, info)
        return seal(bytes(len(content)), key, info) if opens else seal(content, key, b"")

    def mark(site, request, handle):
        cheating.now = site == "site-3"
        return handle()

    monkeypatch.setattr(boxes, "seal", bad_seal)
    intercept(mark)
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=2)
    all_events = run_study(federation)
    assert "leaving out site-3" in notices(all_events)
    assert contributors(all_events) == [["site-1", "site-2"]] * 2
    empty, real = (sum(e["weights"].values()) for e in of_kind(all_events, "committed"))
    assert (empty, real) == pytest.approx((0, 1))
    assert outcome(federation)["epsilon"] <= 8


def test_a_replayed_reply_is_refused_and_logged(tmp_path, monkeypatch):
    answer, first_answers = Participant.answer, {}

    def replay(self, wire):
        fresh, site = answer(self, wire), self.folder.site_file.parent.name
        first = first_answers.setdefault(site, fresh)
        return first if site == "site-1" and b"Uploaded" in fresh[:20] else fresh

    monkeypatch.setattr(Participant, "answer", replay)
    all_events = run_study(make_federation(tmp_path, sites=3, per_site=4, rounds=1))
    assert "site-1's reply to 'upload values' is refused: a reply to another" in notices(all_events)
    assert contributors(all_events) == [["site-2", "site-3"]]


def test_a_site_that_did_not_contribute_helps_when_a_contributor_cannot(tmp_path, intercept):
    def fail(site, request, handle):
        if (site, type(request)) in (("site-1", m.Upload), ("site-2", m.Release)):
            raise OSError
        if (site, type(request)) == ("site-1", m.Endorse):
            time.sleep(2)
        return handle()

    intercept(fail)
    all_events = run_study(make_federation(tmp_path, sites=3, per_site=4, rounds=1))
    assert "aborted" not in notices(all_events)
    assert contributors(all_events) == [["site-2", "site-3"]]


def test_a_site_that_comes_after_the_end_gets_the_model_and_spends_nothing(tmp_path):
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=1, round_deadline=3)
    *early, late = federation.sites.values()
    for sites, missing in ((early, ["site-3"]), ([late], [])):
        futures = [
            in_thread(run_server, federation.server, None, 30 * (not missing) + 2),
            *(in_thread(run_site, s) for s in sites),
        ]
        for future in futures:
            future.result(timeout=120)
        assert outcome(federation)["sites_without_final_model"] == missing
    assert len(set(model_files(federation))) == 1
    ledger = Ledger(tmp_path / "ledgers/site-3")
    assert ledger.study_epsilon(federation.study.id, 1e-5) == 0
    ledger.connection.close()


@pytest.mark.parametrize("step", ["collect_uploads", "decrypt_together"])
def test_a_server_that_dies_with_a_sum_unopened_resumes_it(tmp_path, monkeypatch, step):
    federation = make_federation(tmp_path, sites=3, per_site=4, rounds=2)
    sites, real_step = start_sites(federation), getattr(rounds, step)

    def crash(session, sealed):
        real_step(session, sealed)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(rounds, step, crash)
        with pytest.raises(SystemExit):
            run_server(federation.server)
    for future in [in_thread(run_server, federation.server), *sites]:
        future.result(timeout=120)
    assert [event["round"] for event in of_kind(events(federation.server), "committed")] == [1, 2]
    assert len(set(model_files(federation))) == 1


def test_stopping_early_gives_everyone_the_best_version(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "version_to_stop_at", lambda seen, _: 1 if 2 in seen else None)
    federation = make_federation(tmp_path, sites=2, per_site=4, rounds=9, validate_every=1)
    run_study(federation)
    assert (outcome(federation)["rounds"], outcome(federation)["model_version"]) == (2, 1)
    write_version(federation.server, 1, tmp_path / "best")
    assert set(model_files(federation)) == {(tmp_path / "best/model.safetensors").read_bytes()}


def test_sites_take_turns_when_fewer_are_wanted_per_round(tmp_path):
    federation = make_federation(tmp_path, sites=3, per_site=4, sites_per_round=2)
    turns = contributors(run_study(federation))
    assert sorted(turns) == [["site-1", "site-2"], ["site-1", "site-3"], ["site-2", "site-3"]]
    assert len(set(model_files(federation))) == 1


def test_a_site_with_wrong_labels_loses_its_weight(tmp_path):
    def invert(cases):
        return [replace(c, label=1 - c.label) if "synthetic-4" in c.patient else c for c in cases]

    federation = make_federation(
        tmp_path,
        sites=4,
        per_site=120,
        edit=invert,
        input_size=(32, 32, 8),
        validation_fraction=0.45,
        test_fraction=0,
        epsilon=30,
        rounds=4,
        validate_every=3,
        warmup_rounds=3,
    )
    first, *_, last = (e["weights"] for e in of_kind(run_study(federation), "committed"))
    assert first["site-4"] > 0.15
    assert last.pop("site-4") == 0
    assert all(last[site] > first[site] for site in last)
    assert len(set(model_files(federation))) == 1
