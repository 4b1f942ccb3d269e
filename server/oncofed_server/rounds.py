"""One round: train, agree on a mask, upload, decrypt together, commit."""

from collections.abc import Mapping

from oncofed_common import messages as m
from oncofed_common.codec.quantisation import score_step, value_steps
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import digest
from oncofed_server.checkpoint import AnnouncedSum, SealedSum
from oncofed_server.events import Committed
from oncofed_server.fleet import Question
from oncofed_server.invitations import invite
from oncofed_server.session import RoundAbortedError, Session
from oncofed_server.summing import collect_uploads, decrypt_together
from oncofed_server.weighting import cap_heaviest


class BudgetSpentError(Exception):
    """Fewer than t sites have a training left, which ends the study normally."""


def run_round(session: Session) -> None:
    session.progress.round += 1
    session.checkpoint.save()  # a crash or an abort burns the number

    trained, weights = _train(session)
    mask = _agree_on_mask(session, trained, weights)
    blocks = session.model.blocks
    steps = value_steps(blocks, {site: t.tensor_rms for site, t in trained.items()}, weights)
    terms = _terms(session, "values", mask, steps, weights)
    announced = AnnouncedSum(terms=terms, mask=mask, values=len(blocks.indices(mask)))
    session.checkpoint.save()
    session.checkpoint.hold(announced)  # sites spend their updates on it, so no crash may lose it
    finish_round(session, announced)


def finish_round(session: Session, held: AnnouncedSum) -> None:
    sealed = held if isinstance(held, SealedSum) else collect_uploads(session, held)
    session.checkpoint.hold(sealed)
    sums = decrypt_together(session, sealed)
    terms = sealed.terms
    update = SparseUpdate.of_sum(terms.weights, terms.steps, sealed.mask, sealed.contributors, sums)
    bytes_up, bytes_down = session.record_traffic()
    weights = {site: sealed.terms.weights[site] for site in sealed.contributors}
    event = Committed(
        round=sealed.terms.round,
        version=session.model.version + 1,
        weights={site: weight / (sum(weights.values()) or 1) for site, weight in weights.items()},
        epsilon=session.epsilon(),
        bytes_up=bytes_up,
        bytes_down=bytes_down,
        seconds={phase: round(seconds, 3) for phase, seconds in session.phase_seconds.items()},
    )
    session.phase_seconds.clear()
    session.progress.tried_without = set()
    session.checkpoint.commit(session.model, update, event)
    session.events.add(event)


def _train(session: Session) -> tuple[dict[str, m.Trained], dict[str, float]]:
    study, threshold = session.study, session.study.threshold
    planned = session.progress.weights(study.trainers, session.model.version, study.settings)
    invited = invite(session.study, session.progress, session.joined, session.fleet.present())

    def check(site: str, reply: m.Trained) -> None:
        if len(reply.tensor_rms) != len(session.model.blocks.tensor_sizes):
            raise ProtocolError("it describes another number of tensors")

    trained = session.ask(
        Question(
            "train",
            invited,
            lambda site: m.Train(model=session.model_for(site), sit_out=not planned[site]),
            m.Trained,
            check,
            waits_past_deadline=True,
        )
    ).replies
    if len(trained) < threshold:
        raise RoundAbortedError(f"only {len(trained)} sites trained")
    spent = [site for site, reply in trained.items() if not reply.has_budget]
    if len(session.joined) - len(spent) < threshold:
        raise BudgetSpentError
    # With fewer than two updates, as after an abort, all weights come out zero. The round then
    # shows at no cost that the sum works again, and commits a version that changes nothing.
    return trained, cap_heaviest(
        {site: planned[site] * t.has_update for site, t in trained.items()}
    )


def _agree_on_mask(
    session: Session, trained: Mapping[str, m.Trained], weights: Mapping[str, float]
) -> bytes:
    blocks = session.model.blocks
    if blocks.sends_all:
        return blocks.full_mask()
    step = score_step([trained[site].largest_score * bool(w) for site, w in weights.items()])
    votes = {site: float(weight > 0) for site, weight in weights.items()}
    terms = _terms(session, "scores", b"", (step,), votes)
    sealed = collect_uploads(session, AnnouncedSum(terms=terms, mask=b"", values=blocks.count))
    return blocks.top_mask(decrypt_together(session, sealed))


def _terms(
    session: Session,
    name: m.SumName,
    mask: bytes,
    steps: tuple[float, ...],
    weights: dict[str, float],
) -> m.SumTerms:
    return m.SumTerms(
        study=session.study.digest,
        round=session.progress.round,
        name=name,
        model=session.model_digest(),
        mask=digest(mask),
        steps=steps,
        weights=weights,
    )
