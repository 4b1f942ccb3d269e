"""The coordinator's report, from the sites' noised releases alone."""

from contextlib import closing
from pathlib import Path

from oncofed_common.errors import InputError
from oncofed_common.evidence.report import Costs, Headcount, Report, Row, Section
from oncofed_common.messages import Noised
from oncofed_common.metrics import Histogram
from oncofed_common.models.folder import load_description
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.folder import ServerFolder
from oncofed_server.progress import Progress
from oncofed_server.status import Status

_NOISED = (
    "From the sites' noised histograms, in which each patient counts once. The intervals cover the "
    "noise and the bins as well as the sampling. Coarse bins make the AUC read low, and noise "
    "makes the ECE read high."
)


def study_report(root: Path) -> Report:
    folder, status = ServerFolder.checked(root), Status.of(root)
    study, outcome = status.study, status.outcome
    if outcome is None:
        raise InputError(f"The study in {root} has not finished. See: oncofed study status {root}")
    with closing(Checkpoint(folder.checkpoint)) as checkpoint:
        progress = checkpoint.progress
    evaluators = [site for site in study.members if site not in study.trainers]
    return Report(
        title=f"The study of {study.task}",
        task=study.task,
        positive_label=study.positive_label,
        synthetic=study.synthetic,
        may_leave_hospital=study.settings.privacy,
        notes=(
            f"Training ended after {outcome.rounds} rounds: {outcome.ending}."
            + f" Only for evaluation: {', '.join(evaluators)}." * bool(evaluators),
        ),
        cohort={
            site: {group: _headcount(noised) for group, noised in counts.items()}
            for site, counts in sorted(progress.counts.items())
        },
        sections=_results(progress, is_noised=study.settings.privacy),
        course=status.course,
        costs=Costs(
            epsilon=dict(sorted(progress.epsilon.items())),
            delta=outcome.delta,
            upload_bytes=outcome.upload_bytes_per_site_round,
            download_bytes=outcome.download_bytes_per_site_round,
            uncompressed_bytes=4 * outcome.trained_parameters,
        ),
        epsilon=outcome.epsilon,
        model=load_description(folder.model),
        settings=study.settings,
    )


def _results(progress: Progress, *, is_noised: bool) -> tuple[Section, ...]:
    if not (tests := dict(sorted(progress.evaluations["test"].items()))):
        return ()
    pooled = Histogram.pooled(tests.values()).scores(progress.calibration)
    by_site = {s: Histogram.pooled([own]).scores(progress.calibration) for s, own in tests.items()}
    kind = "noised" if is_noised else "binned"
    return (
        Section(
            title=f"Test patients, {kind}",
            note=_NOISED if is_noised else "From the sites' histograms, with no noise.",
            rows=(Row.of("All sites", pooled),),
            is_drawn=True,
        ),
        Section.by_group(f"At each site, {kind}", by_site),
    )


def _headcount(counts: Noised) -> Headcount:
    negatives, positives = (max(value, 0) for value in counts.values)
    is_clear = negatives + positives > 4 * counts.noise_std
    return Headcount(
        patients=max(round(sum(counts.values)), 0),
        images=None,
        positive_share=positives / (negatives + positives) if is_clear else None,
    )
