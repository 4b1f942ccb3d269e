"""The end of a study: evaluate the final model, and hand it to every site."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from oncofed_common import messages as m
from oncofed_common.calibration import Calibration
from oncofed_common.messages import Noised
from oncofed_common.metrics import noised_total
from oncofed_common.models.folder import save_model
from oncofed_common.settings import Group
from oncofed_common.slide_calibration import SlideCalibration
from oncofed_server.fleet import Question
from oncofed_server.folder import ServerFolder
from oncofed_server.outcome import Outcome
from oncofed_server.session import Session
from oncofed_server.validation import pooled_auc, require_size


def conclude(session: Session, folder: ServerFolder, linger_seconds: float) -> None:
    """A site that is away for longer gets the model when the server is run again."""
    progress, fleet = session.progress, session.fleet
    if progress.calibration is None:
        _evaluate(session, "validation", progress.bins.validation, Calibration())
        progress.calibration = progress.fit_calibration(
            session.study.trainers, session.study.settings
        )
        session.checkpoint.save()
    calibration = progress.calibration
    if session.study.settings.has_slide_calibration and progress.slide_calibration is None:
        progress.slide_calibration = _calibrate_slides(session, calibration)
        session.checkpoint.save()
    if "test" not in progress.evaluations:
        _evaluate(session, "test", progress.bins.test, calibration)
        session.checkpoint.save()
    save_model(folder.model, session.study, session.model, calibration, progress.slide_calibration)
    started = time.monotonic()
    asked: dict[str, int] = {}
    while True:
        # Once for each connection, so that a site that refuses is not asked without end.
        here = {site: n for site, n in fleet.present().items() if site in _lacking(session)}
        new, asked = dict(here.items() - asked.items()), here
        if new:
            _deliver(session, folder, calibration, new)
        if new or not folder.outcome.exists():
            _outcome(session, calibration.threshold).save(folder.outcome)
        if not _lacking(session) or time.monotonic() - started >= linger_seconds:
            return
        fleet.pause("finish", _lacking(session), since=started)


def _lacking(session: Session) -> list[str]:
    sites = session.fleet.unrevoked(session.study.members)
    return sorted(sites - session.progress.delivered)


def _outcome(session: Session, threshold: float) -> Outcome:
    progress, study = session.progress, session.study
    rounds = session.checkpoint.latest_version
    return Outcome(
        ending=progress.ending,
        rounds=rounds,
        model_version=session.model.version,
        sites=len(study.roster),
        sites_without_final_model=_lacking(session),
        epsilon=session.epsilon(),
        delta=study.settings.delta if study.settings.privacy else None,
        parameters=session.model.parameters,
        trained_parameters=session.model.blocks.values,
        upload_bytes_per_site_round=max([0, *progress.bytes_up.values()]) // max(rounds, 1),
        download_bytes_per_site_round=max([0, *progress.bytes_down.values()]) // max(rounds, 1),
        threshold=threshold,
        noised_validation_auc=pooled_auc(progress.evaluations["validation"]),
        noised_test_auc=pooled_auc(progress.evaluations["test"]),
    )


def _evaluate(
    session: Session, group: Literal["validation", "test"], bins: int, calibration: Calibration
) -> None:
    def request(site: str) -> m.Evaluate:
        model = session.model_for(site)
        return m.Evaluate(model=model, group=group, bins=bins, calibration=calibration)

    session.progress.evaluations[group] = _request_histograms(session, group, bins, request)


def _calibrate_slides(session: Session, calibration: Calibration) -> SlideCalibration:
    from oncofed_common.slide_calibration_fit import SlideScoreModel  # slow to import

    progress = session.progress

    def drop_benched_sites(histograms: Mapping[str, Noised]) -> dict[str, Noised]:
        study = session.study
        return progress.drop_benched_sites(histograms, study.trainers, study.settings)

    patch_histograms = drop_benched_sites(progress.evaluations["validation"])
    prior = SlideScoreModel.from_patches(patch_histograms.values(), calibration)
    prior_calibration = prior.fit_calibration()

    def build_request(site: str) -> m.EvaluateSlides:
        return m.EvaluateSlides(
            model=session.model_for(site),
            calibration=calibration,
            slide_calibration=prior_calibration,
            edges=prior.edges,
        )

    histograms = drop_benched_sites(
        _request_histograms(session, "validation", len(prior.edges) + 1, build_request)
    )
    patient_count = sum(noised_total(progress.counts[site]["validation"]) for site in histograms)
    return prior.fit_calibration(histograms.values(), patient_count)


def _request_histograms(
    session: Session, group: Group, bins: int, request: Callable[[str], m.Request]
) -> dict[str, Noised]:
    def check(site: str, reply: m.Scored) -> None:
        require_size(reply.histogram, 2 * bins)

    sites, asked = None, session.joined if group == "test" else session.joined_trainers
    while sites != session.fleet.unrevoked(asked):  # a revocation cuts the asking short
        sites = session.fleet.unrevoked(asked)
        question = Question(
            "evaluate",
            sites,
            request,
            m.Scored,
            check,
            quorum=min(session.study.threshold, len(sites)),
            waits_past_deadline=True,
            is_for_trainers=group == "validation",
        )
        replies = session.ask(question).replies
    return {site: reply.histogram for site, reply in replies.items()}


def _deliver(
    session: Session, folder: ServerFolder, calibration: Calibration, sites: Collection[str]
) -> None:
    def request(site: str) -> m.Finish:
        initial = b"" if site in session.joined else folder.initial_model.read_bytes()
        return m.Finish(
            model=session.model_for(site),
            calibration=calibration,
            slide_calibration=session.progress.slide_calibration,
            initial_model=initial,
        )

    finished = session.ask(Question("finish", sites, request, m.Finished, quorum=0)).replies
    session.progress.delivered |= finished.keys()
    for site in session.study.members.keys() - session.joined:
        session.fleet.presence.take_bytes(site)  # it took part in no round
    session.record_traffic()
    session.checkpoint.save()
