"""A site's answer to each request. Every request may safely arrive twice."""

import logging
import math
from pathlib import Path

from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.privacy.gate import Gate
from oncofed_client.site.approval import open_approval
from oncofed_client.site.editions import Editions
from oncofed_client.site.entries import Sent
from oncofed_client.site.folder import SiteFile, SiteFolder, open_ledger
from oncofed_client.site.gauges import Gauges
from oncofed_client.site.replica import BehindError, Replica
from oncofed_client.site.spending import Spending
from oncofed_client.site.state import FINISHED
from oncofed_client.site.sums import Sums
from oncofed_client.training.network import Network
from oncofed_common import messages as m
from oncofed_common.endurance import is_disk_full
from oncofed_common.envelope import open_request, seal_reply
from oncofed_common.errors import InputError, ProtocolError, StudyError
from oncofed_common.keys import load_signing_key
from oncofed_common.models.folder import save_model
from oncofed_common.secure_sum.protocol import BadBoxError

log = logging.getLogger(__name__)


class Participant:
    def __init__(self, root: Path, gauges: Gauges | None = None) -> None:
        self.folder = folder = SiteFolder.at(root)
        self._name = SiteFile.load(folder.site_file).name
        self._ledger = ledger = open_ledger(root)
        study, state, approval = open_approval(root, ledger)
        self.study, self._state = study, state
        ledger.policy.require_allows(study.settings)
        self.signing_key = load_signing_key(folder.signing_key)
        self._gate = Gate(study, ledger, state, approval.cohort, VolumeCache(folder.cache))
        self._replica = Replica(study, state, folder.initial_model)
        self.editions = Editions(folder, study)
        self._spending = Spending(study, ledger, state)
        self._sums = Sums(folder, self.editions, state, self._spending)
        self._spending.require_not_behind(None, self.signing_key)
        self._audit = folder.audit_log()
        self._gauges = gauges or Gauges(folder.metrics)
        self._update_gauges()

    @property
    def finished(self) -> bool:
        return self._state.has(FINISHED)

    @property
    def network(self) -> Network | None:
        """With the features that it has stored, for the site's own report."""
        return self._gate.network

    def close(self) -> None:
        self._ledger.connection.close()

    def answer(self, wire: bytes) -> bytes:
        """Why a request failed goes to the site's own log. The server gets a fixed word."""
        request, nonce, reply = None, b"", m.Reply()
        try:
            request, nonce = open_request(self.study, wire)
            self._spending.require_not_behind(request.receipt, self.signing_key)
            reply = self._gate.admit(self.handle(request))
            if isinstance(reply, m.PaidReply):
                receipt = self._spending.receipt(self.signing_key)
                reply = reply.model_copy(update={"receipt": receipt})
        except BehindError as behind:
            reply = m.Behind(version=behind.version)
        except BadBoxError as error:
            log.warning("Refused: %s", error)
            reply = m.Refused(reason="bad box", dealer=error.dealer)
        except ProtocolError as error:
            log.warning("Refused: %s", error)
            reply = m.Refused(reason="not allowed")
        except Exception as error:
            if isinstance(error, InputError | StudyError) or is_disk_full(error):
                raise
            log.exception("A request failed")
            reply = m.Refused(reason="failed")
        sealed = seal_reply(self.study, self.signing_key, reply, nonce)
        self._audit.append(entry := Sent.of(self._name, request, reply, sealed))
        self._gauges.sent_bytes.labels(entry.kind).inc(entry.size)
        self._update_gauges()
        return sealed

    def handle(self, request: m.Request) -> m.Reply:
        gate, reach = self._gate, self._replica.reach
        match request:
            case m.Finish():
                return self._finish(request)
            case _ if self.finished:
                raise ProtocolError("a request after the study finished")
            case m.Welcome():
                return self._join(request)
            case m.Validate():
                histogram = gate.scheduled_validation(reach(request.model), request.bins)
                return m.Scored(histogram=histogram, epsilon=gate.epsilon())
            case m.Train():
                return self._train(request)
            case m.Upload():
                model = self._replica.model
                return self._sums.upload(
                    request, model, has_trained=gate.has_trained(model.version)
                )
            case m.Endorse():
                return self._sums.endorse(request)
            case m.Release():
                return self._sums.release(request)
            case m.Evaluate():
                model = reach(request.model)
                histogram = gate.final_histogram(
                    model, request.group, request.bins, request.calibration
                )
                return m.Scored(histogram=histogram, epsilon=gate.epsilon())
            case m.EvaluateSlides():
                histogram = gate.release_slide_histogram(reach(request.model), request)
                return m.Scored(histogram=histogram, epsilon=gate.epsilon())
        raise ProtocolError("a request of an unknown kind")

    def _update_gauges(self) -> None:
        epsilon = self._gate.epsilon()
        self._gauges.epsilon.set(math.inf if epsilon is None else epsilon)
        self._gauges.version.set(self._replica.stored_version)
        self._gauges.finished.set(self.finished)

    def _join(self, request: m.Welcome) -> m.Joined:
        self._replica.receive_initial(request.initial_model)
        counts, features = self._gate.counts, self._gate.feature_statistics(self._replica.model)
        return m.Joined(counts=counts, features=features, epsilon=self._gate.epsilon())

    def _train(self, request: m.Train) -> m.Trained:
        model = self._replica.reach(request.model)
        has_budget = request.sit_out or self._gate.train(model)
        is_new = self._gate.has_trained(model.version) and not self._sums.has_contributed(
            model.version
        )
        residual, epsilon = self._sums.residual(model), self._gate.epsilon()
        spent = "privacy is off" if epsilon is None else f"ε spent: {epsilon:.2f}"
        facts = {"version": model.version, "epsilon": epsilon}
        log.info("At model version %d; %s", model.version, spent, extra=facts)
        return m.Trained(
            has_update=is_new,
            has_budget=has_budget,
            tensor_rms=tuple(model.blocks.tensor_rms(residual).tolist()),
            largest_score=float(self._sums.scores(model, residual).max()),
            epsilon=epsilon,
        )

    def _finish(self, request: m.Finish) -> m.Finished:
        if not self.finished:
            if request.initial_model:
                self._replica.receive_initial(request.initial_model)
            model = self._replica.reach(request.model)
            save_model(
                self.folder.model, self.study, model, request.calibration, request.slide_calibration
            )
            with self._state.transaction():
                self._ledger.close_study(self.study.id)
                self._sums.forget_round()
                self._state.mark(FINISHED)
        self.folder.box_key.unlink(missing_ok=True)  # recorded boxes can no longer be opened
        return m.Finished()
