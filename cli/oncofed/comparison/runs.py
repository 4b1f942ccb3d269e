"""Training one method on one fold. Each result is stored, so that a comparison can resume."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from oncofed.comparison.federation import federate
from oncofed.comparison.folds import Fold
from oncofed.comparison.methods import Method
from oncofed_client.training.alone import train_alone
from oncofed_client.training.network import Network
from oncofed_client.training.scoring import score_patients
from oncofed_common.documents import Document
from oncofed_common.errors import InputError
from oncofed_common.evidence.scores import Scores, exact_auc
from oncofed_common.models.global_model import GlobalModel


class Run(Document):
    splits: str
    threshold: float
    sat_out: tuple[str, ...]
    validation_auc: float | None
    test_probabilities: tuple[float, ...]

    def scores(self, fold: Fold) -> Scores:
        tested, patients = fold.tested, fold.patients("test")
        scores = Scores.of(tested.labels, self.test_probabilities, tested.owners, self.threshold)
        # A patient must be known again in every repeat.
        numbers = np.array([int(patient.pseudonym[:15], 16) for patient in patients], np.int64)
        return replace(
            scores,
            patients=numbers[tested.owners],
            folds=scores.folds + fold.number + 1000 * fold.repeat,
            repeats=scores.repeats + fold.repeat,
        )


@dataclass(frozen=True)
class Runner:
    folder: Path
    network: Network
    model: GlobalModel

    def run(self, method: Method, fold: Fold) -> Run:
        file = self.folder / f"{method.key}-{fold.repeat}-{fold.number}.json"
        if not file.exists():
            self._train(method, fold).save(file, secret=True)
        if (run := Run.load(file)).splits != fold.digest.hex():
            raise InputError(
                f"{file} was made from other data or splits, or by a release that reads or "
                "accepts other cases. Choose a new --out."
            )
        return run

    def _train(self, method: Method, fold: Fold) -> Run:
        network, model, cohorts = self.network.under(method.settings), self.model, fold.cohorts
        sat_out: set[str] = set()
        match method.kind:
            case "federated" | "dense":
                calibration, sat_out = federate(
                    network, model, cohorts, is_dense=method.kind == "dense"
                )
            case "pooled":
                everyone = [patient for own in cohorts.values() for patient in own]
                calibration = train_alone(network, model, [everyone])
            case "local":
                calibration = train_alone(network, model, [cohorts[method.site]])
            case "transfer":
                calibration = train_alone(network, model, list(cohorts.values()))
        network.load(model.calibrated(calibration))
        validated, tested = (
            score_patients(network, fold.patients(group), calibration.threshold)
            for group in ("validation", "test")
        )
        return Run(
            splits=fold.digest.hex(),
            sat_out=tuple(sorted(sat_out)),
            threshold=calibration.threshold,
            validation_auc=exact_auc(validated.labels, validated.probabilities),
            test_probabilities=tuple(tested.probabilities.tolist()),
        )
