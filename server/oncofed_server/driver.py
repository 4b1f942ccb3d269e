"""The course of a study up to its final model. Each step resumes from the checkpoint."""

from oncofed_common import messages as m
from oncofed_common.errors import ProtocolError, StudyError
from oncofed_common.settings import GROUPS
from oncofed_common.standing import AWAY_AFTER_SECONDS
from oncofed_server.events import Validation
from oncofed_server.fleet import Question
from oncofed_server.folder import ServerFolder
from oncofed_server.invitations import next_suspects
from oncofed_server.rounds import BudgetSpentError, finish_round, run_round
from oncofed_server.session import RoundAbortedError, Session
from oncofed_server.validation import pooled_auc, require_size, version_to_stop_at

LEFT_OUT_ROUNDS = 10
MAX_CONSECUTIVE_ABORTS = 10


def train_model(session: Session, folder: ServerFolder) -> None:
    study, progress, model = session.study, session.progress, session.model
    if progress.final_version is None:
        patience = AWAY_AFTER_SECONDS if progress.counts else study.settings.round_deadline
        session.fleet.wait_for("connect", study.members, study.threshold, patience)
    aborts = 0
    while progress.final_version is None:
        session.fleet.wait_for("connect", study.members, study.threshold, patience=0)
        try:
            if held := session.checkpoint.held_sum():
                finish_round(session, held)
            elif model.version == study.settings.rounds:
                session.fleet.require_current_roster()
                _end(session, model.version, "all rounds done")
            else:
                session.fleet.require_current_roster()
                _welcome(session, folder)
                _validate(session)
                best = version_to_stop_at(progress.validations, study.settings.patience)
                if best is None:
                    run_round(session)
                else:
                    _end(session, best, f"stopped early: no gain since version {best}")
            aborts = 0
        except BudgetSpentError:
            _end(session, model.version, "too few sites have budget left")
        except RoundAbortedError as abort:
            aborts += 1
            _record_abort(session, abort, aborts)
    session.checkpoint.move(model, progress.final_version)


def _welcome(session: Session, folder: ServerFolder) -> None:
    """Give new sites the initial model, and take their noised counts and feature sums."""
    progress, presence = session.progress, session.fleet.presence
    lacking = max(session.study.threshold - len(session.joined), 0)
    new = [site for site in session.study.members if site not in progress.counts]
    if not lacking and not session.fleet.present().keys() & new:
        return

    def check(site: str, reply: m.Joined) -> None:
        for group in GROUPS:
            require_size(reply.counts.get(group), 2)
        names = session.study.settings.feature_statistics
        if tuple(reply.features) != names:
            raise ProtocolError("it has other feature statistics than the study's")
        for statistic in reply.features.values():
            require_size(statistic, session.model.statistic_size)

    welcome = m.Welcome(initial_model=folder.initial_model.read_bytes())
    question = Question(
        "join", new, lambda site: welcome, m.Joined, check, quorum=lacking, waits_past_deadline=True
    )
    joined = session.ask(question).replies
    for site in new:
        presence.take_bytes(site)  # the initial model is no part of any round
    if len(joined) < lacking:
        raise RoundAbortedError(f"only {len(joined)} sites joined")
    progress.admit(joined, session.study.trainers, session.study.settings)
    session.model.set_centre(progress.centre or ())
    session.checkpoint.save()


def _validate(session: Session) -> None:
    version, validations = session.model.version, session.progress.validations
    if version not in session.study.settings.validated_versions or version in validations:
        return
    bins = session.progress.bins.scheduled
    replies = session.ask(
        Question(
            "validate",
            session.joined_trainers,
            lambda site: m.Validate(model=session.model_for(site), bins=bins),
            m.Scored,
            lambda site, reply: require_size(reply.histogram, 2 * bins),
            is_for_trainers=True,
            waits_past_deadline=True,
        )
    ).replies
    validations[version] = {site: reply.histogram for site, reply in replies.items()}
    session.checkpoint.save()
    session.events.add(Validation(version=version, noised_auc=pooled_auc(validations[version])))


def _end(session: Session, version: int, reason: str) -> None:
    session.progress.final_version, session.progress.ending = version, reason
    session.checkpoint.save()


def _record_abort(session: Session, abort: RoundAbortedError, aborts: int) -> None:
    progress = session.progress
    suspects = next_suspects(abort.suspects, progress.tried_without, session.study)
    if suspects:
        progress.suspects, progress.suspects_until = suspects, progress.round + LEFT_OUT_ROUNDS
        progress.tried_without |= set(suspects)
    session.checkpoint.hold(None)
    session.checkpoint.save()
    left_out = f"; leaving out {', '.join(suspects)}" if suspects else ""
    session.events.notice(f"Round {progress.round} aborted: {abort}{left_out}")
    if aborts >= MAX_CONSECUTIVE_ABORTS:
        raise StudyError(
            f"{aborts} rounds in a row aborted, the last as {abort}. See the sites' logs."
        )
