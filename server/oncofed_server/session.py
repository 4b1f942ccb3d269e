"""What the steps of a study share: its checkpoint, the model, and the way to the sites."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from oncofed_common.messages import ModelTarget, PaidReply, Reply, Request
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.study import Study
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.events import Asking, EventLog
from oncofed_server.fleet import Answers, Fleet, Question

CATCH_UP_BYTES = 64 * 2**20  # a site that lacks more gets them over several requests


class RoundAbortedError(Exception):
    def __init__(self, reason: str, suspects: Sequence[str] = ()) -> None:
        """The likeliest culprit comes first."""
        super().__init__(reason)
        self.suspects = suspects


class Session:
    def __init__(
        self, checkpoint: Checkpoint, model: GlobalModel, fleet: Fleet, events: EventLog
    ) -> None:
        self.checkpoint = checkpoint
        self.progress = checkpoint.progress
        self.model = model
        self.fleet = fleet
        self.events = events
        self.phase_seconds: defaultdict[str, float] = defaultdict(float)
        self._hashed: tuple[object, bytes] = (None, b"")

    @property
    def study(self) -> Study:
        return self.fleet.study

    @property
    def joined(self) -> list[str]:
        return [site for site in self.study.members if site in self.progress.counts]

    @property
    def joined_trainers(self) -> list[str]:
        return [site for site in self.study.trainers if site in self.progress.counts]

    def adopt(self, study: Study) -> None:
        """A sum that the old roster could not open is given up."""
        self.checkpoint.hold(None)
        self.progress.edition, self.fleet.study = study.edition, study
        self.checkpoint.save()
        self.events.notice(
            f"Roster {study.edition} is in force: any {study.threshold} of "
            f"{', '.join(study.members)}"
        )

    def ask[R: Reply](self, question: Question[R]) -> Answers[R]:
        def with_receipt(site: str) -> Request:
            receipt = self.progress.receipts.get(site)
            return question.request_for(site).model_copy(update={"receipt": receipt})

        self.events.add(Asking(round=self.progress.round, step=question.step))
        started = time.monotonic()
        answers = self.fleet.ask(replace(question, request_for=with_receipt))
        self.phase_seconds[question.step.split()[0]] += time.monotonic() - started
        for site, reply in answers.replies.items():
            if isinstance(reply, PaidReply):
                self.progress.epsilon[site] = reply.epsilon
                self.progress.receipts |= {site: reply.receipt} if reply.receipt else {}
        return answers

    def model_for(self, site: str) -> ModelTarget:
        """The current model, as the updates that the site is believed to lack."""
        version = self.model.version
        held = min(self.fleet.versions.get(site, version), version)
        updates: list[bytes] = []
        for change in self.checkpoint.changes(held, version):
            updates.append(change)
            if sum(map(len, updates)) > CATCH_UP_BYTES:
                break
        self.fleet.versions[site] = version  # it answers Behind if that proves wrong
        return ModelTarget(
            version=version,
            digest=self.model_digest(),
            centre=self.progress.centre or (),
            updates_after=held,
            updates=tuple(updates),
        )

    def model_digest(self) -> bytes:
        """A large model is slow to hash, and its version and centre decide the rest of it."""
        if (key := (self.model.version, self.model.centre.tobytes())) != self._hashed[0]:
            self._hashed = (key, self.model.digest())
        return self._hashed[1]

    def epsilon(self) -> float | None:
        """The largest over sites. None with privacy off."""
        return max((e for e in self.progress.epsilon.values() if e is not None), default=None)

    def record_traffic(self) -> tuple[int, int]:
        """Add the gateway's counts to the totals. Returns the most that any site sent and got."""
        taken = {site: self.fleet.presence.take_bytes(site) for site in self.study.members}
        for site, (up, down) in taken.items():
            self.progress.bytes_up[site] = self.progress.bytes_up.get(site, 0) + up
            self.progress.bytes_down[site] = self.progress.bytes_down.get(site, 0) + down
        return max(up for up, _ in taken.values()), max(down for _, down in taken.values())
