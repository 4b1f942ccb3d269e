"""What a site refuses, whatever the server asks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from oncofed_client.site.array_files import map_arrays, write_arrays
from oncofed_common import messages as m
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.envelope import open_reply, pack, seal_reply, seal_request, unpack
from oncofed_common.errors import ProtocolError
from oncofed_common.keys import load_signing_key
from oncofed_common.secure_sum.protocol import BadBoxError


def without(uploads, *names):
    return {name: upload for name, upload in uploads.items() if name not in names}


def residual(rehearsal, name):
    (file,) = (rehearsal.federation.sites[name] / "state").glob("residual-*")
    return load_file(file)["residual"]


@pytest.mark.parametrize("shapes", [{}, {"step": (), "mean": (1001,), "grid": (3, 5)}])
def test_array_files_are_what_safetensors_writes_and_reads(tmp_path, shapes):
    random = np.random.default_rng(0)
    arrays = {name: random.random(shape, "f4").T for name, shape in shapes.items()}
    write_arrays(tmp_path / "ours", arrays)
    save_file({name: array.copy() for name, array in arrays.items()}, tmp_path / "theirs")
    for read in (load_file(tmp_path / "ours"), map_arrays(tmp_path / "theirs")):
        assert read.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(read[name], array, strict=True)


def test_a_set_below_the_threshold_is_not_endorsed(rehearsal):
    terms, uploads = rehearsal.upload()
    for small in ({"site-2": uploads["site-2"]}, without(uploads, "site-4", "site-5")):
        with pytest.raises(ProtocolError, match="at least 4"):
            rehearsal.endorse("site-1", terms, small)


def test_a_second_set_is_refused_also_after_a_restart_or_on_other_terms(rehearsal):
    terms, uploads = rehearsal.upload()
    rehearsal.endorse("site-1", terms, uploads)
    for _ in range(2):
        assert rehearsal.endorse("site-1", terms, uploads)
        with pytest.raises(ProtocolError, match="second set"):
            rehearsal.endorse("site-1", terms, without(uploads, "site-5"))
        with pytest.raises(ProtocolError, match="second set"):
            rehearsal.endorse("site-1", terms.model_copy(update={"mask": bytes(32)}), uploads)
        rehearsal.restart("site-1")


def test_a_split_view_releases_no_share(rehearsal):
    terms, uploads = rehearsal.upload()
    signatures = {
        name: rehearsal.endorse(name, terms, uploads if place < 3 else without(uploads, "site-1"))
        for place, name in enumerate(rehearsal.sites)
    }
    signatures |= {"invented": signatures["site-1"]}
    for site in rehearsal.sites.values():
        with pytest.raises(ProtocolError, match="endorsed the same set"):
            site.handle(m.Release(round=1, name="values", endorsements=signatures))


def test_no_share_without_an_endorsement(rehearsal):
    with pytest.raises(ProtocolError, match="not endorsed"):
        rehearsal.sites["site-1"].handle(m.Release(round=1, name="values", endorsements={}))


def test_a_box_from_another_round_names_its_dealer_and_rounds_only_increase(rehearsal):
    old_terms, old = rehearsal.upload(round=1, weights=dict.fromkeys(rehearsal.sites, 0))
    terms, uploads = rehearsal.upload(round=2)
    with pytest.raises(BadBoxError) as refusal:
        rehearsal.endorse("site-1", terms, uploads | {"site-3": old["site-3"]})
    assert refusal.value.dealer == "site-3"
    rehearsal.restart("site-1")
    with pytest.raises(ProtocolError, match="round 1 after round 2"):
        rehearsal.endorse("site-1", old_terms, old)


def test_weights_that_isolate_one_site_are_not_endorsed(rehearsal):
    terms, uploads = rehearsal.upload(weights=dict.fromkeys(rehearsal.sites, 0.02) | {"site-2": 1})
    with pytest.raises(ProtocolError, match="a tenth"):
        rehearsal.endorse("site-1", terms, uploads)


def test_an_upload_is_spent_once_and_resent_as_stored(rehearsal):
    rehearsal.train("site-1")
    before, request = residual(rehearsal, "site-1"), rehearsal.upload_request()
    first = rehearsal.sites["site-1"].handle(request)
    after = residual(rehearsal, "site-1")
    assert np.abs(after).max() <= 0.00501 < np.abs(before).max()
    rehearsal.restart("site-1")
    assert rehearsal.sites["site-1"].handle(request) == first
    assert np.array_equal(residual(rehearsal, "site-1"), after)
    with pytest.raises(ProtocolError, match="other terms"):
        rehearsal.sites["site-1"].handle(rehearsal.upload_request(steps=(0.5, 0.5)))


def test_a_weight_needs_a_training_that_no_other_round_has_taken(rehearsal):
    site, nobody = rehearsal.sites["site-1"], dict.fromkeys(rehearsal.sites, 0)
    with pytest.raises(ProtocolError, match="no new update"):
        site.handle(rehearsal.upload_request(round=1))
    assert rehearsal.train("site-1").has_update
    site.handle(rehearsal.upload_request(round=2, weights=nobody))
    site.handle(rehearsal.upload_request(round=3))
    assert not rehearsal.train("site-1").has_update
    with pytest.raises(ProtocolError, match="no new update"):
        site.handle(rehearsal.upload_request(round=4))


def test_no_training_beyond_the_rounds_that_the_budget_bought(rehearsal):
    site, model = rehearsal.sites["site-1"], rehearsal.model
    upload = rehearsal.upload_request()
    nothing = np.zeros(model.blocks.values, np.int64)
    terms = upload.terms
    update = pack(
        SparseUpdate.of_sum(terms.weights, terms.steps, upload.mask, rehearsal.sites, nothing)
    )
    replies = [rehearsal.train("site-1")]
    for version in range(4):
        model.apply(update)
        target = rehearsal.target(updates_after=version, updates=(update,))
        replies.append(site.handle(m.Train(model=target, sit_out=False)))
    assert [reply.has_budget for reply in replies] == [True] * 3 + [False] * 2
    assert replies[1].epsilon < replies[2].epsilon == replies[4].epsilon <= 8


def test_a_model_or_roster_other_than_the_approved_is_refused(rehearsal):
    site = rehearsal.sites["site-1"]
    for request, reason in [
        (m.Welcome(initial_model=b"other"), "pins"),
        (m.Train(model=rehearsal.target(digest=bytes(32)), sit_out=False), "hash"),
        (rehearsal.upload_request(model=bytes(32)), "another model"),
        (rehearsal.upload_request(weights={"site-1": 1, "invented": 1}), "outside the roster"),
        (m.Validate(model=rehearsal.target(), bins=2), "schedules no validation"),
    ]:
        with pytest.raises(ProtocolError, match=reason):
            site.handle(request)


def test_only_the_server_can_ask_and_only_the_site_can_answer(rehearsal):
    study, site = rehearsal.study, rehearsal.sites["site-1"]
    request = m.Train(model=rehearsal.target(), sit_out=True)
    forged, _ = seal_request(study, rehearsal.sites["site-2"].signing_key, request)
    assert open_reply(study, "site-1", site.answer(forged), b"") == m.Refused(reason="not allowed")

    server_key = load_signing_key(rehearsal.federation.server / "signing.key")
    wire, nonce = seal_request(study, server_key, request)
    answer = site.answer(wire)
    assert isinstance(open_reply(study, "site-1", answer, nonce), m.Trained)
    with pytest.raises(ProtocolError, match="another request"):
        open_reply(study, "site-1", answer, bytes(16))
    impostor = seal_reply(study, rehearsal.sites["site-2"].signing_key, m.Finished(), nonce)
    with pytest.raises(ProtocolError, match="signature"):
        open_reply(study, "site-1", impostor, nonce)


@given(st.binary(max_size=200) | st.just(b"\x91" * 100_000))
def test_arbitrary_bytes_are_a_protocol_error(packed):
    with pytest.raises(ProtocolError):
        unpack(m.Uploaded, packed)
