"""A comparison's results as a report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from oncofed.comparison.folds import Fold
from oncofed.comparison.methods import Method
from oncofed.comparison.runs import Run
from oncofed.simulation.options import Options
from oncofed.simulation.report import unit_notes
from oncofed.simulation.summary import privacy_unit
from oncofed_client.cohort import headcounts
from oncofed_client.preparation.cases import PreparedCase
from oncofed_common.evidence import estimates
from oncofed_common.evidence.intervals import Interval
from oncofed_common.evidence.report import Report, Row, Section
from oncofed_common.evidence.scores import Scores

_AGAINST = "The gains are over the federated model of the first table."
_SECTIONS = {
    "Federated and its baselines": (("", "pooled", "transfer"), ""),
    "Each site alone": (("local",), _AGAINST),
    "The federation at each ε": (("epsilon",), _AGAINST),
    "Compression and weights": (("compression", "weighting"), _AGAINST),
}


@dataclass(frozen=True)
class Result:
    method: Method
    runs: list[Run]  # one for each fold

    @property
    def validation_auc(self) -> float:
        return fmean([r.validation_auc for r in self.runs if r.validation_auc is not None] or [0])

    def scores(self, folds: Sequence[Fold]) -> Scores:
        scores = Scores.joined([run.scores(f) for run, f in zip(self.runs, folds, strict=True)])
        return replace(scores, patients=np.unique(scores.patients, return_inverse=True)[1])


def comparison_report(
    options: Options,
    folds: Sequence[Fold],
    results: Sequence[Result],
    prepared: Sequence[PreparedCase],
) -> Report:
    unit = privacy_unit(prepared, options)
    scores = {result.method.name: result.scores(folds) for result in results}
    reference = next(iter(scores.values()))
    rows = {r.method: _row(r, scores[r.method.name], reference, unit) for r in results}
    sections = [
        Section(title=title, note=note, rows=own, is_drawn="" in parts)
        for title, (parts, note) in _SECTIONS.items()
        if (own := tuple(row for method, row in rows.items() if method.part in parts))
    ]
    aucs = {method: row.evaluation.figures["auc"] for method, row in rows.items()}
    alone = [
        auc.value for m, auc in aucs.items() if m.part == "local" and isinstance(auc, Interval)
    ]
    sites = np.array([site for fold in folds for site in fold.tested_sites])
    return Report(
        title=f"Federated training of {options.task}, compared",
        task=options.task,
        positive_label="as in the manifest",
        synthetic=any(own.case.is_synthetic for own in prepared),
        may_leave_hospital=all(own.case.is_synthetic for own in prepared),
        notes=(
            f"Folds: {folds[-1].number + 1}. Repeats, each with its own sites and folds: "
            f"{folds[-1].repeat + 1}. The cohort is the first fold's. Every row is tested on "
            "the same patients, of all sites. An AUC is the mean over folds, weighted by their "
            "pairs, and a confusion matrix the mean over repeats. The intervals cover the sampling "
            "of test patients, not that of training.",
            "A row that is not private is shown at the best of the learning rates tried, by its "
            "AUC on all sites' validation patients. A private row keeps the study's settings.",
            *([f"The sites alone have a mean AUC of {fmean(alone):.3f}."] if alone else []),
            *unit_notes(unit),
        ),
        cohort={site: headcounts(own) for site, own in folds[0].cohorts.items()},
        sections=tuple(sections),
        auc_at_each_site={
            _title(m): {
                site: estimates.auc(scores[m.name][sites == site]) for site in folds[0].cohorts
            }
            for m in rows
        },
        auc_by_epsilon={m.name: auc for m, auc in aucs.items() if m.part == "epsilon"},
        settings=options.settings,
    )


def _title(method: Method) -> str:
    return (
        f"ε {'= ' * method.settings.privacy}{method.name}"
        if method.part == "epsilon"
        else method.name
    )


def _row(result: Result, scores: Scores, reference: Scores, unit: str) -> Row:
    settings, sat_out = result.method.settings, Counter(s for r in result.runs for s in r.sat_out)
    notes = [f"{site} sat out in {n} of {len(result.runs)}" for site, n in sorted(sat_out.items())]
    privacy = f"private: ε = {settings.epsilon:g} per {unit}"
    if not settings.privacy:
        privacy, notes = "not private", [f"learning rate {settings.learning_rate:.3g}", *notes]
    return Row.of(_title(result.method), scores, reference, privacy=privacy, note="; ".join(notes))
