"""Asking the sites something, and collecting their signed replies until the deadline."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from oncofed_common.errors import ProtocolError
from oncofed_common.messages import Behind, Refused, Reply, Request
from oncofed_common.study import Study
from oncofed_server.events import EventLog, Waiting
from oncofed_server.post import Letter, Post
from oncofed_server.presence import Presence
from oncofed_server.rosters import Rosters

REPORT_SECONDS = 10
_SMALL_REPLY_BYTES = 4 * 2**20  # a hundred boxes, or the widest feature sum, with room to spare
_TICK_SECONDS = 0.5


@dataclass
class Question[R: Reply]:
    step: str
    sites: Collection[str]
    request_for: Callable[[str], Request]
    reply_kind: type[R]
    check: Callable[[str, R], None] = lambda site, reply: None  # raises ProtocolError
    # Once there is a quorum, only these are waited for. All of `sites` if None.
    awaited: Collection[str] | None = None
    quorum: int | None = None  # the study's threshold if None
    waits_past_deadline: bool = False  # while it lacks a quorum, and has nobody else to ask
    payload_bytes: int = 0
    is_for_trainers: bool = False  # then the sites that only evaluate are not needed


@dataclass
class Answers[R: Reply]:
    replies: dict[str, R] = field(default_factory=dict)
    accused: Counter[str] = field(default_factory=Counter)  # dealers of boxes that did not open


@dataclass
class _Sent:
    letter: Letter
    connection: int


class NewRosterError(Exception):
    """Every site of a later edition has approved it. The step is begun again under it."""

    def __init__(self, study: Study) -> None:
        self.study = study


class Fleet:
    def __init__(
        self,
        study: Study,
        rosters: Rosters,
        post: Post,
        presence: Presence,
        events: EventLog,
    ) -> None:
        self.study = study  # the edition in force
        self.rosters = rosters
        self.presence = presence
        self._post = post
        self._events = events
        # The model version that each site is believed to hold.
        self.versions: dict[str, int] = {}
        self.activity: tuple[str, list[str]] = ("start", [])  # the step, and whom it waits for
        self._reported: object = None

    def present(self) -> dict[str, int]:
        """As the gateway's, but only the sites that can take part under the roster in force."""
        able = self.unrevoked(self.study.members) - self.presence.yet_to_approve(self.study)
        sightings = self.presence.sightings()
        known = set(filter(self.rosters.knows, {sightings[site].approved for site in able}))
        able = {site for site in able if sightings[site].approved in known}
        return {site: times for site, times in self.presence.present().items() if site in able}

    def require_current_roster(self) -> None:
        latest = self.rosters.latest()
        if latest.edition > self.study.edition and not self.presence.yet_to_approve(latest):
            raise NewRosterError(latest)

    def wait_for(self, step: str, sites: Collection[str], quorum: int, patience: float) -> None:
        """Until all of `sites` are present or, after `patience` seconds, a quorum of them."""
        started = time.monotonic()
        while True:
            here = self.present().keys() & set(sites)
            missing = self.unrevoked(sites) - here
            if len(here) < quorum:
                self.require_current_roster()
            elif not missing or time.monotonic() - started >= patience:
                return
            if not missing:  # too many are revoked for the roster in force
                step = "approve a new roster"
                missing = self.presence.yet_to_approve(self.rosters.latest()) or {"a new site"}
            self.pause(step, missing, since=started)

    def pause(self, step: str, missing: Collection[str], *, since: float) -> None:
        self._report(step, missing, since)
        self.presence.wait_for_news(_TICK_SECONDS)

    def ask[R: Reply](self, question: Question[R]) -> Answers[R]:
        answers: Answers[R] = Answers()
        sent: dict[str, _Sent] = {}
        try:
            self._gather(question, sent, answers)
        finally:
            for unanswered in sent.values():
                self._post.discard(unanswered.letter)
        return answers

    def _gather[R: Reply](
        self, question: Question[R], sent: dict[str, _Sent], answers: Answers[R]
    ) -> None:
        pending = set(question.sites)
        awaited = set(question.sites if question.awaited is None else question.awaited)
        quorum = self.study.threshold if question.quorum is None else question.quorum
        eligible = set(self.study.trainers if question.is_for_trainers else self.study.members)
        if question.is_for_trainers:
            quorum = min(quorum, self.study.threshold - len(self.study.roster) + len(eligible))
        others = eligible - pending
        started = clock_start = time.monotonic()
        while pending := self.unrevoked(pending):
            present = self.present()
            late = time.monotonic() - clock_start > self.study.settings.round_deadline
            if len(answers.replies) >= quorum:
                if late or not pending & awaited & present.keys():
                    break
            elif len(answers.replies) + len(pending) < quorum:
                break
            elif len(present) < self.study.threshold:
                # No other step could go on either, and giving up would lose what sites have spent.
                self.require_current_roster()
                clock_start = time.monotonic()
            elif late and (not question.waits_past_deadline or present.keys() & others):
                break
            for site in sorted(pending & present.keys()):
                # Flower never redelivers what a site took before it died, so we ask again.
                if site not in sent or sent[site].connection != present[site]:
                    if site in sent:
                        self._post.discard(sent[site].letter)
                    letter = self._post.send(self.study, site, question.request_for(site))
                    sent[site] = _Sent(letter, present[site])
            self._report(question.step, pending, started)
            for site in self.presence.wait_for_news(_TICK_SECONDS) & sent.keys():
                if self._collect(site, question, sent, answers):
                    pending.remove(site)

    def _collect[R: Reply](
        self, site: str, question: Question[R], sent: dict[str, _Sent], answers: Answers[R]
    ) -> bool:
        """Whether the site has given its last word on the question."""
        reply, max_bytes = None, question.payload_bytes + _SMALL_REPLY_BYTES
        try:
            reply = self._post.collect(self.study, sent[site].letter, question.step, max_bytes)
            if reply is None:
                return False
            if isinstance(reply, Behind):
                self.versions[site] = reply.version
            elif isinstance(reply, Refused):
                dealer = f" from {reply.dealer}" if reply.dealer else ""
                self._events.notice(f"{site} refused '{question.step}': {reply.reason}{dealer}")
                answers.accused.update([reply.dealer] if reply.dealer else [])
            elif isinstance(reply, question.reply_kind):
                question.check(site, reply)
                answers.replies[site] = reply
            else:
                raise ProtocolError("a reply of the wrong kind")
        except ProtocolError as error:
            self._events.notice(f"{site}'s reply to '{question.step}' is refused: {error}")
        self._post.discard(sent.pop(site).letter)
        return not isinstance(reply, Behind)

    def unrevoked(self, sites: Collection[str]) -> set[str]:
        return {site for site in sites if not self.rosters.is_revoked(self.study.members[site])}

    def _report(self, step: str, missing: Collection[str], started: float) -> None:
        """The log gets a wait once it is long, and again whenever it changes."""
        self.activity = (step, sorted(missing))
        if time.monotonic() - started < REPORT_SECONDS:
            self._reported = None
        elif (state := (*self.activity, sorted(self.present()))) != self._reported:
            self._events.add(Waiting(step=step, missing=state[1], present=state[2]))
            self._reported = state
