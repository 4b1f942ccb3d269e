"""The product's server and sites in one process: a whole round but for training and transport."""

import time
import tracemalloc
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from oncofed_client.privacy.gate import Gate
from oncofed_client.site.participant import Participant
from oncofed_client.site.state import OPTIMISER, RESIDUAL
from oncofed_common import messages as m
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.envelope import open_reply, seal_request, unpack
from oncofed_common.keys import load_signing_key
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.settings import GROUPS
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.fleet import Answers
from oncofed_server.folder import ServerFolder
from oncofed_server.rounds import run_round
from oncofed_server.session import Session
from parties import make_federation
from protection_inputs import WATCH_SECONDS, Costs, largest_error, mean_update, update_of
from side_by_side import PeakMemory


class DirectFleet:
    """Hands each signed request straight to its site, and keeps apart what each side spends."""

    def __init__(self, study, key, sites):
        self.study, self._key, self._sites = study, key, sites
        self.versions = {}
        self.presence = SimpleNamespace(take_bytes=lambda site: (0, 0))
        self.costs = Costs()
        self._held_by_sites = 0

    def present(self):
        return dict.fromkeys(self._sites, 0)

    def ask(self, question):
        answers = Answers()
        for site in question.sites:
            wire, nonce = seal_request(self.study, self._key, question.request_for(site))
            reply = open_reply(self.study, site, self._answer(site, wire), nonce)
            if not isinstance(reply, question.reply_kind):
                raise SystemExit(f"{site} answered '{question.step}' with {reply!r}")
            question.check(site, reply)
            answers.replies[site] = reply
        return answers

    def note_server_peak(self):
        held, peak = tracemalloc.get_traced_memory()
        self.costs.server_allocated = max(self.costs.server_allocated, peak - self._held_by_sites)
        tracemalloc.reset_peak()
        return held

    def _answer(self, site, wire):
        before, started, share = self.note_server_peak(), time.process_time(), 1 / len(self._sites)
        answer = self._sites[site].answer(wire)
        self.costs.site_seconds += (time.process_time() - started) * share
        self.costs.bytes_up += len(answer) * share
        self.costs.bytes_down += len(wire) * share
        held, peak = tracemalloc.get_traced_memory()
        self.costs.site_allocated = max(self.costs.site_allocated, peak - before)
        self._held_by_sites += held - before - len(answer)
        tracemalloc.reset_peak()
        return answer


def prepare(folder, sites, settings):
    federation = make_federation(folder, sites, **settings)
    model = GlobalModel(federation.study, ServerFolder.at(federation.server).initial_model)
    return (federation.study, federation.server, federation.sites), model.blocks.tensor_sizes


def measure(rounds, study, server_root, site_roots):
    """The costs of each round. The first traces memory, and has no earlier update to deliver."""
    folder = ServerFolder.at(server_root)
    with ExitStack() as stack:
        stack.enter_context(patch.object(Gate, "train", return_value=True))
        stack.enter_context(patch.object(Gate, "has_trained", return_value=True))
        sites = {n: stack.enter_context(closing(Participant(r))) for n, r in site_roots.items()}
        checkpoint = stack.enter_context(closing(Checkpoint(folder.checkpoint)))
        fleet = DirectFleet(study, load_signing_key(folder.signing_key), sites)
        model = GlobalModel(study, folder.initial_model)
        session = Session(checkpoint, model, fleet, folder.events())
        _join(session, sites, folder.initial_model.read_bytes())
        return [_measure_round(session, sites, number) for number in range(rounds)]


def _measure_round(session, sites, number):
    model, costs = session.model, Costs()
    _stand_in_for_training(sites, model.blocks.values, number)
    before, session.fleet.costs = model.weights.copy(), costs
    with PeakMemory(WATCH_SECONDS) as memory:
        if number == 0:
            tracemalloc.start()
        started = time.process_time()
        run_round(session)
        costs.server_seconds = time.process_time() - started - costs.site_seconds * len(sites)
        session.fleet.note_server_peak()
        tracemalloc.stop()
    costs.peak_bytes = memory.bytes

    sent = model.blocks.indices(unpack(SparseUpdate, model.last_update).mask)
    expected = np.zeros_like(before)
    expected[sent] = mean_update(len(sites), len(before), number)[sent]
    costs.error = largest_error(model.weights - before, expected)
    return costs


def _join(session, sites, initial_model):
    """With equal counts, so that the sites weigh alike, as they do with the peers."""
    for site in sites.values():
        site._replica.receive_initial(initial_model)  # a real join would build the network too
        _ = site._replica.model  # loaded once for a whole study
    counts = {g: m.Noised(release=f"{g}/counts", values=(150, 150), noise_std=1) for g in GROUPS}
    joined = m.Joined(counts=counts, features={}, epsilon=None)
    session.progress.admit(dict.fromkeys(sites, joined), sites, session.study.settings)


def _stand_in_for_training(sites, values, round_number):
    """Stores what training would: the residual, and Adam's state."""
    for place, site in enumerate(sites.values()):
        update = update_of(place, values, round_number)
        adam = {"exp_avg": update, "exp_avg_sq": np.square(update)}
        with site._state.transaction({RESIDUAL: {RESIDUAL: update}, OPTIMISER: adam}):
            pass
