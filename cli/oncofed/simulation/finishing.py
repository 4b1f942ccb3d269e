"""The finished run's folder: the model, its exact test result, and summary.json."""

import shutil
import time

from rich.console import Console

from oncofed.scored_images import ScoredImages
from oncofed.simulation.options import Options
from oncofed.simulation.provisioning import Federation
from oncofed.simulation.summary import PREDICTIONS, SUMMARY, Summary, privacy_unit
from oncofed_client.cohort import form_cohort, headcounts
from oncofed_client.prediction import Predictor
from oncofed_common.evidence.scores import exact_auc
from oncofed_server.folder import ServerFolder
from oncofed_server.outcome import Outcome


def summarise(
    console: Console,
    federation: Federation,
    options: Options,
    started: float,
    curve: dict[int, float | None],
) -> Summary:
    server, out = ServerFolder.at(federation.server), options.out
    shutil.copytree(server.model, out / "model")
    tested = federation.used("test")
    cohort, site_of = [own for _, own in tested], {own.case.patient: site for site, own in tested}
    scored = ScoredImages.of(console, Predictor(out / "model"), cohort, federation.cache)
    scored.write(out / PREDICTIONS, site=[site_of[case.patient] for case in scored.cases])
    summary = Summary(
        **dict(Outcome.load(server.outcome)),
        task=federation.study.task,
        synthetic=federation.study.synthetic,
        may_leave_hospital=all(own.case.is_synthetic for own in federation.all_cases),
        seed=options.seed,
        test_auc=exact_auc(scored.labels, scored.probabilities),
        test_cases=len(scored.cases),
        left_out_cases=sum(not own.is_used for own in federation.all_cases),
        privacy_unit=privacy_unit(federation.all_cases, options),
        cohort={
            site: headcounts(form_cohort(cases, options.settings, b"").patients)
            for site, cases in federation.cases.items()
        },
        validation_auc_by_version=curve,
        seconds=round(time.monotonic() - started, 1),
    )
    summary.save(out / SUMMARY)
    return summary
